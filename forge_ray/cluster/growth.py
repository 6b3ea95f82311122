"""Decides when a larger group is worth a regroup."""

from collections import deque

SHORT_LIFE_SECONDS = 25.0
LONGEST_WAIT_SECONDS = 120.0
MEMORY_SECONDS = 600.0
# Regroups by choice take at most about one part in this many of the time.
PAYBACK = 10


class Growth:
    def __init__(self) -> None:
        self._short_lives: deque[tuple[float, float]] = deque(maxlen=5)
        self._not_before = 0.0

    def node_left(self, lifetime: float, now: float) -> None:
        if lifetime < max(SHORT_LIFE_SECONDS, self.probation(now)):
            self._short_lives.append((now, lifetime))

    def regrouped(self, seconds: float, now: float) -> None:
        self._not_before = now + min(PAYBACK * seconds, LONGEST_WAIT_SECONDS)

    def probation(self, now: float) -> float:
        """Once nodes keep vanishing young, a new one must first outlive them."""
        lives = [lifetime for when, lifetime in self._short_lives if now - when < MEMORY_SECONDS]
        return min(2 * max(lives), LONGEST_WAIT_SECONDS) if len(lives) >= 2 else 0.0

    def admits(self, node_age: float, now: float) -> bool:
        return now >= self._not_before and node_age >= self.probation(now)
