"""One call of the training function on one rank: joins the group, runs the function, and leaves."""

from __future__ import annotations

import contextlib
import gc
import sys
import time
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch

from forge_ray.config import Job
from forge_ray.elastic.status import Phase, Status
from forge_ray.elastic.worker.assignment import RankAssignment
from forge_ray.elastic.worker.control import Control
from forge_ray.elastic.worker.gpu_check import check_gpus
from forge_ray.elastic.worker.kept_replica import KeptReplica
from forge_ray.elastic.worker.process_group import ProcessGroup
from forge_ray.elastic.worker.progress import Progress
from forge_ray.elastic.worker.replicas import Replicas
from forge_ray.errors import BadInput
from forge_ray.metrics.worker.reported import ReportedMetrics
from forge_ray.metrics.worker.reporter import JOURNAL_SECONDS, Reporter
from forge_ray.profiling.memory import save_allocator_snapshot
from forge_ray.runs import Submission

if TYPE_CHECKING:
    from forge_ray.elastic.worker.saves import Saves

_current: Attempt | None = None
_last_messages: dict[str, str] = {}


class Leave(BaseException):
    """Ends the training function for a resize or a stop, past any `except Exception`."""


@dataclass(frozen=True)
class WorkerContext:
    """What a worker keeps for the life of its process."""

    job: Job
    submission: Submission
    device: torch.device
    backend: str | None  # None: NCCL on a GPU, and gloo on a CPU
    event: Callable[..., None]
    open_reporter: Callable[..., Reporter]
    prepared: Any  # what its warm-up returned
    address: str
    makes_replicas: bool  # the function does, and with them torch's default process group
    replica: KeptReplica = field(default_factory=KeptReplica)


def current_attempt() -> Attempt:
    if _current is None:
        raise BadInput(
            "forge_ray.steps works only in a training function that forge_ray.ElasticTrainer runs."
        )
    return _current


