"""Which logged records get a line in the job's log."""

import math
from collections.abc import Callable

from forge_ray.metrics import lines
from forge_ray.metrics.journal.segments import Record, metrics_in

SECONDS_BETWEEN_LINES = 1.0


class StepLines:
    """A function may report thousands of times a second. Beyond the schedule, one line a second is enough."""

    def __init__(self, say: Callable[[str, str], None], shows_own: bool) -> None:
        self._say, self._shows_own = say, shows_own
        self._last_times = {True: -math.inf, False: -math.inf}  # of steps, and of reports outside the loop
        self._held: tuple[str, str] | None = None

    def add(self, record: Record, planned: int | None, is_scheduled: bool) -> None:
        is_step = "kept_sec" in record
        key = f"{record['attempt']}/{record['number']}"
        self._held = key, lines.step_line(record["step"], metrics_in(record), planned, self._shows_own)
        if is_scheduled or abs(record["time"] - self._last_times[is_step]) >= SECONDS_BETWEEN_LINES:
            self._last_times[is_step] = record["time"]
            self.flush()

    def flush(self) -> None:
        """Print the newest line if it was held back."""
        if self._held:
            self._say(*self._held)
        self._held = None
