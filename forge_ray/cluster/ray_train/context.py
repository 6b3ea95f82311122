"""A worker's side of Ray Train: a fresh Train context for each attempt, in a process that lives on."""

from __future__ import annotations

import base64
import contextlib
import hashlib
import hmac
import logging
import os
import threading
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cached_property
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, NamedTuple

import ray
from ray import cloudpickle

from forge_ray.imports import without_collecting
from forge_ray.metrics.secrets import redact

with without_collecting():  # here, because a worker's process begins by importing this module
    from ray.train.v2._internal.exceptions import UserExceptionWithTraceback
    from ray.train.v2._internal.execution.context import get_train_context
    from ray.train.v2._internal.execution.context import logger as report_logger
    from ray.train.v2._internal.execution.preemption import PreemptionInfo
    from ray.train.v2._internal.execution.train_fn_utils import DistributedTrainFnUtils, set_train_fn_utils
    from ray.train.v2._internal.execution.worker_group.worker import RayTrainWorker
    from ray.train.v2._internal.logging.logging import get_train_application_worker_log_path
    from ray.train.v2.api.report_config import CheckpointConsistencyMode

if TYPE_CHECKING:
    from forge_ray.elastic.worker.attempt import Attempt
    from forge_ray.elastic.worker.control import Control

# Ray makes `report` wait until its controller has taken the last one. Ours waits only behind this many.
MOST_UNTAKEN_REPORTS = 10_000
POLL_SECONDS = 0.1
PAUSE_SECONDS = 1.0  # unless the controller asks again, which one that has ended never does
# By then every rank has been told of an abort, and none takes the end of its data for an error of its own.
DATA_GRACE_SECONDS = 1.0


class Reports(NamedTuple):
    reports: list[tuple[Any, int]]  # Ray Train's, each with the step that it follows
    has_ended: bool
    error: Exception | None
    result: Any


class _Interruptible(threading.Condition):
    """Its waits end with whatever `check` raises. Ray's own end only with their process."""

    def __init__(self, check: Callable[[], None]) -> None:
        super().__init__()
        self._check = check

    def wait(self, timeout: float | None = None) -> bool:
        if timeout is None:
            self._check()
        return super().wait(POLL_SECONDS if timeout is None else timeout)


class _ReportQueue:
    """Holds each report until the controller asks for later ones, so that a lost answer loses none."""

    def __init__(self, attempt: int, check: Callable[[], None]) -> None:
        self.attempt = attempt
        self.steps: list[int] = []  # of the reports on their way in, which an upload may hold up
        self._changed = _Interruptible(check)
        self._paused_until = 0.0
        self._held: list[tuple[Any, int]] = []
        self._dropped = 0
        self._ending: tuple[Exception | None, Any] | None = None

    def put(self, report: Any) -> None:
        with self._changed:
            self._changed.wait_for(
                lambda: (
                    self._ending
                    or (len(self._held) < MOST_UNTAKEN_REPORTS and time.monotonic() > self._paused_until)
                )
            )
            self._held.append((report, self.steps.pop(0)))
            self._changed.notify_all()

    def end(self, error: Exception | None, result: Any) -> None:
        with self._changed:
            self._ending = (error, result)
            self._changed.notify_all()

    def after(self, taken: int, wait: float, must_pause: bool) -> Reports:
        with self._changed:
            self._paused_until = time.monotonic() + PAUSE_SECONDS if must_pause else 0
            del self._held[: max(0, taken - self._dropped)]
            self._dropped = max(taken, self._dropped)
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._held or self._ending, wait)
            return Reports(list(self._held), self._ending is not None, *(self._ending or (None, None)))