class Attempt:
    """Other threads may call `ask_to_leave`, `abort` and `status`."""

    control: Control
    metrics: ReportedMetrics

    def __init__(
        self, context: WorkerContext, assignment: RankAssignment, announce: Callable[[], None]
    ) -> None:
        self.context, self.assignment = context, assignment
        self.group = ProcessGroup(context.device, assignment.store_address, context.backend)
        self.progress = Progress(on_first_step=announce)
        self.cleanup = contextlib.ExitStack()
        self.must_leave = self.must_leave_durably = False
        self._saves: Saves | None = None
        self._replicas: Replicas | None = None
        self._on_return: Callable[[], None] = lambda: None
        self._reporter: Reporter | None = None
        self._reports_checkpoints = False
        self._head_heard = time.monotonic()

    @property
    def head_silence(self) -> float:
        return time.monotonic() - self._head_heard

    @property
    def uses_steps(self) -> bool:
        return self._saves is not None

    def run(self, function: Callable[[], Any]) -> Any:
        global _current
        _current, given = self, self.assignment
        try:
            self._join()
            saved = given.snapshot.generation.step if given.snapshot else given.last_save.step
            self.metrics = ReportedMetrics(self.reporter, saved or given.reported_step or 0, bool(saved))
            self.progress.start_from(
                given.reported_step or 0, "checkpoint" if given.reported_step else "start"
            )
            with self.progress.during(Phase.USER_CODE):
                try:
                    result = function()
                except Leave:
                    self._part()
                    raise
                self._on_return()
                self._part()
            return result
        except torch.OutOfMemoryError:
            save_allocator_snapshot(self.context.submission.run, given.rank)
            raise
        except Exception as error:
            if self.group.has_network_error or self.context.replica.has_network_error:
                raise ConnectionError("NCCL lost its connection to another worker.") from error
            raise

    def close(self) -> None:
        """Call once nothing holds the function's traceback, and through it the model."""
        if self._replicas and self.context.device.type == "cuda":
            # The replica's kernels may wait for a lost rank. Here an abort can still free them.
            torch.cuda.synchronize(self.context.device)
        global _current
        _current = self._saves = None
        self._on_return = lambda: None
        self.cleanup.close()
        self._replicas = None  # only now, so that an abort can free a rank that waits in closing them
        gc.collect()  # FSDP's and DDP's hooks form cycles
        if self.context.device.type == "cuda":
            torch.cuda.empty_cache()

    def reporter(self, **options: Any) -> Reporter:
        """This rank's link to the metrics hub. The first call's options count."""
        if not self._reporter:
            given = self.assignment
            place = {"rank": given.rank, "world_size": given.world_size, "attempt": given.attempt}
            self._reporter = self.context.open_reporter(device=self.context.device, **place, **options)
            self.cleanup.callback(self._reporter.close, timeout=0)
        return self._reporter

    def event(self, kind: str, message: str, *, if_changed: bool = False, **fields: Any) -> None:
        """For what every rank notices alike."""
        is_old = if_changed and _last_messages.get(kind) == message
        _last_messages[kind] = message
        if self.assignment.rank == 0 and not is_old:
            self.context.event(kind, message, **fields)

    def use_replicas(self, replicas: Replicas) -> None:
        self._replicas = replicas

    def begin_steps(self, saves: Saves, on_return: Callable[[], None]) -> None:
        self._saves, self._on_return = saves, on_return

    def report(self, metrics: Any, *, has_checkpoint: bool) -> None:
        """What the function has passed to Ray Train."""
        self.metrics.report(metrics)
        self._reports_checkpoints |= has_checkpoint
        # Where steps were saved, the loop is still to come, and a report before it is no step.
        if not (self.uses_steps or self.assignment.snapshot or self.assignment.last_save.step):
            started = self.progress.last_step_ended or self.progress.began
            self.progress.finished(self.metrics.last_step, started, time.time())
            if has_checkpoint:  # its steps are never redone, so their metrics must outlive this rank
                self.reporter().flush(JOURNAL_SECONDS, unless=self.group.aborted)

    def ask_to_leave(self, durably: bool) -> None:
        self.must_leave_durably |= durably
        self.must_leave = True

    def abort(self, lost: Collection[int] = ()) -> None:
        if saves := self._saves:
            saves.abandon()
        self.group.aborted.set()
        # Side by side, since on a GPU each abort waits for the kernels that the other group has stuck.
        with ThreadPoolExecutor(1) as thread:
            if replicas := self._replicas:
                thread.submit(replicas.abort, lost)
            self.group.abort()

    def hear_from_head(self) -> None:
        self._head_heard = time.monotonic()

    def status(self) -> Status:
        progress, saves, replicas = self.progress, self._saves, self._replicas
        return Status(
            is_warm=True,
            attempt=self.assignment.attempt,
            step=progress.step,
            phase=progress.phase,
            changes=progress.changes,
            collectives=replicas.position() if replicas else self.group.collectives_entered(),
            replicas=len(replicas.layout) if replicas else 0,
            step_seconds=progress.step_seconds,
            restored=progress.restored,
            first_step_began=progress.first_step_began,
            last_step_ended=progress.last_step_ended,
            start_seconds=max(0, (progress.first_step_began or 0) - progress.began),
            reports_checkpoints=self._reports_checkpoints,
            **(saves.status() if saves else {}),
        )

    def _join(self) -> None:
        given, device = self.assignment, self.context.device
        if device.type == "cuda":
            torch.cuda.set_device(device)
        _forget_earlier_groups()
        self.cleanup.callback(self.group.leave)
        if self.context.makes_replicas:
            replica = self.context.replica
            if replica.has_network_error:  # of an earlier attempt
                replica.leave_group()
            self.group.has_error_beside = lambda: replica.has_network_error
            self.control = self.group.meet(given.rank, given.world_size)
            return
        self.control = self.group.join(given.rank, given.world_size)
        if given.check_gpus:
            self.event("notice", check_gpus(self.group, self.control, device))
        else:
            self.group.connect()

    def _part(self) -> None:
        if self._reporter:
            self._reporter.flush(2)  # this worker may be released as soon as it has left
        # Closing our connections early could break a peer's last collective.
        self.control.barrier()


def _forget_earlier_groups() -> None:
    """Accelerate, and so the Trainer of `transformers`, expects one group in a process's life."""
    if accelerate := sys.modules.get("accelerate.state"):
        accelerate.AcceleratorState._reset_state(reset_partial_state=True)
        accelerate.GradientState._reset_state()
