"""Everything that rests on Ray Train's private interfaces. tests/cluster/test_seams.py names what moves.

Stock Ray Train kills all workers at every fault and resize. Here its controller still drives the run, but
its scaling policy, failure policy and worker group all ask the Supervisor, which keeps the survivors.
"""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import ray

from forge_ray.cluster.nodes import on_node, own_id
from forge_ray.cluster.roster import Assignment
from forge_ray.cluster.supervisor import Supervisor
from forge_ray.imports import without_collecting

with without_collecting():  # here, because the controller's process begins by importing this module
    from ray.train.backend import BackendConfig
    from ray.train.v2._internal.execution.controller.controller import TrainController
    from ray.train.v2._internal.execution.failure_handling import FailureDecision, FailurePolicy
    from ray.train.v2._internal.execution.scaling_policy import NoopDecision, ResizeDecision, ScalingPolicy
    from ray.train.v2._internal.execution.worker_group import WorkerGroupPollStatus, WorkerStatus
    from ray.train.v2.api.exceptions import WorkerGroupError

# The supervisor waits for news by itself, so the controller need only pause for other calls.
PAUSE_SECONDS = 0.01


@dataclass
class OwnBackend(BackendConfig):
    """Ray's torch backend assumes fresh processes, so workers set up their own process groups."""

    backend: str


class Regroup(Exception):
    """The group has ended and the run has not."""


class SurvivorGroup:
    """Stands in for WorkerGroup. Its workers belong to the supervisor, so shutting it down kills none."""

    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor

    def create(self, worker_group_context: Any, **_: Any) -> "SurvivorGroup":
        self._supervisor.start_group(worker_group_context.train_fn_ref.get())
        return self

    def poll_status(self, timeout: float | None = None) -> WorkerGroupPollStatus:
        state = self._supervisor.poll_group()
        error = Regroup() if state == "regroup" else None
        return WorkerGroupPollStatus({0: WorkerStatus(running=state == "running", error=error)})

    def get_workers(self) -> list:
        return []

    def get_latest_poll_status(self) -> None:
        pass

    def get_worker_group_state(self) -> None:
        pass

    def shutdown(self) -> None:
        pass


class AnsweringWorkers(ScalingPolicy):
    """Sizes a group by the workers that are warm now, not by an old view of the nodes."""

    def __init__(self, scaling_config: Any, supervisor: Supervisor) -> None:
        super().__init__(scaling_config)
        self._supervisor = supervisor

    def make_decision_for_non_running_worker_group(self) -> NoopDecision | ResizeDecision:
        size = self._supervisor.next_group_size()
        return ResizeDecision(size, self.scaling_config.resources_per_worker) if size else NoopDecision()

    def make_decision_for_running_worker_group(
        self, worker_group_state: Any, worker_group_status: Any
    ) -> Any:
        return NoopDecision()  # a resize begins with the group yielding

    def _get_num_workers_for_resource_request(self) -> int:
        return self.scaling_config.max_workers

    def after_controller_start(self, train_run_context: Any) -> None:
        pass  # the pool's waiting actors are the request to the autoscaler

    async def before_controller_shutdown(self) -> None:
        self._supervisor.close()


class RegroupsOnly(FailurePolicy):
    """The supervisor keeps the budgets, and raises when one is spent."""

    def make_decision(self, training_failed_error: Any) -> FailureDecision:
        is_regroup = isinstance(training_failed_error, WorkerGroupError)
        return FailureDecision.RETRY if is_regroup else FailureDecision.RAISE


class ElasticController(TrainController):
    def __init__(self, assignment: Assignment) -> None:
        """Needs nothing of the trainer, so that it can start while the driver still imports torch."""
        self._supervisor = Supervisor(assignment)
        self.worker_group_cls = SurvivorGroup(self._supervisor)

    async def train(self, train_fn_ref: Any, train_run_context: Any) -> Any:
        os.environ["RAY_TRAIN_HEALTH_CHECK_INTERVAL_S"] = str(PAUSE_SECONDS)
        super().__init__(
            train_fn_ref,
            train_run_context,
            scaling_policy=AnsweringWorkers(train_run_context.scaling_config, self._supervisor),
            failure_policy=RegroupsOnly(train_run_context.run_config.failure_config),
        )
        await self.run()
        return self.get_result()

    async def request_stop(self) -> None:
        self._supervisor.stop_requested = True


def elastic_trainer(
    assignment: Assignment, should_stop: Callable[[], bool], *arguments: Any, **options: Any
) -> Any:
    """A TorchTrainer, made with its usual arguments."""
    controller = ray.remote(num_cpus=0, **on_node(own_id()))(ElasticController).remote(assignment)
    with without_collecting():
        from ray.train.torch import TorchTrainer  # not at the top: the controller has no use for torch

    class ElasticTorchTrainer(TorchTrainer):
        def _get_train_func(self) -> Any:
            return self.train_loop_per_worker

        def _create_default_callbacks(self) -> list:
            return []

        def _initialize_and_run_controller(self, train_fn_ref: Any, train_run_context: Any, **_: Any) -> Any:
            result = controller.train.remote(train_fn_ref, train_run_context)
            while ray.wait([result], timeout=0.1)[1]:
                if should_stop():
                    controller.request_stop.remote()
            return ray.get(result)

    return ElasticTorchTrainer(*arguments, **options)
