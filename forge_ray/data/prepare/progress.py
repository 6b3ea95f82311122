"""A line now and then, which reads as well in a job's log as in a terminal."""

import time
from collections.abc import Callable
from datetime import timedelta

EVERY_SECONDS = 5.0


class Progress:
    def __init__(self, stage: str, total: int, say: Callable[[str], None]) -> None:
        self._stage, self._total, self._say = stage, total, say
        self._done = self._tokens = 0
        self._began = self._said = time.monotonic()

    def advance(self, done: int, tokens: int) -> None:
        self._done += done
        self._tokens += tokens
        now = time.monotonic()
        if self._done and now - self._said >= EVERY_SECONDS:
            self._said, elapsed = now, now - self._began
            left = timedelta(seconds=round(elapsed * (self._total - self._done) / self._done))
            self._say(
                f"{self._stage}: {self._done / self._total:4.0%}, {self._tokens:,} tokens, "
                f"{self._tokens / elapsed / 1e6:.1f} M tokens/s, ETA {left}"
            )
