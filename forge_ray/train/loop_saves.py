"""How ranks agree to snapshot, to save and to yield."""

import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import NamedTuple

from forge_ray.checkpoint.copier import Copier
from forge_ray.checkpoint.durable import DurableSaver
from forge_ray.checkpoint.snapshots import SnapshotSaver
from forge_ray.elastic.worker.control import Control
from forge_ray.train.step_stats import StepResult

# A yield waits this long for a checkpoint in progress. The next group makes up for one that it drops.
COURTESY_SECONDS = 1.0


class Votes(NamedTuple):
    """A rank's flags before a step. One rank's is enough to raise a flag for the group."""

    leave: bool = False
    leave_durably: bool = False
    save: bool = False
    no_snapshot: bool = True
    snapshot_failed: bool = False


@dataclass
class Wishes:
    """Set from another thread, when a join, a drain or a stop is known ahead."""

    leave: bool = False
    leave_durably: bool = False


class Saves:
    def __init__(
        self,
        durable: DurableSaver,
        snapshots: SnapshotSaver | None,
        copier: Copier,
        wishes: Wishes,
        control: Control,
        *,
        patience: float,
        check_not_aborted: Callable[[], None],
    ) -> None:
        self._durable, self._snapshots, self._copier, self._wishes = durable, snapshots, copier, wishes
        self._patience, self._check_not_aborted = patience, check_not_aborted
        self._control = control
        self._rounds: deque[int] = deque()

    def catch_up(self, restored_step: int) -> None:
        """Save the restored state if the last group died while saving it."""
        if self._durable.step_is_due(restored_step):
            self._durable.begin(restored_step)

    def vote(self) -> None:
        """Call before every step."""
        self._durable.check()
        is_due = self._snapshots and self._snapshots.cadence.is_due(time.monotonic())
        # A snapshot past a milestone that is still being written would let a fault skip the milestone.
        ready = is_due and self._copier.is_ready and not self._durable.is_writing_milestone
        votes = Votes(
            leave=self._wishes.leave,
            leave_durably=self._wishes.leave_durably,
            save=self._durable.time_is_due(),
            no_snapshot=not ready,
            snapshot_failed=bool(self._snapshots and self._snapshots.failed),
        )
        self._rounds.append(self._control.post(tuple(votes)))

    def unfinished_copy(self) -> Future | None:
        return self._copier.take_unfinished()

    def see(self, result: StepResult) -> Votes:
        """Call with every step's result. Returns the group's votes from before that step."""
        if self._snapshots:
            self._snapshots.cadence.step_ended(time.monotonic() - (time.time() - result.ended))
        return Votes(*map(any, zip(*self._control.collect(self._rounds.popleft()), strict=True)))

    def wants_boundary(self, step: int, votes: Votes) -> bool:
        wishes = votes.leave or votes.leave_durably or votes.save or not votes.no_snapshot
        return wishes or self._durable.step_is_due(step)

    def at_boundary(self, step: int, votes: Votes) -> bool:
        """`step` has finished here and none is in flight. True if the group yields."""
        self.confirm_step()
        if votes.leave or votes.leave_durably:
            if votes.leave_durably or not self._snapshot_and_wait(step):
                self.save_and_wait(step)
            elif self._durable.is_writing_milestone:
                self._durable.finish(self._patience)
            else:
                self._durable.wait(COURTESY_SECONDS)
            return True
        if votes.save or self._durable.step_is_due(step):
            self._durable.begin(step)
        elif self._snapshots and not votes.no_snapshot:
            self._snapshots.begin(step, previous_is_whole=not votes.snapshot_failed)
        return False

    def confirm_step(self) -> None:
        """A peer that aborted in this step may have sent garbage, and it never comes here."""
        self._control.barrier()

    def save_and_wait(self, step: int) -> None:
        if self._durable.begun.step != step:
            self._durable.begin(step)
        self._durable.finish(self._patience)
        self._check_not_aborted()

    def _snapshot_and_wait(self, step: int) -> bool:
        if not self._snapshots:
            return False
        self._snapshots.wait()
        self._snapshots.begin(step, previous_is_whole=not self._control.on_any_rank(self._snapshots.failed))
        self._snapshots.wait()
        failed = self._control.on_any_rank(self._snapshots.failed)
        self._check_not_aborted()
        return not failed
