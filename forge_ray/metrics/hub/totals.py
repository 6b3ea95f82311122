"""What a run has kept: the seconds and tokens of the steps that no fault has undone."""

import bisect
from collections.abc import Iterable

import numpy as np

MOST_MARKS = 20_000


class Totals:
    """Remembers the totals at past steps, so that going back takes the lost work off again."""

    def __init__(self, marks: Iterable[tuple[int, float, int]] = ()) -> None:
        self._marks = [(0, 0.0, 0), *marks]  # step, seconds, tokens
        self._exact_from = 0
        self._thin_out()

    def copy(self) -> "Totals":
        other = Totals(self._marks[1:])
        other._exact_from = self._exact_from
        return other

    def add(self, step: int, seconds: float, tokens: int) -> tuple[float, int]:
        self._go_back_to(step - 1)
        _, kept_seconds, kept_tokens = self._marks[-1]
        self._marks.append((step, kept_seconds + seconds, kept_tokens + tokens))
        self._thin_out()
        return kept_seconds + seconds, kept_tokens + tokens

    def drop_between(self, after: int, before: int) -> None:
        """Steps that were undone and then passed over, which no later step gives away."""
        later = [mark for mark in self._marks if mark[0] >= before]
        self._go_back_to(before - 1)
        _, seconds, tokens = self._marks[-1]
        self._go_back_to(after)
        _, kept_seconds, kept_tokens = self._marks[-1]
        self._marks += [(step, s - seconds + kept_seconds, t - tokens + kept_tokens) for step, s, t in later]

    def _go_back_to(self, step: int) -> None:
        if step >= self._marks[-1][0]:
            return
        cut = max(1, bisect.bisect_right(self._marks, step, key=lambda mark: mark[0]))
        around = self._marks[cut - 1 : cut + 1]
        del self._marks[cut:]
        if self._exact_from > step > around[0][0]:
            steps, seconds, tokens = zip(*around, strict=True)
            between = float(np.interp(step, steps, seconds)), round(np.interp(step, steps, tokens))
            self._marks.append((step, *between))
        self._exact_from = min(self._exact_from, step)

    def _thin_out(self) -> None:
        """Old marks grow sparse, so memory stays level. Going back that far interpolates."""
        while len(self._marks) > MOST_MARKS:
            old = len(self._marks) - MOST_MARKS // 2
            self._exact_from = max(self._exact_from, self._marks[old][0])
            self._marks[:old] = self._marks[:old:2]
