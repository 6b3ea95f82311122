"""Ray Train's worker group, over workers that are already there and that stay when it ends."""

import secrets
import threading
import time
from collections import Counter, deque
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from pathlib import PurePosixPath
from typing import Any, NamedTuple

import ray
from ray.exceptions import ActorUnavailableError
from ray.train.v2._internal.exceptions import WorkerGroupStartupFailedError, WorkerHealthCheckFailedError
from ray.train.v2._internal.execution.context import DistributedContext
from ray.train.v2._internal.execution.worker_group import (
    Worker,
    WorkerGroup,
    WorkerGroupPollStatus,
    WorkerStatus,
)
from ray.train.v2._internal.execution.worker_group.state import WorkerGroupState
from ray.train.v2._internal.util import invoke_context_managers

from forge_ray.cluster.ray_train.context import Reports
from forge_ray.cluster.snapshot_actor import SnapshotActors
from forge_ray.elastic.messages import EndGroup, StartGroup
from forge_ray.elastic.worker.assignment import RankAssignment
from forge_ray.storage import Folder

LONG_POLL_SECONDS = 30
# A worker that has left answers at once. One that does not is gone, with whatever it had not handed over.
LAST_REPORTS_SECONDS = 5
# A regroup waits for the callbacks of every report, so training waits when slow ones are this far behind.
MOST_QUEUED_REPORTS = 20
PAUSED_POLL_SECONDS = 0.05
REPORTED_STEPS = "reported.json"


class TrainWorkerHandle(NamedTuple):
    actor: Any
    metadata: Any
    resources: dict[str, float]


class GroupOrder(NamedTuple):
    start: StartGroup
    workers: list[TrainWorkerHandle]
    stores: SnapshotActors
    run: Folder


class _State(WorkerGroupState):
    def shutdown(self) -> None:
        """The workers are the driver's."""


