"""Where a rank is, readable from other threads. Needs no torch."""

import contextlib
import statistics
import time
from collections import deque
from collections.abc import Callable, Iterator

from forge_ray.elastic.status import Phase

# Compiling and first allocations make a group's first steps far slower than the rest.
STARTING_STEPS = 3


class Progress:
    def __init__(self, on_first_step: Callable[[], None] = lambda: None) -> None:
        self._on_first_step = on_first_step
        self.began = time.time()
        self.restored: tuple[int, str] | None = None
        self.step = 0  # the last one finished
        self.changes = 0
        self.first_step_began: float | None = None
        self.last_step_ended: float | None = None
        self._seconds: deque[float] = deque(maxlen=20)
        self._detour: Phase | None = None
        self._changed = time.monotonic()

    @property
    def phase(self) -> Phase:
        return self._detour or (Phase.STARTING if len(self._seconds) < STARTING_STEPS else Phase.STEPPING)

    @property
    def seconds_in_phase(self) -> float:
        return time.monotonic() - self._changed

    @property
    def step_seconds(self) -> float:
        return statistics.median_low(seconds) if (seconds := list(self._seconds)) else 0

    def start_from(self, step: int, source: str) -> None:
        self.step, self.restored = step, (step, source)

    def finished(self, step: int, started: float, ended: float) -> None:
        self.step, self.last_step_ended = step, ended
        self._seconds.append(ended - started)
        self._change(self._detour)
        if self.first_step_began is None:
            self.first_step_began = started
            self._on_first_step()

    @contextlib.contextmanager
    def during(self, phase: Phase | None) -> Iterator[None]:
        """None is for steps of a regular length, in which a long stall is a hang."""
        outer = self._detour
        self._change(phase)
        try:
            yield
        finally:
            self._change(outer)

    def _change(self, detour: Phase | None) -> None:
        self._detour, self._changed = detour, time.monotonic()
        self.changes += 1
