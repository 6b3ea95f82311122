"""Ray Train's controller, which follows the elastic one: it starts and ends groups when the driver says so.

It still runs the callbacks, keeps the reported checkpoints and builds the Result. Stock Ray Train would kill
all workers at every fault and resize.
"""

import asyncio
import contextlib
import os
import threading
import time
from concurrent.futures import Future
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import ray
from ray.exceptions import RayActorError, RayError
from ray.train.v2._internal.callbacks.metrics import ControllerMetricsCallback
from ray.train.v2._internal.callbacks.preemption_callback import PreemptionCallback
from ray.train.v2._internal.constants import get_env_vars_to_propagate
from ray.train.v2._internal.exceptions import WorkerGroupStartupFailedError
from ray.train.v2._internal.execution.callback import ReportCallback
from ray.train.v2._internal.execution.controller import state as states
from ray.train.v2._internal.execution.controller.controller import (
    TrainController,
    TrainControllerLoopIterationResult,
)
from ray.train.v2._internal.execution.failure_handling import FailureDecision, FailurePolicy
from ray.train.v2._internal.execution.scaling_policy import NoopDecision, ResizeDecision, ScalingPolicy
from ray.train.v2._internal.metrics.base import EnumMetric
from ray.train.v2.api.exceptions import ControllerError, WorkerGroupError

from forge_ray.cluster.nodes import on_node, own_id
from forge_ray.cluster.ray_train.worker_group import GroupOrder, WarmWorkerGroup
from forge_ray.cluster.worker import describe_failure
from forge_ray.elastic.failures import KeepsFailing
from forge_ray.elastic.messages import EndGroup
from forge_ray.elastic.status import Failure
from forge_ray.errors import ForgeError, Interrupted
from forge_ray.metrics.secrets import redact

WAKE_SECONDS = 1.0
BETWEEN_GROUPS = (states.InitializingState, states.RestartingState, states.ReschedulingState)
# Ray Train itself sets this deprecated option, here and in the actors that it starts from here.
IGNORED_WARNING = "ignore:`ExecutionOptions.exclude_resources`"


class GroupEnded(WorkerGroupError):
    """And the run has not."""


class Orders:
    """What the driver has said so far. Its calls can overtake each other."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._has_news = False
        self._next: tuple[GroupOrder, Future] | None = None
        self._group: WarmWorkerGroup | None = None
        self._newest = 0
        self._refusal: Failure | None = None
        self._end = EndGroup(0, {}, False)
        self.ending: str | BaseException | None = None

    @property
    def next(self) -> GroupOrder | None:
        return pending[0] if (pending := self._next) else None

    def start_group(self, order: GroupOrder) -> Future[Failure | None]:
        started: Future[Failure | None] = Future()
        with self._changed:
            overtaken: tuple[GroupOrder, Future] | None = (order, started)
            if order.start.attempt > max(self._newest, self._end.attempt) and not self._refusal:
                self._newest = order.start.attempt
                self._next, overtaken = overtaken, self._next
            if overtaken:
                overtaken[1].set_result(self._refusal)
            self.wake()
        return started

    def end_group(self, end: EndGroup) -> None:
        with self._changed:
            self._end = max(self._end, end, key=lambda each: each.attempt)
            if self._group and self._group.attempt == end.attempt:
                self._group.end(end)
            self.wake()

    def finish(self, ending: str | BaseException) -> None:
        """Returns once the workers have handed over their last reports."""
        self.ending = ending
        self.wake()
        while self._group and not self._group.has_ended:
            time.sleep(0.02)

    def close(self) -> None:
        """Nobody will start another group, and the driver must not wait for one."""
        with self._changed:
            self._refusal = describe_failure(ConnectionAbortedError("Ray Train's controller has ended."))
            if self._next:
                self._next[1].set_result(self._refusal)
                self._next = None

    def wake(self) -> None:
        with self._changed:
            self._has_news = True
            self._changed.notify_all()

    def wait(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._has_news, WAKE_SECONDS)
            self._has_news = False

    def create_group(self, **arguments: Any) -> WarmWorkerGroup:
        with self._changed:
            assert self._next
            (order, started), self._next = self._next, None
            self._group = group = WarmWorkerGroup(order, self.wake, **arguments)
            if self._end.attempt >= group.attempt:
                group.end(self._end)
        try:
            group.start()
        except Exception as error:
            failure = describe_failure(error)
            is_lost_worker = isinstance(error, RayActorError | WorkerGroupStartupFailedError)
            started.set_result(replace(failure, from_peer=True) if is_lost_worker else failure)
            group.shutdown()
            raise GroupEnded(failure.summary, {}) from None
        started.set_result(None)
        return group


class _FollowsOrders(ScalingPolicy):
    def __init__(self, scaling_config: Any, orders: Orders) -> None:
        super().__init__(scaling_config)
        self._orders = orders

    def make_decision_for_non_running_worker_group(self) -> ResizeDecision:
        order = self._orders.next
        assert order
        return ResizeDecision(len(order.workers), order.workers[0].resources)

    def make_decision_for_running_worker_group(self, *_: Any, **__: Any) -> NoopDecision:
        return NoopDecision()

    def _get_num_workers_for_resource_request(self) -> int:
        return self.scaling_config.max_workers

    def after_controller_start(self, train_run_context: Any) -> None:
        """The driver's waiting actors are the request to the autoscaler."""


class _RetriesEndedGroups(FailurePolicy):
    """The retry budget is the elastic controller's."""

    def make_decision(self, training_failed_error: Any) -> FailureDecision:
        return (
            FailureDecision.RETRY if isinstance(training_failed_error, GroupEnded) else FailureDecision.RAISE
        )