class WarmWorkerGroup(WorkerGroup):
    """The elastic controller decides when it ends. This only passes on what the workers report."""

    def __init__(self, order: GroupOrder, on_news: Callable[[], None], **arguments: Any) -> None:
        super().__init__(**arguments)
        self._order, self.attempt, self._on_news = order, order.start.attempt, on_news
        count = len(order.workers)
        self._reports: list[deque[tuple[Any, int]]] = [deque() for _ in range(count)]
        self._taken = [0] * count
        self._last: dict[int, Reports] = {}  # of the ranks that have ended
        self._end: EndGroup | None = None
        self._ended_at = 0.0
        self._is_shut = False
        self._reported_steps: dict[str, int] = {}  # by checkpoint
        self._checkpoint: Any = None

    @property
    def has_ended(self) -> bool:
        if not (end := self._end):
            return False
        has_all = all(rank in self._last or rank in end.lost for rank in range(len(self._taken)))
        return has_all or time.monotonic() - self._ended_at > LAST_REPORTS_SECONDS * (
            12 if end.finished else 1
        )

    @property
    def has_finished(self) -> bool:
        return self._end is not None and self._end.finished

    def end(self, end: EndGroup) -> None:
        """From any thread."""
        self._ended_at, self._end = time.monotonic(), end

    def start(self) -> None:
        context, callbacks = self._worker_group_context, self._callbacks
        with invoke_context_managers([callback.on_worker_group_start for callback in callbacks]):
            for callback in callbacks:
                callback.before_worker_group_start(context)
            workers = _ranked(self._order.workers)
            self._init_train_context(workers, sync_actor=None)
            self._worker_group_state = _State(time.monotonic(), None, workers, None)
            for callback in callbacks:
                callback.after_worker_group_start(self)
        assignment = ray.put(self._assignment(workers))  # stored once, since it grows with the group
        self._get(
            [
                each.actor.run.remote(context.train_fn_ref, assignment, rank)
                for rank, each in enumerate(workers)
            ]
        )
        for rank in range(len(workers)):
            self._listen(rank)
        for callback in callbacks:
            callback.after_worker_group_training_start(self)

    def execute(self, fn: Callable, *arguments: Any, **options: Any) -> list:
        return self._get(self.execute_async(fn, *arguments, **options))

    def execute_single(self, rank: int, fn: Callable, *arguments: Any, **options: Any) -> Any:
        return self._get([self.execute_single_async(rank, fn, *arguments, **options)])[0]

    def poll_status(self, timeout: float | None = None) -> WorkerGroupPollStatus:
        """Never waits."""
        has_ended = self.has_ended
        for _ in range(min(map(len, self._reports))):
            reports, steps = zip(*(queue.popleft() for queue in self._reports), strict=True)
            if checkpoint := next((each.checkpoint for each in reports if each.checkpoint), None):
                self._note_step(checkpoint, steps[0])
            self._tell_callbacks([WorkerStatus(running=True, training_report=each) for each in reports])
        ranks = range(len(self._reports))
        return self._tell_callbacks(
            [self._final_status(rank) if has_ended else WorkerStatus(True) for rank in ranks]
        )

    def shutdown(self) -> None:
        self._is_shut = True
        if self.has_started():
            super().shutdown()

    def _init_train_context_on_workers(
        self, workers: list[Worker], _: None, by_name: dict[str, list]
    ) -> None:
        shared = {
            "train_run_context": self._train_run_context,
            "storage_context": self._storage_context,
            "worker_callbacks": self._worker_callbacks_to_propagate,
            "controller_actor": ray.get_runtime_context().current_actor,
        }
        calls = []
        for rank, worker in enumerate(workers):
            own = {name: values[rank] for name, values in by_name.items()}
            context = shared | own | {"distributed_context": worker.distributed_context}
            calls.append(worker.actor.begin.remote(self.attempt, context, opens_store=rank == 0))
        answers = self._get(calls)
        self._store_address, self._checkpoint = answers[0][0], by_name["checkpoint"][0]
        for worker, (_address, log_path) in zip(workers, answers, strict=True):
            worker.log_file_path = log_path

    def _assignment(self, workers: list[Worker]) -> RankAssignment:
        start, reported_step = self._order.start, None
        if self._checkpoint:
            self._reported_steps = self._order.run.read_json(REPORTED_STEPS) or {}
            reported_step = self._reported_steps.get(_name(self._checkpoint))
        return RankAssignment(
            self.attempt,
            [worker.metadata.node_id for worker in workers],
            self._store_address,
            self._order.stores,
            start.snapshot,
            start.last_save,
            start.check_gpus,
            reported_step,
            secrets.token_bytes(16),
            start.replica,
        )

    def _note_step(self, checkpoint: Any, step: int) -> None:
        """Before Ray Train takes the checkpoint, so the one before it must stay known too."""
        self._reported_steps = dict([*self._reported_steps.items()][-1:]) | {_name(checkpoint): step}
        self._order.run.write_json(REPORTED_STEPS, self._reported_steps)

    def _get(self, calls: list[ray.ObjectRef]) -> list:
        """Ray would wait for a silent worker for ever."""
        while ray.wait(calls, num_returns=len(calls), timeout=0.02)[1]:
            if self._end:
                raise WorkerGroupStartupFailedError("The group was given up while it started.")
        return ray.get(calls)

    def _listen(self, rank: int) -> None:
        if not self._is_shut:
            must_pause = len(self._reports[rank]) > MOST_QUEUED_REPORTS
            call = self._order.workers[rank].actor.reports.remote(
                self.attempt,
                self._taken[rank],
                PAUSED_POLL_SECONDS if must_pause else LONG_POLL_SECONDS,
                must_pause,
            )
            call.future().add_done_callback(partial(self._on_reports, rank))

    def _on_reports(self, rank: int, answer: Future) -> None:
        if isinstance(error := answer.exception(), ActorUnavailableError):
            return threading.Timer(0.2, self._listen, [rank]).start()
        news: Reports = Reports([], True, None, None) if error else answer.result()
        self._taken[rank] += len(news.reports)
        self._reports[rank] += news.reports
        if news.has_ended:
            self._last[rank] = news
        else:
            self._listen(rank)
        return self._on_news()

    def _final_status(self, rank: int) -> WorkerStatus:
        assert self._end
        last = self._last.get(rank, Reports([], True, None, None))
        if what := self._end.lost.get(rank):
            lost = WorkerHealthCheckFailedError(f"Rank {rank} {what}.", RuntimeError(what))
            return WorkerStatus(running=False, error=lost)
        return WorkerStatus(running=False, error=last.error, return_value=last.result)

    def _tell_callbacks(self, statuses: list[WorkerStatus]) -> WorkerGroupPollStatus:
        self._latest_poll_status = status = WorkerGroupPollStatus(dict(enumerate(statuses)))
        for callback in self._callbacks:
            callback.after_worker_group_poll_status(status)
        return status


def _name(checkpoint: Any) -> str:
    return PurePosixPath(checkpoint.path).name


def _ranked(handles: list[TrainWorkerHandle]) -> list[Worker]:
    """In the controller's order, in which a node's workers are side by side."""
    sizes = Counter(each.metadata.node_id for each in handles)
    node_ranks, seen = {node: at for at, node in enumerate(sizes)}, Counter[str]()
    workers = []
    for rank, handle in enumerate(handles):
        node = handle.metadata.node_id
        place = DistributedContext(rank, len(handles), seen[node], sizes[node], node_ranks[node])
        workers.append(Worker(*handle, distributed_context=place))
        seen[node] += 1
    return workers
