"""One attempt as the controller sees it: who is in it, whether it moves, and how it broke."""

import math
from collections.abc import Callable
from typing import NamedTuple

from forge_ray.elastic.liveness import LATE_SECONDS, SILENCE_LIMIT_SECONDS, Liveness, Node, Worker
from forge_ray.elastic.status import Failure, Phase, Status

FROZEN_SECONDS = 5.0
# When all are stopped, someone has paused the job, and replacing them all would cost more.
ALL_FROZEN_SECONDS = 15.0
# A rank that answers may just be slow.
STUCK_SECONDS = 20.0
STUCK_STEPS = 10
CALM_STEPS = 3  # of those must come after the last pause or cut
SLOW_PHASE_SECONDS = 1800.0
LEAVE_SECONDS = 15.0
# A replica finishes its own rows before it leaves, which may take this many steps' time.
ROWS_STEPS = 1.5
NOT_BEGUN = Status()

CanSpare = Callable[[list[Worker]], bool]


class Loss(NamedTuple):
    what: str
    is_own_fault: bool  # unless its node turns out to be gone


DIED = Loss("died", True)
WENT_SILENT = Loss("went silent", False)
DRAINED = Loss("is being drained, with too little notice to finish the step", False)
SLOW_TO_LEAVE = Loss("could not leave its group", False)