class _LastReport(ReportCallback):
    metrics: dict[str, Any] | None = None

    def after_report(self, training_report: Any, metrics: list[dict[str, Any]]) -> None:
        self.metrics = training_report.metrics


class _Follower(TrainController):
    def __init__(self, orders: Orders, train_run_context: Any, callbacks: list, **arguments: Any) -> None:
        self._orders, self._last_report = orders, _LastReport()
        self._errors: dict[int, Exception] = {}
        self._error_text = ""
        self.worker_group_cls = SimpleNamespace(create=orders.create_group)
        super().__init__(
            train_run_context=train_run_context,
            scaling_policy=_FollowsOrders(train_run_context.scaling_config, orders),
            failure_policy=_RetriesEndedGroups(train_run_context.run_config.failure_config),
            callbacks=[*callbacks, self._last_report],
            **arguments,
        )
        # It would start an actor for each group, to find the drains that the driver knows of.
        callbacks = self._worker_group_callbacks_to_propagate
        callbacks[:] = [each for each in callbacks if not isinstance(each, PreemptionCallback)]

    async def _step(self) -> TrainControllerLoopIterationResult:
        while isinstance(state := self.get_state(), BETWEEN_GROUPS) and (
            self._orders.ending or not self._orders.next
        ):
            if ending := self._orders.ending:
                last = states.ShuttingDownState(self._last_state(ending))
                return TrainControllerLoopIterationResult(self._get_run_attempt_id(), state, last)
            self._keep_gauges()
            await asyncio.to_thread(self._orders.wait)
        return await super()._step()

    async def _poll_workers(self) -> Any:
        group = self._worker_group
        self._keep_gauges()
        if isinstance(crash := self._orders.ending, BaseException) and not isinstance(crash, ForgeError):
            raise ControllerError(crash)  # of the elastic controller, which will never end this group
        if not group.has_ended:
            await asyncio.to_thread(self._orders.wait)
        status = group.poll_status()
        if status.finished and not group.has_finished:
            if status.errors:
                self._errors, self._error_text = status.errors, status.get_error_string()
            raise GroupEnded(status.get_error_string(), status.errors)
        return status

    def _keep_gauges(self) -> None:
        """Ray Train sets its gauges only when they change, and Ray drops a series that is not set again."""
        for callback in self._callbacks:
            for metric in (
                callback._metrics.values() if isinstance(callback, ControllerMetricsCallback) else ()
            ):
                if not isinstance(metric, EnumMetric):
                    metric.record(0)  # a running total
                elif state := metric._current_value:
                    metric._gauge.set(metric.RECORDED_VALUE, metric._get_tags(state))

    def _build_result(self) -> Any:
        """Ray's has only the metrics of a reported checkpoint, and `steps` reports none."""
        result = super()._build_result()
        return result if result.checkpoint else replace(result, metrics=self._last_report.metrics)

    def _last_state(self, ending: str | BaseException) -> Any:
        if isinstance(ending, KeepsFailing):
            is_told = not self._errors or str(ending).rpartition("\n")[2] in self._error_text
            text = str(ending) if is_told else f"{ending}\nThe last cause: {self._error_text}"
            return states.ErroredState(WorkerGroupError(redact(text), self._errors))
        if isinstance(ending, BaseException) and not isinstance(ending, Interrupted):
            return states.ErroredState(ControllerError(ending))
        return states.FinishedState() if ending == "finished" else states.AbortedState()


class ElasticController:
    """The actor. It needs nothing of the trainer, so it can start while the driver still imports torch."""

    def __init__(self) -> None:
        self._orders = Orders()

    def train(self, arguments: dict[str, Any]) -> Any:
        async def run() -> Any:
            self._loop, self._follower = asyncio.get_running_loop(), _Follower(self._orders, **arguments)
            await self._follower.run()
            return self._follower.get_result()

        try:
            return asyncio.run(run())
        finally:
            self._orders.close()

    def start_group(self, order: GroupOrder) -> Failure | None:
        return self._orders.start_group(order).result()

    def end_group(self, end: EndGroup) -> None:
        self._orders.end_group(end)

    def finish(self, ending: str | BaseException) -> None:
        self._orders.finish(ending)

    def get_all_reported_checkpoints(self, *arguments: Any) -> Any:
        return asyncio.run_coroutine_threadsafe(
            self._follower.get_all_reported_checkpoints(*arguments), self._loop
        ).result()


class TrainControllerHandle:
    """The driver's side. Ray restarts the actor if it dies, and repeats all but `train` and `finish`."""

    def __init__(self) -> None:
        options = {
            "max_restarts": -1,
            "max_task_retries": -1,
            "max_concurrency": 2000,
            "enable_task_events": False,
        }
        warnings = ",".join(filter(None, [os.environ.get("PYTHONWARNINGS"), IGNORED_WARNING]))
        environment = {"env_vars": get_env_vars_to_propagate() | {"PYTHONWARNINGS": warnings}}
        self._actor = ray.remote(num_cpus=0, runtime_env=environment, **options, **on_node(own_id()))(
            ElasticController
        ).remote()

    def train(self, arguments: dict[str, Any]) -> Future:
        ray.get(self._actor.__ray_ready__.remote())
        return self._actor.train.options(max_task_retries=0).remote(arguments).future()

    def start_group(self, order: GroupOrder) -> Future[Failure | None]:
        return self._actor.start_group.remote(order).future()

    def end_group(self, end: EndGroup) -> None:
        self._actor.end_group.remote(end)

    def finish(self, ending: str | BaseException) -> Future[None]:
        return self._actor.finish.options(max_task_retries=0).remote(ending).future()

    def close(self) -> None:
        with contextlib.suppress(RayError):
            ray.kill(self._actor)
