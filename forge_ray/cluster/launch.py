"""Runs a submission under a TorchTrainer, until it is finished, stopped or has failed."""

import tempfile
from collections.abc import Callable

from ray.exceptions import RayError
from ray.train import ControllerError, RunConfig, ScalingConfig

from forge_ray.cluster.roster import Assignment
from forge_ray.cluster.supervisor import Stopped
from forge_ray.cluster.train_seams import OwnBackend, elastic_trainer
from forge_ray.cluster.worker import train_rank
from forge_ray.errors import ForgeError
from forge_ray.runs import Ending


def launch(assignment: Assignment, should_stop: Callable[[], bool]) -> Ending:
    job, need = assignment.job, assignment.need
    # Ray Train wants a folder for its own checkpoints. Ours go to the run's folder.
    with tempfile.TemporaryDirectory(prefix="forge-ray-") as unused:
        trainer = elastic_trainer(
            assignment,
            should_stop,
            train_rank,
            torch_config=OwnBackend("nccl" if need.gpus else "gloo"),
            scaling_config=ScalingConfig(
                num_workers=(job.cluster.min_workers, job.most_workers),
                use_gpu=bool(need.gpus),
                resources_per_worker=need.resources,
            ),
            run_config=RunConfig(name=assignment.submission.id, storage_path=unused),
        )
        try:
            trainer.fit()
        except ControllerError as error:
            if isinstance(error.controller_failure, Stopped):
                return "stopped"
            if isinstance(error.controller_failure, ForgeError):
                raise error.controller_failure from None
            raise
        except RayError as error:
            raise ForgeError(f"Lost Ray Train's controller. Run the job again to resume. {error}") from None
    return "finished"
