"""Tells a bug, which comes back at the same step, from bad luck. Preemptions are never counted."""

from dataclasses import dataclass
from typing import Literal

ERRORS_OF_A_BUG = 2
# Crashes and hangs have more innocent causes than exceptions do.
CRASHES_OF_A_BUG = 6

Verdict = Literal["retry", "retry without the suspect", "give up"]


@dataclass
class Budget:
    """Counts the faults since the run last got further than ever before."""

    barrier: int = 0  # the step that has not been passed
    errors: int = 0
    crashes: int = 0
    suspect: str | None = None  # a device to leave out until the barrier is passed
    first_cause: str = ""

    def is_passed(self, step: int) -> bool:
        # Results are read one step late, so a fault in step k can strike when k - 2 is the last known.
        return bool(self.errors or self.crashes) and step > self.barrier + 1

    def count(self, step: int, cause: str, device: str | None, *, is_error: bool, has_spare: bool) -> Verdict:
        """`step` is the last finished one. `has_spare`: min_workers can be met without `device`."""
        if not (self.errors or self.crashes):
            self.barrier, self.first_cause = step + 1, cause
        self.errors += is_error
        self.crashes += not is_error
        if self.errors < ERRORS_OF_A_BUG and self.crashes < CRASHES_OF_A_BUG:
            return "retry"
        if self.suspect is None and device and has_spare:
            self.suspect = device
            return "retry without the suspect"
        return "give up"
