"""Gives each rank a share of a step's rows that follows its speed.

Gradients are summed over tokens, so any split of the batch gives the same loss.
"""

import heapq
import itertools
import math
import operator
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

# A window holds so much compute that one slow moment moves no rows, and comparing speeds costs nothing.
WINDOW_SECONDS = 5.0
FEWEST_STEPS = 4
WORTHWHILE_SAVING = 0.05


@dataclass
class Pace:
    """A worker's own, which it takes from group to group."""

    seconds_per_row: float | None = None


def split(total: int, paces: Sequence[float]) -> list[int]:
    """The counts with which the last rank ends soonest. Each gets a row if it can, and so is still timed."""
    size = len(paces)
    if total <= size:
        return [int(rank < total) for rank in range(size)]
    speed = sum(1 / pace for pace in paces)
    counts = [max(1, int((total - size) / speed / pace)) for pace in paces]
    ends = [((counts[rank] + 1) * paces[rank], rank) for rank in range(size)]
    heapq.heapify(ends)
    for _ in range(total - sum(counts)):
        rank = ends[0][1]
        counts[rank] += 1
        heapq.heapreplace(ends, ((counts[rank] + 1) * paces[rank], rank))
    return counts


class Shares:
    """One group's. All its ranks make the same calls at the same steps, and come to the same shares."""

    def __init__(
        self, total: int, paces: Sequence[float | None], own: Pace, fit: Callable[[list[int]], bool]
    ) -> None:
        """`paces` are by rank, where known. `fit` says whether the ranks can hold such counts."""
        self._total, self._own, self._fit = total, own, fit
        self._paces = [1.0] * len(paces)  # that the counts were made for
        self.counts = split(total, self._paces)
        self._timings: list[float] = []
        self._steps, self._window = 0, FEWEST_STEPS
        self._follow(_filled_in(paces))

    def parts(self, rows: int) -> list[range]:
        """By rank, of any number of rows, such as those that a lost node left undone."""
        counts = self.counts if rows == self._total else split(rows, self._paces)
        return [range(*ends) for ends in itertools.pairwise([0, *itertools.accumulate(counts)])]

    def add_timing(self, seconds: float | None, rows: int) -> None:
        if seconds and rows:
            self._timings.append(seconds / rows)

    def revise(self, gather_by_rank: Callable[[Any], list[Any]]) -> bool:
        """Call before each step. At the end of a window it waits for all ranks. True: the counts are new."""
        if self._steps < self._window:
            self._steps += 1
            return False
        own = statistics.median(self._timings) if self._timings else None
        paces = _filled_in(gather_by_rank(own))
        self._window = max(FEWEST_STEPS, math.ceil(WINDOW_SECONDS / _longest(self.counts, paces)))
        if 2 * self._steps < self._window:  # the steps are shorter than was known
            self._steps += 1
            return False
        self._own.seconds_per_row, self._timings, self._steps = own, [], 1
        return self._follow(paces)

    def describe(self) -> str:
        rank = max(range(len(self.counts)), key=self._paces.__getitem__)
        return (
            f"Workers take {min(self.counts)} to {max(self.counts)} rows of a step, by their speed. "
            f"The slowest is rank {rank}, at {min(self._paces) / self._paces[rank]:.0%} of the fastest."
        )

    @property
    def are_even(self) -> bool:
        return self.counts == split(self._total, [1.0] * len(self.counts))

    def _follow(self, paces: list[float]) -> bool:
        counts = split(self._total, paces)
        is_better = _longest(counts, paces) < (1 - WORTHWHILE_SAVING) * _longest(self.counts, paces)
        if is_new := is_better and self._fit(counts):
            self.counts, self._paces = counts, paces
        return is_new


def _filled_in(paces: Sequence[float | None]) -> list[float]:
    """A worker that has not been timed is taken for a typical one."""
    typical = statistics.median([pace for pace in paces if pace] or [1.0])
    return [pace or typical for pace in paces]


def _longest(counts: Sequence[int], paces: Sequence[float]) -> float:
    return max(map(operator.mul, counts, paces))
