"""Brings answers and timers to one thread, so that nothing else in the runner needs a lock."""

import heapq
import itertools
import queue
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from forge_ray.elastic.messages import Event

Work = Callable[[], Event | None]


class Inbox:
    def __init__(self) -> None:
        self._queue: queue.SimpleQueue[Work] = queue.SimpleQueue()
        self._timers: list[tuple[float, int, Work]] = []  # a heap
        self._order = itertools.count()
        self._epoch = time.time() - time.monotonic()

    def now(self) -> float:
        """A Unix time that never jumps."""
        return self._epoch + time.monotonic()

    def put(self, event: Event | None) -> None:
        """From any thread."""
        self._queue.put(lambda: event)

    def soon(self, work: Work) -> None:
        """From any thread."""
        self._queue.put(work)

    def when_done(
        self,
        future: Future,
        on_answer: Callable[[Any], Event | None],
        on_error: Callable[[BaseException], Event | None] = lambda _: None,
    ) -> None:
        def handle() -> Event | None:
            return on_error(error) if (error := future.exception()) else on_answer(future.result())

        future.add_done_callback(lambda _: self._queue.put(handle))

    def after(self, seconds: float, work: Work) -> None:
        heapq.heappush(self._timers, (self.now() + seconds, next(self._order), work))

    def every(self, seconds: float, work: Callable[[], None]) -> None:
        def again() -> None:
            work()
            self.after(seconds, again)

        self.after(seconds, again)

    def take(self, timeout: float) -> list[Event]:
        """Does all the work that is due, after waiting for some. Returns the events that came of it."""
        due = []
        try:
            until_timer = self._timers[0][0] - self.now() if self._timers else timeout
            due.append(self._queue.get(timeout=max(0, min(timeout, until_timer))))
            while True:
                due.append(self._queue.get_nowait())
        except queue.Empty:
            pass
        while self._timers and self._timers[0][0] <= self.now():
            due.append(heapq.heappop(self._timers)[2])
        return [event for work in due if (event := work()) is not None]
