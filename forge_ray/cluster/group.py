"""One attempt as the supervisor sees it: seats the workers, watches them, and gets them out again."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field

import ray
from ray.exceptions import RayError

from forge_ray.checkpoint.catalog import LastSave
from forge_ray.checkpoint.snapshot_store import Snapshot
from forge_ray.cluster import nodes
from forge_ray.cluster.hangs import Hang, find_hang
from forge_ray.cluster.messages import Failure, Seat, Status
from forge_ray.cluster.pool import Member
from forge_ray.cluster.roster import Roster

# After an abort, a living worker answers at once, but may need longer to get out of its step.
PROMPT_SECONDS = 0.15
ANSWER_SECONDS = 4.0
LEAVE_SECONDS = 15.0


@dataclass
class Wreck:
    """Why an attempt broke off, by rank."""

    lost: dict[int, str] = field(default_factory=dict)  # what became of the process
    lost_nodes: set[str] = field(default_factory=set)
    failures: dict[int, Failure] = field(default_factory=dict)
    stacks: str = ""
    stalled_seconds: float = 0

    def first_cause(self) -> tuple[int, Failure] | None:
        """The earliest error that is not the echo of another rank's."""
        return min(self.failures.items(), key=lambda item: (item[1].from_peer, item[1].time), default=None)


class Group:
    def __init__(self, attempt: int, members: list[Member], roster: Roster) -> None:
        self.attempt, self._roster = attempt, roster
        # Nodes in order of arrival, and a node's ranks side by side.
        self.members = sorted(members, key=lambda member: roster.node_arrivals[member.machine.node_id])
        self.formed = time.time()
        self._asked_to_leave: bool | None = None

    @property
    def statuses(self) -> list[Status]:
        return [
            member.status if member.status.attempt == self.attempt else Status() for member in self.members
        ]

    @property
    def step(self) -> int:
        return max(status.step for status in self.statuses)

    @property
    def node_ids(self) -> list[str]:
        return [member.machine.node_id for member in self.members]

    def start(
        self, train_fn: Callable, snapshot: Snapshot | None, last_save: LastSave, checks_gpus: bool
    ) -> None:
        try:
            address = ray.get(self.members[0].actor.open_store.remote(), timeout=LEAVE_SECONDS)
        except RayError:
            return self._roster.pool.dismiss(self.members[0])  # the next poll finds the wreck
        keepers, node_ids = self._roster.keepers, self.node_ids
        room = {node: keepers.room.get(node, 0) for node in node_ids}
        # Stored once, since it grows with the group.
        seat = ray.put(
            Seat(self.attempt, node_ids, address, keepers.actors, room, snapshot, last_save, checks_gpus)
        )
        for rank, member in enumerate(self.members):
            member.attempt = self.attempt
            member.actor.start.remote(train_fn, seat, rank)
        return None

    def ask_to_leave(self, durably: bool) -> None:
        """At the next step boundary. One rank's vote is enough, so it is asked once all have begun."""
        all_began = all(member.status.attempt == self.attempt for member in self.members)
        if all_began and (self._asked_to_leave is None or durably > self._asked_to_leave):
            self._asked_to_leave = durably
            self.members[0].actor.ask_to_leave.remote(durably)

    def all_ended(self, outcome: str) -> bool:
        return all(status.outcome == outcome for status in self.statuses)

    def find_wreck(self, known_step_seconds: float) -> Wreck | None:
        """If the attempt cannot go on, get everyone out of it and say why."""
        statuses = self.statuses
        hang = find_hang(statuses, [member.silence for member in self.members], known_step_seconds)
        has_died = any(m.is_gone and not s.outcome for m, s in zip(self.members, statuses, strict=True))
        if not (hang or has_died or any(isinstance(status.outcome, Failure) for status in statuses)):
            return None
        wreck = Wreck()
        if hang:
            self._remove_hung(hang, wreck)
        self._abort(wreck, leave_seconds=max(LEAVE_SECONDS, 2 * known_step_seconds))
        for rank, (member, status) in enumerate(zip(self.members, self.statuses, strict=True)):
            if isinstance(status.outcome, Failure):
                wreck.failures[rank] = status.outcome
            if member.is_gone:
                wreck.lost.setdefault(rank, "died")
        wreck.lost_nodes |= nodes.unreachable({self.node_ids[rank] for rank in wreck.lost} - wreck.lost_nodes)
        return wreck

    def _remove_hung(self, hang: Hang, wreck: Wreck) -> None:
        wreck.stalled_seconds = hang.seconds
        if hang.answers:
            rank = (hang.ranks or [0])[0]
            try:
                stack = ray.get(self.members[rank].actor.stack.remote(), timeout=ANSWER_SECONDS)
                wreck.stacks = f"\nRank {rank} stood here:\n{stack.rstrip()}"
            except RayError:
                pass
        for rank in hang.ranks:
            wreck.lost[rank] = (
                f"{'made no progress' if hang.answers else 'was frozen'} for {hang.seconds:.0f} s"
            )
            self._roster.pool.dismiss(self.members[rank])

    def _abort(self, wreck: Wreck, leave_seconds: float) -> None:
        began = time.monotonic()
        for member in self.members:
            if not member.is_gone:
                member.actor.abort.remote(self.attempt)
        while inside := [member for member in self.members if not (member.is_gone or member.is_idle)]:
            waited = time.monotonic() - began
            if waited > PROMPT_SECONDS and (quiet := [each for each in inside if each.silence > waited]):
                wreck.lost_nodes |= nodes.unreachable({member.machine.node_id for member in quiet})
            self._roster.listen(0.05)
            for member in inside:
                silent = (
                    min(waited, member.silence) > ANSWER_SECONDS or member.machine.node_id in wreck.lost_nodes
                )
                if not (member.is_gone or member.is_idle) and (silent or waited > leave_seconds):
                    what = "stopped answering" if silent else "could not leave its group"
                    wreck.lost[self.members.index(member)] = what
                    self._roster.pool.dismiss(member)
