"""The ways a driver learns that it should stop: `forge-ray stop`, a signal, or a newer job."""

import contextlib
import os
import signal
import threading
import time
from types import FrameType
from typing import Any, Self

from forge_ray.errors import Interrupted
from forge_ray.runs import Submission

POLL_SECONDS = 0.5
BUCKET_POLL_SECONDS = 3.0  # each request is billed
POLLS_PER_LISTING = 10
# Of the time between `ray job stop`'s signal and its kill, this much is kept back from saving.
CLOSING_SECONDS = 2


def save_on_term_seconds() -> float:
    """Ray reads this variable from the head's environment, which the driver inherits."""
    wait = os.environ.get("RAY_JOB_STOP_WAIT_TIME_S", "").strip()
    return max(1, (float(wait) if wait.isdecimal() else 3) - CLOSING_SECONDS)


class StopRequests:
    def __init__(self, submission: Submission) -> None:
        self._submission = submission
        self._done = threading.Event()
        self._was_asked = self._is_superseded = self.was_signalled = False
        self._deadline: float | None = None
        self._old_handlers: dict[int, Any] = {}

    def __enter__(self) -> Self:
        threading.Thread(target=self._watch_storage, name="stop-requests", daemon=True).start()
        self._old_handlers = {
            each: signal.signal(each, self._on_signal) for each in (signal.SIGINT, signal.SIGTERM)
        }
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        for number, handler in self._old_handlers.items():
            signal.signal(number, handler)

    @property
    def is_hurried(self) -> bool:
        return self._deadline is not None

    def should_stop(self) -> bool:
        if self._is_superseded:
            raise Interrupted(f"A newer job has taken over {self._submission.run}.")
        if self._deadline is not None and time.monotonic() >= self._deadline:
            raise Interrupted("Interrupted. Run the same job again to resume from the last checkpoint.")
        return self._was_asked or self.was_signalled

    def _on_signal(self, number: int, _: FrameType | None) -> None:
        if self._deadline is None and (number == signal.SIGTERM or self.was_signalled):
            self._deadline = time.monotonic() + (save_on_term_seconds() if number == signal.SIGTERM else 0)
        elif number == signal.SIGINT and self._deadline is not None:
            raise KeyboardInterrupt
        elif number == signal.SIGINT:
            print("\nSaving, then stopping. Press Ctrl-C again to leave at once.", flush=True)
        self.was_signalled = True

    def _watch_storage(self) -> None:
        polls, pause = 0, POLL_SECONDS if self._submission.run.is_local else BUCKET_POLL_SECONDS
        while not self._done.wait(pause):
            polls += 1
            with contextlib.suppress(OSError):
                self._was_asked = self._was_asked or self._submission.stop_requested()
                if polls % POLLS_PER_LISTING == 0:
                    self._is_superseded = self._submission.is_superseded()
