"""Where a rank is, readable from other threads. Needs no torch."""

import contextlib
import time
from collections import deque
from collections.abc import Callable, Iterator
from enum import StrEnum

# Compiling and first allocations make a group's first steps far slower than the rest.
STARTING_STEPS = 3


class Phase(StrEnum):
    STARTING = "starting"
    STEPPING = "stepping"
    READING = "reading data"
    EVALUATING = "evaluating"
    SAVING = "saving"
    PROFILING = "profiling"


class Progress:
    def __init__(self, on_first_step: Callable[[], None] = lambda: None) -> None:
        self._on_first_step = on_first_step
        self.step = 0  # the last one finished
        self.first_step_began: float | None = None
        self.last_step_ended: float | None = None
        self.step_seconds: deque[float] = deque(maxlen=20)
        self.compute_per_token: deque[float] = deque(maxlen=20)
        self._detour: Phase | None = None
        self._changed = time.monotonic()

    @property
    def phase(self) -> Phase:
        return self._detour or (Phase.STARTING if len(self.step_seconds) < STARTING_STEPS else Phase.STEPPING)

    @property
    def seconds_in_phase(self) -> float:
        return time.monotonic() - self._changed

    def finished(self, step: int, started: float, ended: float) -> None:
        self.step, self.last_step_ended = step, ended
        self.step_seconds.append(ended - started)
        self._changed = time.monotonic()
        if self.first_step_began is None:
            self.first_step_began = started
            self._on_first_step()

    @contextlib.contextmanager
    def during(self, phase: Phase) -> Iterator[None]:
        outer, self._detour, self._changed = self._detour, phase, time.monotonic()
        try:
            yield
        finally:
            self._detour, self._changed = outer, time.monotonic()
