"""How ranks agree to take a snapshot, to save a checkpoint and to leave."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import replace
from typing import Any, NamedTuple

from forge_ray.checkpoint.catalog import LastSave
from forge_ray.checkpoint.copier import Copier
from forge_ray.checkpoint.durable import DurableSaver
from forge_ray.checkpoint.restore import Restored
from forge_ray.checkpoint.snapshot_store import STORE_SHARE, placement
from forge_ray.checkpoint.snapshots import SnapshotSaver
from forge_ray.checkpoint.state import Shard, State, largest_shard_bytes, shard_rows
from forge_ray.elastic.worker.attempt import Attempt
from forge_ray.elastic.worker.replicas import Replicas
from forge_ray.metrics.worker.reporter import JOURNAL_SECONDS

# A resize waits this long for a checkpoint in progress. The next group makes up for one that it drops.
COURTESY_SECONDS = 1.0
# Ray ends a node's processes a minute after it has lost the head, so the group saves while it can.
HEAD_LOST_SECONDS = 10.0
DELIVERY_SECONDS = 0.5


class Flags(NamedTuple):
    """A rank's control flags after a step. One rank's is enough to raise a flag for the group."""

    leave: bool
    leave_durably: bool
    save: bool
    no_snapshot: bool
    snapshot_incomplete: bool


class Saves:
    """All ranks call its methods in the same order, and act only on the group's flags."""

    def __init__(
        self,
        attempt: Attempt,
        state: Callable[[], State],
        restored: Restored,
        overlaps: bool | None,
        replicas: Replicas | None,
    ) -> None:
        context, given = attempt.context, attempt.assignment
        self._attempt, self._control = attempt, attempt.control
        self._is_replicated = replicas is not None and not replicas.is_lone
        self._takes_snapshots = context.job.checkpoint.snapshots and not self._is_replicated
        self._timeout, first = context.job.cluster.wait_seconds, state()
        self._state, writes = state, given.rank < first.count
        if replicas and self._is_replicated:
            first, writes = _checkpoint_share(first, replicas.layout, replicas.own)
            self._state = lambda: first
        self._copier = Copier(context.device, overlaps=overlaps)
        attempt.cleanup.callback(self._copier.close)
        self._durable = DurableSaver(
            context.submission,
            context.job.checkpoint,
            first,
            self._copier,
            attempt=given.attempt,
            rank=given.rank,
            writes=writes,
            store=attempt.group.store("saves"),
            last=given.last_save
            if restored.source in ("replica", "snapshot")
            else LastSave(restored.step, time.time()),
            event=context.event,
            unjournaled=self._unjournaled,
        )
        attempt.cleanup.callback(self._durable.abandon)
        complete = given.snapshot.generation if given.snapshot and restored.source == "snapshot" else None
        self._send_shard = given.stores.replicator(given.rank, attempt.group.aborted.is_set)
        self._snapshots = SnapshotSaver(self._copier, given.attempt, self._replicate, complete)
        self._holders: list[list[str]] = []  # by shard; empty where there are no snapshots
        self._shard_bytes, self._has_stepped = -1, False
        self._shards = first.count
        self._confirm(first)
        if self._own_holders:
            self._snapshots.prepare(first)

    def catch_up(self, restored_step: int) -> None:
        """Save the restored state if the last group died while saving it."""
        if self._durable.step_is_due(restored_step):
            self._durable.begin(restored_step, self._state())

    def check(self) -> None:
        """Raises what has ended a save for good."""
        self._durable.check()

    def agree_on_flags(self) -> Flags:
        """Waits until every rank has come as far."""
        attempt, durable, snapshots = self._attempt, self._durable, self._snapshots
        is_due = bool(self._holders) and snapshots.cadence.is_due(time.monotonic())
        # A snapshot past a milestone that is still being written would let a fault skip the milestone.
        is_ready = is_due and self._copier.is_ready and not durable.is_writing_milestone
        has_lost_head = attempt.head_silence > HEAD_LOST_SECONDS
        flags = Flags(
            leave=attempt.must_leave,
            leave_durably=attempt.must_leave_durably,
            save=durable.time_is_due() or (has_lost_head and durable.time_is_due(HEAD_LOST_SECONDS)),
            no_snapshot=not is_ready,
            snapshot_incomplete=not snapshots.is_stored,
        )
        flags = Flags(*map(any, zip(*self._control.gather(tuple(flags)), strict=True)))
        if not flags.snapshot_incomplete:
            self._snapshots.confirm()
        return flags

    def step_ended(self, unix_time: float) -> None:
        if self._is_replicated and not self._has_stepped:
            given = self._attempt.assignment
            given.stores.clear(given.node_by_rank[given.rank], given.attempt)
        self._has_stepped = True
        self._snapshots.cadence.step_ended(time.monotonic() - (time.time() - unix_time))

    def are_due(self, step: int, flags: Flags) -> bool:
        return flags.leave or flags.save or not flags.no_snapshot or self._durable.step_is_due(step)

    def begin(self, step: int, flags: Flags) -> None:
        """`step` has finished here, and none is in flight."""
        self._confirm(state := self._state())
        if flags.save or self._durable.step_is_due(step):
            self._durable.begin(step, state)
        elif self._holders:
            self._snapshots.begin(step, state, self._own_holders)

    def save_for_next_group(self, step: int, *, durably: bool) -> None:
        if durably or not (self._is_replicated or self._snapshot_and_wait(step)):
            self.save_and_wait(step)
        elif self._durable.is_writing_milestone:
            self._durable.finish(self._timeout)
        else:
            self._durable.wait(COURTESY_SECONDS)

    def save_and_wait(self, step: int) -> None:
        self._confirm(state := self._state())
        if self._durable.begun.step != step:
            self._durable.begin(step, state)
        self._durable.finish(self._timeout)
        self._attempt.group.check()

    def take_unfinished_copy(self) -> Future | None:
        return self._copier.take_unfinished()

    def abandon(self) -> None:
        self._durable.abandon()

    def ages(self) -> dict[str, float]:
        """How much work a fault would undo now. Only rank 0 knows."""
        if self._attempt.assignment.rank:
            return {}
        now = time.time()
        ages = {"cluster/checkpoint_age_sec": max(0, now - self._durable.committed.time)}
        if self._holders:
            ages["cluster/snapshot_age_sec"] = now - self._snapshots.complete_time
        return ages | {"cluster/work_at_risk_sec": 0 if self._is_replicated else min(ages.values())}

    def status(self) -> dict[str, Any]:
        """Its fields of a `Status`."""
        given = self._attempt.assignment
        fields: dict[str, Any] = {"uses_steps": True, "is_saving": self._durable.is_writing}
        if given.rank == 0:
            nodes = len(set(given.node_by_rank))
            shards_on_a_node = -(-self._shards * min(2, nodes) // nodes)
            fields |= {
                "has_own_snapshot": self._has_stepped
                if self._is_replicated
                else self._snapshots.has_own_complete,
                "last_save": self._durable.committed,
                "holders": None if self._is_replicated else self._holders,
                "store_bytes": int(2 * shards_on_a_node * self._shard_bytes / STORE_SHARE),
            }
        return fields

    @property
    def _own_holders(self) -> list[str]:
        rank = self._attempt.assignment.rank
        return self._holders[rank] if rank < len(self._holders) else []

    def _confirm(self, state: State) -> None:
        """Wait for all ranks. A peer that aborted in this step may have sent garbage, and never comes here.

        The shards' size travels along, because an optimizer's state grows in its first steps.
        """
        given = self._attempt.assignment
        size = max(self._control.gather(largest_shard_bytes(state)))
        self._attempt.group.check()
        if size != self._shard_bytes and self._takes_snapshots:
            self._holders = placement(given.node_by_rank, given.stores.room, size, state.count)
        self._shard_bytes = size

    def _snapshot_and_wait(self, step: int) -> bool:
        snapshots = self._snapshots
        self._confirm(state := self._state())
        if not self._holders:
            return False
        self._wait_for_snapshot()
        snapshots.begin(step, state, self._own_holders)
        is_complete = self._wait_for_snapshot()
        self._attempt.group.check()
        return is_complete

    def _wait_for_snapshot(self) -> bool:
        self._snapshots.wait()
        if is_complete := not self._control.on_any_rank(not self._snapshots.is_stored):
            self._snapshots.confirm()
        return is_complete

    def _replicate(self, *arguments: Any) -> bool:
        if self._attempt.assignment.rank == 0:  # these steps are never redone, and only it has their metrics
            self._attempt.reporter().deliver(DELIVERY_SECONDS)
        return self._send_shard(*arguments)

    def _unjournaled(self) -> bytes:
        reporter = self._attempt.reporter()
        return b"" if reporter.flush(JOURNAL_SECONDS) else reporter.unstored()


def _checkpoint_share(state: State, replicas: Sequence[range], own: range) -> tuple[State, bool]:
    """This rank's shard of a checkpoint, and whether it is its turn to write that.

    The replicas that are sharded like the first take turns. Unsharded ones each write a part of the rows.
    """
    shards = len(replicas[0])
    alike = [ranks for ranks in replicas if len(ranks) == shards]
    if own not in alike:
        return replace(state, index=0, count=shards if shards > 1 else len(alike)), False
    turn = alike.index(own)
    if shards > 1:
        return state, state.index % len(alike) == turn

    def part(whole: Shard) -> Shard:
        rows = shard_rows(whole.shape[0], turn, len(alike)) if whole.shape else None
        return whole if rows is None else Shard(whole.local[rows.start : rows.stop], whole.shape)

    return State({name: part(each) for name, each in state.tensors.items()}, turn, len(alike)), True
