"""Puts the ranks' reports of each step together, in order, however they arrive."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from forge_ray.metrics.reports import Batch, Place, StepReport, send_interval

# How long a step waits for a silent rank, and for one whose group has already been replaced.
TIMEOUT_SECONDS = 10.0
SETTLE_SECONDS = 0.25


class Joined(NamedTuple):
    place: Place
    world_size: int
    reports: dict[int, StepReport]  # by rank; a rank that died is missing
    first_seen: float = 0

    @property
    def is_complete(self) -> bool:
        return len(self.reports) == self.world_size

    @property
    def first(self) -> StepReport:
        """The lowest rank's report."""
        return self.reports[min(self.reports)]


class Joiner:
    def __init__(self, done: Place = (-1, -1)) -> None:
        self.done = done
        self._waiting: dict[Place, Joined] = {}
        self._newest_attempt = done[0]
        self._newest_since = -math.inf

    def add(self, batch: Batch, now: float) -> None:
        worker = batch.worker
        if worker.attempt > self._newest_attempt:
            self._newest_attempt, self._newest_since = worker.attempt, now
        for report in batch.steps:
            place = (worker.attempt, report.number)
            if place > self.done:
                if place not in self._waiting:
                    self._waiting[place] = Joined(place, worker.world_size, {}, now)
                self._waiting[place].reports[worker.rank] = report

    def ready(self, now: float) -> Iterator[Joined]:
        """The steps that nothing more is expected for. At `now` = inf, all of them."""
        for place in sorted(self._waiting):
            if not self._is_ready(self._waiting[place], now):
                return
            self.done = place
            yield self._waiting.pop(place)

    def _is_ready(self, step: Joined, now: float) -> bool:
        attempt, number = step.place
        interval = send_interval(step.world_size)
        if step.is_complete and self.done == (attempt, number - 1):
            return True
        if now - step.first_seen > TIMEOUT_SECONDS + 2 * interval:
            return True
        # The old group's last reports may still be on their way when the new group appears.
        has_settled = now - max(self._newest_since, step.first_seen) > SETTLE_SECONDS + interval
        return has_settled and (attempt < self._newest_attempt or (step.is_complete and number == 0))
