"""A TorchTrainer whose workers survive faults and resizes."""

import gc
import importlib
import math
import time
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, wait
from dataclasses import dataclass
from functools import partial
from typing import Any

from pydantic import ValidationError
from ray.exceptions import RayActorError
from ray.train import Result
from ray.train.torch import TorchConfig, TorchTrainer

from forge_ray import runs
from forge_ray.checkpoint.catalog import LastSave, checkpoints
from forge_ray.cluster.connect import stay_connected
from forge_ray.cluster.metrics.hub import Hub
from forge_ray.cluster.nodes import Need
from forge_ray.cluster.ray_train import callbacks
from forge_ray.cluster.runner.runner import Runner, RunSpec
from forge_ray.cluster.submission import run_to_its_end, submit_own_loop
from forge_ray.config import Checkpoint, Cluster, Job, Metrics, Run
from forge_ray.config.parse import explain
from forge_ray.elastic.messages import Requested, Tier
from forge_ray.elastic.status import Machine
from forge_ray.errors import BadInput, ForgeError, Interrupted
from forge_ray.imports import without_collecting
from forge_ray.storage import absolute

MOST_CONTROLLER_DEATHS = 10


class ElasticTrainer(TorchTrainer):
    """Takes a TorchTrainer's arguments, and optionally these sections of `forge_ray.config`.

    `metrics` chooses the trackers, and `checkpoint` says how often `forge_ray.steps` saves. Of `cluster`,
    `wait_seconds`, `exclude` and `check_gpus` count; the worker count is the ScalingConfig's.
    """

    def __init__(
        self,
        *arguments: Any,
        metrics: Metrics | None = None,
        checkpoint: Checkpoint | None = None,
        cluster: Cluster | None = None,
        **options: Any,
    ) -> None:
        super().__init__(*arguments, **options)
        self._sections: dict[str, Any] = {
            "metrics": metrics or Metrics(),
            "checkpoint": checkpoint or Checkpoint(),
        }
        self._cluster = cluster or Cluster()

    def fit(self) -> Result:
        job, results = self._job(), []
        self.run_config.storage_path = job.run.storage  # Ray Train itself takes no relative path
        stay_connected()
        submission = submit_own_loop(job, steps=None, config=self.train_loop_config)

        def train(hub: Hub, should_stop: Callable[[], bool]) -> runs.Ending:
            hub.event("notice", f"Run {submission.run}")
            train_fn_ref = callbacks.share(self._get_train_func())
            with Runner(self._spec(job, submission, hub, train_fn_ref)) as runner:
                results.append(self.follow(runner, should_stop, train_fn_ref))
                if isinstance(problem := runner.ended.exception(), BadInput | Interrupted):
                    raise problem
                if results[0].error:
                    raise results[0].error
                return runner.ending()

        run_to_its_end(submission, train)
        return results[0]

    def follow(self, runner: Runner, should_stop: Callable[[], bool], train_fn_ref: Any = None) -> Result:
        """Runs Ray Train's controller beside the elastic one, until both have ended."""
        arguments = {
            "train_fn_ref": train_fn_ref or callbacks.share(self._get_train_func()),
            "train_run_context": self.train_run_context,
            "callbacks": callbacks.adapt(
                self._create_default_callbacks(),
                self.datasets,
                self.train_run_context,
                is_users=runner.is_users_function,
            ),
            "validation_config": self.validation_config,
        }
        controller = runner.train_controller
        for _ in range(MOST_CONTROLLER_DEATHS):
            training, finishing = controller.train(arguments), None
            while not training.done():
                if should_stop():
                    runner.request(Requested("stop"))
                if runner.ended.done() and not finishing:
                    finishing = controller.finish(runner.ended.exception() or runner.ended.result())
                    # The last validations may be waiting for the workers' resources.
                    finishing.add_done_callback(lambda _: runner.release_workers())
                wait([each for each in (training, runner.ended) if not each.done()], 0.1, FIRST_COMPLETED)
            if not isinstance(training.exception(), RayActorError):
                break
            runner.request(Requested("regroup"))
        if not runner.ended.done() and (training.exception() or training.result().error):
            runner.request(Requested("stop"))  # a callback has failed, and what is in memory must be saved
        while not wait([runner.ended], 0.1).done:
            should_stop()
        if isinstance(error := training.exception(), RayActorError):
            raise ForgeError(f"Ray Train's controller keeps dying. Run the job again to resume. {error}")
        return training.result()

    def _job(self) -> Job:
        scaling, run = self.scaling_config, self.run_config
        refusals = {
            "RunConfig(storage_filesystem=...). Give storage_path as a path, s3:// or gs://, and set "
            "AWS_ENDPOINT_URL for another S3 server": run.storage_filesystem,
            "RunConfig(health_config=...), since it checks its workers itself": run.health_config,
            "TPUs": scaling.use_tpu,
            "a list as label_selector, since its workers are alike": isinstance(scaling.label_selector, list),
            "a strict placement_strategy, since its workers come one by one": "STRICT"
            in scaling.placement_strategy,
            "num_workers with a minimum of 0": not scaling.min_workers,
            f"a {type(self.backend_config).__name__}. Give it a TorchConfig": self.backend_config.backend_cls
            is not TorchConfig().backend_cls,
        }
        if refused := [what for what, is_given in refusals.items() if is_given]:
            raise BadInput(f"ElasticTrainer does not take {refused[0]}.")
        counts = {"min_workers": scaling.min_workers, "max_workers": scaling.max_workers}
        try:
            return Job(
                run=Run(name=run.name, storage=absolute(run.storage_path)),
                cluster=Cluster(**self._cluster.model_dump() | counts),
                **self._sections,
            )
        except ValidationError as error:
            raise explain(error) from None

    def _spec(self, job: Job, submission: runs.Submission, hub: Hub, train_fn_ref: Any) -> RunSpec:
        scaling, most_failures = self.scaling_config, self.run_config.failure_config.max_failures
        need = Need(
            {name: amount for name, amount in scaling._resources_per_worker_not_none.items() if amount},
            callbacks.worker_environment(self.run_config),
            scaling.label_selector or {},
            spreads=scaling.placement_strategy == "SPREAD",
        )
        saved = [entry.step for entry in checkpoints(submission.run)]
        return RunSpec(
            job,
            submission,
            hub,
            need,
            scaling.max_workers,
            _AnyWorker(train_fn_ref),
            LastSave(saved[-1] if saved else 0, time.time()),
            backend=self.backend_config.backend,
            errors_allowed=math.inf if most_failures < 0 else max(1, most_failures),
            is_users_function=True,
        )


@dataclass(frozen=True)
class _AnyWorker:
    train_fn_ref: Any

    def tier(self, machine: Machine) -> Tier:
        return Tier()

    def admit(self, machine: Machine, neighbours: int) -> Callable[..., None]:
        machine.require_gpu_to_work()
        return partial(_load, self.train_fn_ref)


def _load(train_fn_ref: Any, *_: Any) -> None:
    """On a worker. Unpickling the function imports what it refers to.

    What is imported here is also kept out of the search for garbage that every regroup waits for.
    """
    with without_collecting():
        # Every optimizer imports the first, and Ray Train's first report the second.
        for name in ("torch._dynamo", "ray.air._internal.torch_utils", "forge_ray.elastic.worker.steps"):
            importlib.import_module(name)
        train_fn_ref.get()
        gc.collect()  # or this copy of the function, with its config, would stay for good
