"""One attempt as the controller sees it: who is in it, whether it moves, and how it broke."""

import math
from typing import NamedTuple

from forge_ray.elastic.liveness import FROZEN_SECONDS, Liveness, Node, Worker
from forge_ray.elastic.status import Failure, Phase, Status

# A rank that answers may just be slow.
STUCK_SECONDS = 20.0
STUCK_STEPS = 10
SLOW_PHASE_SECONDS = 1800.0
LEAVE_SECONDS = 15.0
# When all are stopped, someone has paused the job, and replacing them all would cost more.
ALL_FROZEN_SECONDS = 15.0
NOT_BEGUN = Status()


class Loss(NamedTuple):
    what: str
    is_own_fault: bool  # unless its node turns out to be gone


SLOW_TO_LEAVE = Loss("could not leave its group", False)


class Group:
    def __init__(self, attempt: int, workers: list[Worker], liveness: Liveness, step_seconds: float) -> None:
        self.attempt, self.workers, self._liveness = attempt, workers, liveness
        self.nodes: list[Node] = list(dict.fromkeys(worker.node for worker in workers))
        self.formed = self.moved = liveness.now
        self.statuses = [NOT_BEGUN] * len(workers)
        self.step_seconds = step_seconds
        self.lost: dict[int, Loss] = {}  # by rank
        self.start_failure: Failure | None = None
        self.over_since: float | None = None
        self.stalled_for = 0.0  # when it was given up
        self.was_called_off = False
        self._had_others_stopped = False

    @property
    def step(self) -> int:
        return max(status.step for status in self.statuses)

    @property
    def stall(self) -> float:
        return self._liveness.now - self.moved

    @property
    def failures(self) -> dict[int, Failure]:
        outcomes = enumerate(status.outcome for status in self.statuses)
        return {rank: outcome for rank, outcome in outcomes if isinstance(outcome, Failure)}

    @property
    def is_broken(self) -> bool:
        has_failed = any(status.outcome not in (None, "left", "finished") for status in self.statuses)
        return bool(has_failed or self.lost or self.start_failure or self.stalled_for or self.was_called_off)

    @property
    def has_no_known_cause(self) -> bool:
        """Broken with nothing to show but lost connections, which a broken link would explain."""
        cause = self.first_cause()
        has_cause = (cause and not cause[1].from_peer) or set(self.lost.values()) - {SLOW_TO_LEAVE}
        return self.is_broken and len(self.nodes) > 1 and not (has_cause or self.was_called_off)

    @property
    def may_still_train(self) -> bool:
        """Out of the head's sight: nobody is known to have left it."""
        return not any(
            status.outcome or (worker.is_gone and worker.node.heard > (self.over_since or math.inf))
            for worker, status in zip(self.workers, self.statuses, strict=True)
        )

    def inside(self) -> list[int]:
        """The ranks that have neither left nor been lost."""
        return [
            rank for rank, status in enumerate(self.statuses) if not (status.outcome or rank in self.lost)
        ]

    def first_cause(self) -> tuple[int, Failure] | None:
        """The earliest error that is not the echo of another rank's."""
        return min(self.failures.items(), key=lambda item: (item[1].from_peer, item[1].time), default=None)

    def update(self) -> None:
        for rank, (worker, old) in enumerate(zip(self.workers, self.statuses, strict=True)):
            if (new := worker.status) is not old and new.attempt == self.attempt:
                self.statuses[rank] = new
                if (new.changes, new.collectives) != (old.changes, old.collectives):
                    self.moved = self._liveness.now
            if worker.is_gone and not self.statuses[rank].outcome:
                self.lost.setdefault(rank, Loss("died", True))
        self.step_seconds = self.statuses[0].step_seconds or self.step_seconds

    def fail_to_start(self, failure: Failure) -> None:
        self.start_failure = failure

    def give_up(self) -> None:
        self.stalled_for = self.stalled_for or max(self.stall, 1e-3)

    def call_off(self) -> None:
        self.was_called_off = True

    def end(self) -> None:
        if self.over_since is None:
            self.over_since = self._liveness.now

    def lose_frozen(self) -> list[Worker]:
        stopped = [rank for rank in self.inside() if self.workers[rank].is_stopped]
        limit = ALL_FROZEN_SECONDS if len(stopped) == len(self.workers) > 1 else FROZEN_SECONDS
        frozen = [rank for rank in stopped if self.workers[rank].stopped_seconds >= limit]
        self._had_others_stopped |= bool(frozen) and len(stopped) > 1
        return self._lose(frozen, Loss(f"was frozen for {limit:.0f} s", not self._had_others_stopped))

    def lose_stuck(self) -> list[Worker]:
        """In a hang, the others wait for the rank that has entered the fewest collectives."""
        limit = max(STUCK_SECONDS, STUCK_STEPS * self.step_seconds)
        if self._liveness.silence(self.moved) <= limit or any(map(self._liveness.is_late, self.nodes)):
            return []
        phases = {status.phase for status in self.statuses}
        if phases != {Phase.STEPPING} and self.stall <= SLOW_PHASE_SECONDS:
            return []
        ranks, fewest = range(len(self.workers)), min(status.collectives for status in self.statuses)
        mute = [rank for rank in ranks if not self._liveness.answers(self.workers[rank])]
        behind = mute or [rank for rank in ranks if self.statuses[rank].collectives == fewest]
        if len(behind) == len(ranks) and Phase.USER_CODE in phases:
            return []  # nobody waits for anybody
        self.give_up()
        if len(behind) == len(ranks) > 1:
            return []
        is_waiting_for_storage = any(self.statuses[rank].phase != Phase.STEPPING for rank in behind)
        return self._lose(
            behind, Loss(f"made no progress for {self.stall:.0f} s", not is_waiting_for_storage)
        )

    def lose_silent(self) -> None:
        """They keep their processes, and may join a later group."""
        silent = [rank for rank in self.inside() if self._liveness.is_silent(self.workers[rank].node)]
        self._lose(silent, Loss("went silent", False))

    def lose_slow_leavers(self) -> list[Worker]:
        if self._liveness.silence(self.over_since or math.inf) <= max(LEAVE_SECONDS, 2 * self.step_seconds):
            return []
        slow = [rank for rank in self.inside() if not self._liveness.is_late(self.workers[rank].node)]
        return self._lose(slow, SLOW_TO_LEAVE)

    def _lose(self, ranks: list[int], loss: Loss) -> list[Worker]:
        self.lost |= dict.fromkeys(ranks, loss)
        return [self.workers[rank] for rank in ranks]