class _Functions(DistributedTrainFnUtils):
    """What `ray.train.report` and `ray.train.collective` call.

    Ray has ranks meet in an actor that it starts for each group. Here they meet in the group's store, which
    an abort can leave, and which works on while the head is out of reach.
    """

    def __init__(self, attempt: Attempt, queue: _ReportQueue) -> None:
        self._attempt, self._queue = attempt, queue
        self._has_checkpoint = self._must_leave = False
        self._metrics: Any = None

    def report(self, metrics: Any, checkpoint: Any = None, *arguments: Any, **options: Any) -> None:
        self._metrics, self._has_checkpoint = metrics, checkpoint is not None
        super().report(metrics, checkpoint, *arguments, **options)
        # A function without `steps` can be resized only at a checkpoint of its own.
        if self._must_leave and self._has_checkpoint and not self._attempt.uses_steps:
            from forge_ray.elastic.worker.attempt import Leave

            raise Leave

    def get_all_reported_checkpoints(
        self, consistency_mode: Any = CheckpointConsistencyMode.VALIDATED, timeout_s: float | None = None
    ) -> list:
        """It waits for every rank's report, and a rank that has died never sends one."""
        context = get_train_context()
        answer = context.controller_actor.get_all_reported_checkpoints.remote(
            context.report_call_index, consistency_mode, timeout_s
        )
        while not ray.wait([answer], timeout=POLL_SECONDS)[0]:
            self._attempt.group.check()
        return ray.get(answer)

    def broadcast(self, *, world_rank: int, data: Any, caller_method_name: str, **_: Any) -> ray.ObjectRef:
        """In place of the actor's method of the same job."""
        signed = None
        if world_rank == 0:
            text = base64.b64encode(cloudpickle.dumps(data)).decode()
            signed = (text, self._signature(text))
        answers = self._control.gather((signed, self._has_checkpoint, self._attempt.must_leave))
        self._attempt.group.check()
        text, signature = next(answer[0] for answer in answers if answer[0])
        if not hmac.compare_digest(signature, self._signature(text)):  # anyone can write to a store
            raise ConnectionAbortedError("the group's store holds a value that rank 0 did not sign")
        if caller_method_name == "ray.train.report":
            self._has_checkpoint, self._must_leave = (any(each[at] for each in answers) for at in (1, 2))
            self._attempt.report(self._metrics, has_checkpoint=self._has_checkpoint)
            self._queue.steps.append(self._attempt.metrics.last_step)
        return ray.put(cloudpickle.loads(base64.b64decode(text)))

    @cached_property
    def _control(self) -> Control:
        from forge_ray.elastic.worker.control import Control

        return Control(self._attempt.group.store("ray-train"), self._attempt.assignment.world_size)

    def _signature(self, text: str) -> str:
        return hmac.new(self._attempt.assignment.secret, text.encode(), hashlib.sha256).hexdigest()


