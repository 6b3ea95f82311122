"""A submission's life in the driver: its lease, requests to stop, and an ending that is always true."""

from __future__ import annotations

import contextlib
import os
import shlex
import signal
import threading
import time
from collections.abc import Callable, Mapping
from types import FrameType
from typing import TYPE_CHECKING, Any, Self

from forge_ray import runs
from forge_ray.config import Job
from forge_ray.errors import BadInput, ForgeError, Interrupted
from forge_ray.metrics.secrets import plain_json, redact
from forge_ray.runs import Ending, Submission
from forge_ray.storage import Folder

if TYPE_CHECKING:
    from forge_ray.cluster.metrics.hub import Hub
    from forge_ray.metrics.hub.spikes import OnSpike

TRACKER_SECONDS = 20
# `ray job stop` kills the driver 3 s after its signal.
HURRIED_TRACKER_SECONDS = 1.5
LONGEST_REASON = 4000
POLL_SECONDS = 0.5
BUCKET_POLL_SECONDS = 3.0  # each request is billed
POLLS_PER_LISTING = 10
# Of the time between `ray job stop`'s signal and its kill, this much is kept back from saving.
CLOSING_SECONDS = 2


def submit_own_loop(job: Job, steps: int | None, config: Mapping[str, Any] | None) -> Submission:
    """For a training function of the user's own."""
    run = Folder(job.run_uri)
    if (earlier := runs.submissions(run)) and "own_loop" not in earlier[-1].record():
        raise BadInput(f"{run} is a run of `forge-ray train`. Choose another name for your own function.")
    own = {"steps": steps, "config": plain_json(dict(config or {}))}
    return runs.submit(run, {"config": job.model_dump(mode="json"), "own_loop": own})


def run_to_its_end(
    submission: Submission,
    train: Callable[[Hub, Callable[[], bool]], Ending],
    on_spike: OnSpike | None = None,
) -> None:
    """`train` gets the hub, and a function that says when to stop."""
    from forge_ray.cluster.metrics.hub import Hub

    ending: Ending = "failed"
    reason = ""
    with submission.renewing(), StopRequests(submission) as requests:
        hub = Hub.start(submission, on_spike)
        try:
            ending = train(hub, requests.should_stop)
            if ending == "stopped":
                hub.event(
                    "stop", "Stopped on request. Run the same job again to resume from its last checkpoint."
                )
        except (Interrupted, KeyboardInterrupt) as error:
            ending, reason = "interrupted", str(error)
            raise
        except Exception as error:
            reason = str(error)
            raise
        finally:
            # `forge-ray stop` returns at the ending, so the trackers come first unless a kill is near.
            if requests.is_hurried:
                _end(submission, ending, reason)
            hub.close(ending, HURRIED_TRACKER_SECONDS if requests.is_hurried else TRACKER_SECONDS)
            _end(submission, ending, reason)
    if ending == "stopped" and requests.was_signalled:
        raise ForgeError(f"Stopped before the end. See: forge-ray status {shlex.quote(submission.run.uri)}")


def _end(submission: Submission, ending: Ending, reason: str) -> None:
    with contextlib.suppress(OSError):  # the lease then expires, and the run reads as interrupted
        submission.end(ending, redact(reason)[:LONGEST_REASON])


def save_on_term_seconds() -> float:
    """Ray reads this variable from the head's environment, which the driver inherits."""
    wait = os.environ.get("RAY_JOB_STOP_WAIT_TIME_S", "").strip()
    return max(1, (float(wait) if wait.isdecimal() else 3) - CLOSING_SECONDS)


class StopRequests:
    """`forge-ray stop`, a signal, or a newer job."""

    def __init__(self, submission: Submission) -> None:
        self._submission = submission
        self._done = threading.Event()
        self._was_asked = self._is_superseded = self.was_signalled = False
        self._deadline: float | None = None
        self._old_handlers: dict[int, Any] = {}

    def __enter__(self) -> Self:
        threading.Thread(target=self._watch_storage, name="stop-requests", daemon=True).start()
        if threading.current_thread() is threading.main_thread():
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
