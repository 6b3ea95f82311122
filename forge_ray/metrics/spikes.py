"""Telling a loss spike from noise."""

import math
import statistics
from collections import deque

WINDOW = 64
FEWEST_STEPS = 20
# A spike is this many robust deviations, and this share of the level, above the recent median.
DEVIATIONS = 8
SHARE = 0.2
MAD_TO_DEVIATION = 1.4826


class SpikeDetector:
    def __init__(self) -> None:
        self._recent: deque[tuple[int, float]] = deque(maxlen=WINDOW)
        self._in_spike = False

    def see(self, step: int, loss: float) -> float | None:
        """The usual loss, if this step begins a spike."""
        while self._recent and self._recent[-1][0] >= step:
            self._recent.pop()
            self._in_spike = False
        if not math.isfinite(loss):
            return None
        losses = [each for _, each in self._recent]
        self._recent.append((step, loss))
        if len(losses) < FEWEST_STEPS:
            return None
        level = statistics.median(losses)
        if loss - level <= SHARE * abs(level) / 2:
            self._in_spike = False
            return None
        deviation = MAD_TO_DEVIATION * statistics.median(abs(each - level) for each in losses)
        if self._in_spike or loss - level <= max(DEVIATIONS * deviation, SHARE * abs(level)):
            return None
        self._in_spike = True
        return level
