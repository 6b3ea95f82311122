"""The driver's side of watching a training loop of the user's own."""

import contextlib
import signal
import sys
import threading
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from pydantic import ValidationError

from forge_ray import runs
from forge_ray.cluster.connect import connected
from forge_ray.cluster.submission import submit_own_loop
from forge_ray.config import Job, Metrics, Run
from forge_ray.config.parse import explain
from forge_ray.metrics.secrets import redact
from forge_ray.storage import absolute

if TYPE_CHECKING:
    from forge_ray.cluster.metrics.hub import Hub

CLOSE_SECONDS = 20
TERMINATED_CLOSE_SECONDS = 2  # `ray job stop` kills after 3


@contextlib.contextmanager
def watch(
    name: str,
    *,
    storage: str = Run().storage,
    metrics: Metrics | None = None,
    steps: int | None = None,
    config: Mapping[str, Any] | None = None,
) -> Iterator["Hub"]:
    """Yields the hub to hand to each worker's MetricsTracker. The same name again continues the run.

    Joins or starts a Ray cluster unless Ray is already initialised. `steps` gives progress and an ETA,
    and `config` goes to the trackers.
    """
    try:
        job = Job(run=Run(name=name, storage=absolute(storage)), metrics=metrics or Metrics())
    except ValidationError as error:
        raise explain(error) from None
    with connected():
        from forge_ray.cluster.metrics.hub import Hub

        submission = submit_own_loop(job, steps, config)
        with submission.renewing(), _exiting_on_sigterm():
            hub = Hub.start(submission)
            hub.event("start", f"watching {submission.run}")
            state: runs.Ending = "finished"
            reason, timeout = "", CLOSE_SECONDS
            try:
                yield hub
            except Exception as error:
                state, reason = "failed", redact(f"{type(error).__name__}: {error}")[:1000]
                hub.event("fault", reason)
                raise
            except BaseException as error:
                if not (isinstance(error, SystemExit) and not error.code):
                    state = "interrupted"
                    timeout = TERMINATED_CLOSE_SECONDS if isinstance(error, SystemExit) else timeout
                raise
            finally:
                try:
                    hub.close(state, timeout)
                finally:
                    submission.end(state, reason)


@contextlib.contextmanager
def _exiting_on_sigterm() -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)
