"""The trackers' process: a thread for each, until the run's ending arrives on standard input."""

import contextlib
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import cast

from forge_ray import runs
from forge_ray.config import Metrics
from forge_ray.metrics.trackers.base import RunInfo, run_info
from forge_ray.metrics.trackers.follow import Follower
from forge_ray.metrics.trackers.states import enabled
from forge_ray.storage import Folder

POLL_SECONDS = 2.0
BUCKET_POLL_SECONDS = 15.0  # each request is billed
LONGEST_RETRY_SECONDS = 30.0
CURE_SECONDS = 600.0  # between looks at whether the user has mended a lasting error
LAST_TRIES = 2
ORPHAN_SECONDS = 8.0  # less than a lease, so that the next submission has the trackers to itself


def follow(name: str, run: RunInfo, ending: Future[runs.State], say: Callable[[str], None]) -> None:
    usual = POLL_SECONDS if run.folder.is_local else BUCKET_POLL_SECONDS
    follower, pause = Follower(name, run, say), usual
    while not ending.done():
        pause = usual if follower.catch_up() else min(2 * pause, LONGEST_RETRY_SECONDS)
        with contextlib.suppress(TimeoutError):
            ending.result(CURE_SECONDS if follower.needs_cure else pause)
    any(follower.catch_up(ending.result()) for _ in range(LAST_TRIES))


def main(uri: str, submission_id: str, settings_json: str) -> None:
    # `ray job stop` signals all of the driver's children. The driver then says how the run ended.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    to_driver = os.dup(1)
    os.dup2(2, 1)

    def say(line: str) -> None:
        with contextlib.suppress(OSError):
            os.write(to_driver, f"{line}\n".encode(errors="replace"))

    run = run_info(
        runs.Submission(Folder(uri, retry_seconds=60), submission_id),
        Metrics.model_validate_json(settings_json),
    )
    ending: Future[runs.State] = Future()
    names = enabled(run.settings)
    threads = [threading.Thread(target=follow, args=(name, run, ending, say), daemon=True) for name in names]
    for thread in threads:
        thread.start()
    told = sys.stdin.readline().strip()
    ending.set_result(cast(runs.State, told or "interrupted"))  # silence: the driver was killed
    deadline = time.monotonic() + ORPHAN_SECONDS
    for thread in threads:
        thread.join(None if told else max(0, deadline - time.monotonic()))
    os.killpg(os.getpid(), signal.SIGKILL)  # this process leads its group; the libraries' exit hooks can hang


if __name__ == "__main__":
    main(*sys.argv[1:])