class Group:
    def __init__(self, workers: list[Worker], liveness: Liveness, previous: "Group | None") -> None:
        self.attempt: int = previous.attempt + 1 if previous else 1
        self.workers, self.ranked, self._liveness = workers, frozenset(workers), liveness
        self.nodes: list[Node] = list(dict.fromkeys(worker.node for worker in workers))
        self.formed = self.moved = self._stepped = liveness.now
        self.statuses = [NOT_BEGUN] * len(workers)
        self.step_seconds: float = 0  # while unknown
        if previous:  # fewer workers share the same batch
            self.step_seconds = previous.step_seconds * max(1, len(previous.workers) / len(workers))
        self.lost: dict[int, Loss] = {}  # by rank
        self.start_failure: Failure | None = None
        self.stalled_for = 0.0  # when it was given up
        self.was_called_off = False
        self._over_since = math.inf
        self._last_seen_stopped = -math.inf
        self._most_stopped = 0  # at once, since all last ran

    @property
    def first(self) -> Status:
        return self.statuses[0]

    @property
    def step(self) -> int:
        return max(status.step for status in self.statuses)

    @property
    def stall(self) -> float:
        return self._liveness.now - self.moved

    @property
    def step_is_due(self) -> float:
        """When the step in flight should end."""
        return self._stepped + self.step_seconds

    @property
    def is_overdue(self) -> bool:
        """It stands still in a step that should have ended, as when all wait for each other's gradients."""
        return min(self.stall, self._liveness.now - self.step_is_due) > LATE_SECONDS

    @property
    def has_stepped(self) -> bool:
        return self.first.first_step_began is not None

    @property
    def has_replicas(self) -> bool:
        return any(status.replicas > 1 for status in self.statuses)

    @property
    def can_resize(self) -> bool:
        can_leave = self.has_stepped and (self.first.uses_steps or self.first.reports_checkpoints)
        return can_leave and not any(map(self._liveness.is_late, self.nodes))

    @property
    def failures(self) -> dict[int, Failure]:
        outcomes = enumerate(status.outcome for status in self.statuses)
        return {rank: outcome for rank, outcome in outcomes if isinstance(outcome, Failure)}

    @property
    def has_finished(self) -> bool:
        return all(status.outcome == "finished" for status in self.statuses)

    @property
    def is_broken(self) -> bool:
        has_failed = any(status.outcome not in (None, "left", "finished") for status in self.statuses)
        return bool(has_failed or self.lost or self.start_failure or self.stalled_for or self.was_called_off)

    @property
    def is_over(self) -> bool:
        """Not when only some have finished: rank 0 of a user's function often has more to do."""
        return self.is_broken or self.has_finished or any(each.outcome == "left" for each in self.statuses)

    @property
    def has_missed_its_start(self) -> bool:
        """The order to start is sent once, so a rank that was out of reach may never get it."""
        is_waiting = any(status is NOT_BEGUN for status in self.statuses)
        return is_waiting and self.formed < self._disturbed_until() < self._liveness.now - STUCK_SECONDS

    @property
    def has_no_known_cause(self) -> bool:
        """Broken with nothing to show but lost connections, which a broken link would explain."""
        cause = self.first_cause()
        has_cause = (cause and not cause[1].from_peer) or set(self.lost.values()) - {SLOW_TO_LEAVE}
        return self.is_broken and not (has_cause or self.was_called_off)

    @property
    def may_still_train(self) -> bool:
        """Out of the head's sight: no rank has said that it is out, or has ended on a node that answers."""
        return not any(
            (worker.status.attempt == self.attempt and worker.status.outcome)
            or (worker.is_gone and worker.node.heard > self._over_since)
            for worker in self.workers
        )

    def inside(self) -> list[int]:
        """The ranks that have neither left nor been lost."""
        return [rank for rank, each in enumerate(self.statuses) if not (each.outcome or rank in self.lost)]

    def missing(self) -> frozenset[int]:
        """The ranks that their replicas must not wait for. In the end that is all: a link may be broken."""
        failed = [rank for rank, why in self.failures.items() if why.broke_replica or not why.from_peer]
        is_overdue = self._liveness.silence(self._over_since) > self._rows_seconds + LATE_SECONDS
        return frozenset([*self.lost, *failed, *(self.inside() if is_overdue else ())])

    def silent_nodes(self) -> list[Node]:
        return [node for node in self.nodes if self._liveness.is_silent(node)]

    def first_cause(self) -> tuple[int, Failure] | None:
        """The earliest error that is not the echo of another rank's."""
        return min(self.failures.items(), key=lambda item: (item[1].from_peer, item[1].time), default=None)

    def update(self) -> None:
        for rank, (worker, old) in enumerate(zip(self.workers, self.statuses, strict=True)):
            if (new := worker.status) is not old and new.attempt == self.attempt:
                self.statuses[rank] = new
                if new.changes != old.changes or new.collectives != old.collectives:
                    self.moved = self._liveness.now
                if new.step != old.step:
                    self._stepped = self._liveness.now
            if worker.is_gone and not self.statuses[rank].outcome:
                self.lost.setdefault(rank, DIED)
        self.step_seconds = self.first.step_seconds or self.step_seconds

    def fail_to_start(self, failure: Failure) -> None:
        self.start_failure = failure

    def give_up(self) -> None:
        self.stalled_for = self.stall

    def call_off(self) -> None:
        self.was_called_off = True

    def end(self) -> None:
        self._over_since = min(self._over_since, self._liveness.now)

    # Each of these gives up some ranks, and returns those whose process must go.

    def lose_frozen(self, can_spare: CanSpare) -> list[Worker]:
        stopped = [rank for rank in self.inside() if self.workers[rank].is_stopped]
        if stopped:
            self._last_seen_stopped = self._liveness.now
        # When all wake up together, their nodes say so one by one.
        self._most_stopped = max(self._most_stopped, len(stopped)) if stopped else 0
        limit = ALL_FROZEN_SECONDS if self._most_stopped == len(self.workers) > 1 else FROZEN_SECONDS
        frozen = [rank for rank in stopped if self.workers[rank].stopped_seconds >= limit]
        if frozen and not can_spare([self.workers[rank] for rank in stopped]):
            limit = SILENCE_LIMIT_SECONDS
            frozen = [rank for rank in stopped if self.workers[rank].stopped_seconds >= limit]
        return self._lose(frozen, Loss(f"was frozen for {limit:.0f} s", self._most_stopped <= 1))

    def lose_stuck(self) -> list[Worker]:
        """In a hang, the others wait for the rank that has entered the fewest collectives."""
        inside = self.inside()
        phases = {self.statuses[rank].phase for rank in inside}
        is_routine = phases == {Phase.STEPPING} and self.step_seconds
        limit = max(STUCK_SECONDS if is_routine else SLOW_PHASE_SECONDS, STUCK_STEPS * self.step_seconds)
        calm = max(STUCK_SECONDS, CALM_STEPS * self.step_seconds) if is_routine else limit
        silence = self._liveness.silence
        if silence(self.moved) <= limit or silence(self._disturbed_until()) <= calm:
            return []
        fewest = min(self.statuses[rank].collectives for rank in inside)
        mute = [rank for rank in inside if not self._liveness.answers(self.workers[rank])]
        behind = mute or [rank for rank in inside if self.statuses[rank].collectives == fewest]
        if behind == inside and Phase.USER_CODE in phases:
            return []  # nobody waits for anybody
        self.give_up()
        if behind == inside and len(inside) > 1:
            return []
        may_wait_for_storage = any(self.statuses[rank].phase != Phase.STEPPING for rank in behind)
        has_unprobed_links = any(map(self._liveness.store_is_silent, self.nodes))
        is_own_fault = not (may_wait_for_storage or has_unprobed_links)
        return self._lose(behind, Loss(f"made no progress for {self.stall:.0f} s", is_own_fault))

    def lose_silent(self) -> None:
        """They keep their processes, and may join a later group."""
        silent = [rank for rank in self.inside() if self._liveness.is_silent(self.workers[rank].node)]
        self._lose(silent, WENT_SILENT)

    def lose_drained(self, nodes: list[Node]) -> None:
        self._lose([rank for rank in self.inside() if self.workers[rank].node in nodes], DRAINED)

    def lose_slow_leavers(self, can_spare: CanSpare) -> list[Worker]:
        """A group that leaves in good order has time to finish its checkpoint."""
        is_saving = any(
            each.is_saving or each.phase == Phase.SAVING for each in self.statuses if not each.outcome
        )
        limit = SLOW_PHASE_SECONDS if is_saving and not self.is_broken else LEAVE_SECONDS
        limit = max(limit + self._rows_seconds, 2 * self.step_seconds)
        if (overdue := self._liveness.silence(self._over_since) - limit) <= 0:
            return []
        slow = [rank for rank in self.inside() if not self._liveness.is_late(self.workers[rank].node)]
        if overdue <= SILENCE_LIMIT_SECONDS and not can_spare([self.workers[rank] for rank in slow]):
            return []
        return self._lose(slow, SLOW_TO_LEAVE)

    @property
    def _rows_seconds(self) -> float:
        return ROWS_STEPS * (self.step_seconds or LEAVE_SECONDS) if self.has_replicas else 0

    def _lose(self, ranks: list[int], loss: Loss) -> list[Worker]:
        self.lost |= dict.fromkeys(ranks, loss)
        return [self.workers[rank] for rank in ranks]

    def _disturbed_until(self) -> float:
        """Until then, a pause or a cut explains why the group stands still."""
        if any(map(self._liveness.is_late, self.nodes)):
            return self._liveness.now
        return max(self._last_seen_stopped, *(node.settled for node in self.nodes))