class ContextPerAttempt(RayTrainWorker):
    RANK_VARIABLES = (
        *("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "NODE_RANK"),
        *("MASTER_ADDR", "MASTER_PORT", "ACCELERATE_TORCH_DEVICE"),
    )

    def __init__(self) -> None:
        super().__init__()
        self._queue = _ReportQueue(0, lambda: None)
        self._error: Exception | None = None
        self._upload_errors: list[BaseException] = []
        self._is_aborted = threading.Event()
        report_logger.addFilter(_is_worth_logging)

    def renew_context(self, attempt: int, arguments: dict[str, Any]) -> str | None:
        """Returns the path of this worker's log."""
        self.shutdown()
        self.init_train_context(synchronization_actor=None, **arguments)
        context = get_train_context()
        # Ray's defaults for these two are shared by every context of a process.
        context.report_order_condition = _Interruptible(self._check)
        context.checkpoint_upload_threadpool = ThreadPoolExecutor(1)
        self._queue, self._error, self._upload_errors = _ReportQueue(attempt, self._check), None, []
        return get_train_application_worker_log_path()

    def start_thread(self, target: Callable[[], None]) -> None:
        threading.Thread(target=target, name="TrainingThread", daemon=True).start()

    def call(self, train_fn_ref: Any, attempt: Attempt) -> Any:
        context, functions = get_train_context(), _Functions(attempt, self._queue)
        meeting = SimpleNamespace(broadcast_from_rank_zero=SimpleNamespace(remote=functions.broadcast))
        errors, self._is_aborted = self._upload_errors, attempt.group.aborted
        error_queue = SimpleNamespace(put=lambda error: errors.append(error._base_exc))
        context.execution_context = replace(
            context.execution_context,
            synchronization_actor=meeting,
            result_queue=self._queue,
            training_thread_runner=SimpleNamespace(get_exception_queue=lambda: error_queue),
        )
        set_train_fn_utils(functions)
        place = context.distributed_context
        values = (
            *(place.world_rank, place.world_size, place.local_rank, place.local_world_size, place.node_rank),
            *(*attempt.assignment.store_address, attempt.context.device),
        )
        os.environ.update(zip(self.RANK_VARIABLES, map(str, values), strict=True))
        from forge_ray.elastic.worker.attempt import Leave

        has_returned = threading.Event()
        if data := getattr(context.dataset_shard_provider, "_dataset_manager", None):
            arguments = (data, attempt.group.aborted, has_returned)
            threading.Thread(target=_free_from_data, args=arguments, name="data-abort", daemon=True).start()
        try:
            result = train_fn_ref.get()()
            self._finish_uploads()
        except Leave:
            self._finish_uploads()
            raise
        finally:
            has_returned.set()
            context.checkpoint_upload_threadpool.shutdown(wait=False, cancel_futures=True)
        _check_that_it_travels(result)
        return result

    def background_error(self) -> BaseException | None:
        """Of a checkpoint that was being uploaded on the side."""
        from forge_ray.elastic.worker.process_group import Aborted

        return next((error for error in self._upload_errors if not isinstance(error, Aborted)), None)

    def keep_error(self, error: BaseException) -> None:
        """For callbacks and the Result. A copy, since the traceback holds the model."""
        copy: BaseException = RuntimeError(f"{type(error).__name__}: {error}")
        with contextlib.suppress(Exception):
            copy = cloudpickle.loads(cloudpickle.dumps(error)).with_traceback(None)
        self._error = UserExceptionWithTraceback(copy, redact("".join(traceback.format_exception(error))))

    def end_reports(self, attempt: int, result: Any = None) -> None:
        if self._queue.attempt == attempt:
            self._queue.end(self._error, result)

    def reports(self, attempt: int, taken: int, wait: float, must_pause: bool) -> Reports:
        if (queue := self._queue).attempt != attempt:
            return Reports([], True, None, None)
        return queue.after(taken, wait, must_pause)

    def mark_drained(self, deadline_ms: int, ranks_by_node: dict[str, list[int]]) -> None:
        self.mark_preempt(
            PreemptionInfo(deadline_ms=deadline_ms or None, preempted_node_to_ranks=ranks_by_node)
        )

    def _check(self) -> None:
        from forge_ray.elastic.worker.process_group import Aborted

        if self._is_aborted.is_set() or self._upload_errors:
            raise Aborted

    def _finish_uploads(self) -> None:
        get_train_context().checkpoint_upload_threadpool.shutdown()
        if self._upload_errors:
            raise self._upload_errors[0]


def _is_worth_logging(record: logging.LogRecord) -> bool:
    """Ray logs every report of every rank, and here a function may report at every step."""
    message = record.getMessage()
    return not (message.startswith("Reporting training result") and "checkpoint=None" in message)


def _free_from_data(manager: Any, is_aborted: threading.Event, has_returned: threading.Event) -> None:
    """Ray Data makes each rank wait for the others. Only the end of its actors ends a wait for a dead one."""
    while not has_returned.wait(POLL_SECONDS):
        if is_aborted.is_set() and not has_returned.wait(DATA_GRACE_SECONDS):
            return ray.kill(manager)
    return None


def _check_that_it_travels(result: Any) -> None:
    """So that a result which cannot reach the driver is the function's error, as it is under Ray Train."""
    from ray.air._internal.torch_utils import contains_tensor

    if contains_tensor(result):
        raise ValueError("A training function cannot return tensors. Use .item() or .numpy() on them.")
    cloudpickle.dumps(result)
