"""Runs our own trainer under an ElasticTrainer."""

import tempfile
from collections.abc import Callable

from ray.train import RunConfig, ScalingConfig

from forge_ray.cluster.ray_train.callbacks import OwnBackend
from forge_ray.cluster.runner.runner import Runner, RunSpec
from forge_ray.imports import without_collecting
from forge_ray.runs import Ending


def launch(spec: RunSpec, train_fn: Callable[[], None], should_stop: Callable[[], bool]) -> Ending:
    # Ray Train wants a folder for its own checkpoints. Ours go to the run's folder.
    with Runner(spec) as runner, tempfile.TemporaryDirectory(prefix="forge-ray-") as unused:
        with without_collecting():  # only now, so that the workers start while the driver imports torch
            from forge_ray.cluster.trainer import ElasticTrainer
        trainer = ElasticTrainer(
            train_fn,
            torch_config=OwnBackend("nccl" if spec.need.gpus else "gloo"),
            scaling_config=ScalingConfig(
                num_workers=(spec.job.cluster.min_workers, spec.max_workers),
                use_gpu=bool(spec.need.gpus),
                resources_per_worker=spec.need.resources,
            ),
            run_config=RunConfig(name=spec.job.run.name, storage_path=unused),
        )
        result = trainer.follow(runner, should_stop)
        ending = runner.ending()
        if result.error:
            raise result.error
        return ending
