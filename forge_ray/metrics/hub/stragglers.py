"""Finding the rank that the others wait for. Collectives make step times equal, so it takes compute time."""

from collections import deque
from typing import NamedTuple

import numpy as np

from forge_ray.metrics.hub.join import Joined

FEWEST_STEPS = 10
SLOW_RATIO = 1.1
# Enough that the slowest of thousands of healthy ranks is not named by chance.
STANDARD_ERRORS = 5
MAD_TO_ERROR_OF_MEDIAN = 1.4826 * 1.2533


class Slowest(NamedTuple):
    rank: int
    ratio: float
    is_straggler: bool


class Stragglers:
    """For one worker group."""

    def __init__(self, window: int) -> None:
        self._ratios: deque[np.ndarray] = deque(maxlen=max(window, FEWEST_STEPS))

    def add(self, step: Joined) -> None:
        if not step.is_complete or step.world_size == 1:
            return
        reports = [step.reports[rank] for rank in range(step.world_size)]
        seconds = np.array([report.compute_sec or 0.0 for report in reports])
        tokens = np.array([1 if report.tokens is None else report.tokens for report in reports])
        working = tokens > 0
        if working.sum() < 2 or not (seconds[working] > 0).all():
            return
        per_token = seconds / np.maximum(tokens, 1)
        # A larger share of the batch takes longer, and a smaller one costs more per token: slow is both.
        ratio = np.minimum(seconds / _typical(seconds[working]), per_token / _typical(per_token[working]))
        if len(shares := np.unique(tokens[working])) == 2:  # an uneven split: equals compare exactly
            for equals in (tokens == share for share in shares):
                if equals.sum() > 1:
                    ratio[equals] = seconds[equals] / _typical(seconds[equals])
        self._ratios.append(np.where(working, ratio, 1).astype(np.float32))

    def metrics(self) -> dict[str, float]:
        if not (slowest := self.slowest()):
            return {}
        named = {"cluster/slowest_rank": slowest.rank} if slowest.is_straggler else {}
        return {"cluster/straggler_ratio": slowest.ratio, **named}

    def slowest(self) -> Slowest | None:
        if len(self._ratios) < FEWEST_STEPS:
            return None
        ratios = np.stack(self._ratios)
        usual = np.median(ratios, axis=0)
        rank = int(usual.argmax())
        deviations = np.abs(ratios - usual)
        # In a small group the typical rank's ratio is always 1, which hides the jitter.
        jitter = max(np.median(deviations), np.median(deviations[:, rank]))
        error = MAD_TO_ERROR_OF_MEDIAN * jitter / len(ratios) ** 0.5
        ratio = float(usual[rank])
        return Slowest(rank, ratio, bool(ratio > max(SLOW_RATIO, 1 + STANDARD_ERRORS * error)))


def _typical(values: np.ndarray) -> float:
    """The lower median, so that of two ranks the faster one sets the pace."""
    return float(np.sort(values)[(len(values) - 1) // 2])
