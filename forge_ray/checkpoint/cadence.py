"""When the next snapshot is due, from the time that steps lost to the last ones. Needs no torch.

Most of a snapshot's work is Ray's, in other processes. Whether that slows training depends on spare cores and
on the network, so only the steps themselves can tell.
"""

import math
import statistics
from collections import deque

TIME_SHARE = 0.015
SHORTEST_INTERVAL_SECONDS = 1.0
# Off every interval. It keeps a small model's work at risk near a second, for at most 2.6% of the time.
HEAD_START_SECONDS = 0.75
# The first of each generation also pays for new memory and connections, which later ones reuse.
FIRST_SNAPSHOTS, FIRST_DISCOUNT = 2, 4


class Cadence:
    """All times are on the monotonic clock."""

    def __init__(self) -> None:
        self._count = 0
        self._began = self._ended = -math.inf
        self._stall = 0.0
        self._last_step_ended: float | None = None
        self._steps_beside: list[float] = []
        self._quiet_steps: deque[float] = deque(maxlen=9)
        self._earlier_costs: deque[float] = deque(maxlen=2)

    def snapshot_began(self, now: float) -> None:
        if self._count and self._quiet_steps:
            self._earlier_costs.append(self._cost())
        self._count += 1
        self._began, self._ended, self._steps_beside = now, math.inf, []

    def snapshot_ended(self, now: float, stall: float) -> None:
        self._stall, self._ended = stall, now

    def step_ended(self, now: float) -> None:
        if (began := self._last_step_ended) is not None:
            (self._steps_beside if began < self._ended else self._quiet_steps).append(now - began)
        self._last_step_ended = now

    def is_due(self, now: float) -> bool:
        if not self._count:
            return True
        if not self._quiet_steps or (self._last_step_ended or 0) < self._ended:
            return False
        # The cheapest of three, because a slow step can have other causes.
        interval = min([*self._earlier_costs, self._cost()]) / TIME_SHARE
        if self._count <= FIRST_SNAPSHOTS:
            interval /= FIRST_DISCOUNT
        return now - self._began >= max(SHORTEST_INTERVAL_SECONDS, interval - HEAD_START_SECONDS)

    def _cost(self) -> float:
        lost = sum(self._steps_beside) - len(self._steps_beside) * statistics.median(self._quiet_steps)
        return max(self._stall, min(lost, self._ended - self._began))
