"""The scale-up policy: when a larger group is worth a regroup."""

from collections import deque

SHORT_LIFE_SECONDS = 25.0
LONGEST_WAIT_SECONDS = 120.0
MEMORY_SECONDS = 600.0
# Regroups by choice take at most about one part in this many of the time.
PAYBACK = 10
# Workers that start together should join together.
GATHER_SECONDS = 10


class ScaleUpPolicy:
    def __init__(self) -> None:
        self._short_lives: deque[tuple[float, float]] = deque(maxlen=5)
        self._not_before = 0.0
        self._possible_since: float | None = None

    def node_left(self, lifetime: float, now: float) -> None:
        if lifetime < max(SHORT_LIFE_SECONDS, self.probation(now)):
            self._short_lives.append((now, lifetime))

    def group_formed(self) -> None:
        self._possible_since = None

    def regrouped(self, seconds: float, now: float) -> None:
        self._not_before = now + min(PAYBACK * seconds, LONGEST_WAIT_SECONDS)

    def probation(self, now: float) -> float:
        """Once nodes keep vanishing young, a new one must first outlive them."""
        lives = [lifetime for when, lifetime in self._short_lives if now - when < MEMORY_SECONDS]
        return min(2 * max(lives), LONGEST_WAIT_SECONDS) if len(lives) >= 2 else 0.0

    def is_paid_back(self, now: float) -> bool:
        return now >= self._not_before

    def gather(self, *, all_are_ready: bool, now: float) -> bool:
        """Call while a group could be formed. True once it should wait no longer for the others."""
        if self._possible_since is None:
            self._possible_since = now
        return all_are_ready or now - self._possible_since > GATHER_SECONDS
