"""The hub: an actor that collects every rank's reports, and the handle that reaches it."""

import asyncio
import contextlib
import threading
import time
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, Self

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from forge_ray import runs
from forge_ray.cluster.metrics.gauges import Gauges
from forge_ray.metrics.lines import event_line
from forge_ray.metrics.reports import Batch, Event, Receipt, make_event, send_interval
from forge_ray.metrics.trackers.process import TrackerProcess

if TYPE_CHECKING:
    from forge_ray.metrics.hub.spikes import OnSpike

LONGEST_GAUGE_SECONDS = 8.0  # Ray exports every 10 s, and forgets what was not set again
REMEMBERED_LINES = 10_000
MOST_OPEN_CALLS = 100_000


# Senders hold all that a restarted hub needs: ranks repeat the steps that have no receipt, and Ray repeats
# the calls that a crash cut short. An event's call ends only once the event is in the journal.
@ray.remote(num_cpus=0, max_restarts=-1, max_task_retries=-1)
class MetricsHub:
    def __init__(self, submission: runs.Submission, on_spike: "OnSpike | None") -> None:
        from forge_ray.metrics.hub.collector import Collector  # only this process needs Parquet

        self._loop = asyncio.get_event_loop()
        self._lines: list[tuple[str, str]] = []
        self._has_lines = asyncio.Event()
        self._is_closed = False
        while True:
            try:
                self._job = submission.job()
                self._name = self._job.run.name
                self._collector = Collector(submission, self._say, on_spike)
                break
            except OSError:  # Ray would not restart an actor whose constructor raised
                time.sleep(1)
        threading.Thread(target=self._keep_publishing, name="gauges", daemon=True).start()

    def __repr__(self) -> str:
        return f"MetricsHub({getattr(self, '_name', '')})"

    async def receive(self, batch: Batch) -> Receipt:
        return await asyncio.wrap_future(self._collector.receive(batch))

    async def event(self, event: Event) -> None:
        await asyncio.wrap_future(self._collector.event(event))

    async def straggler(self) -> tuple[int, int, float] | None:
        return self._collector.straggler()

    async def lines(self) -> tuple[list[tuple[str, str]], bool]:
        """The log's next lines, and whether they are the last."""
        await self._has_lines.wait()
        self._has_lines.clear()
        lines, self._lines = self._lines, []
        return lines, self._is_closed

    async def close(self, timeout: float) -> bool:
        is_stored = await asyncio.to_thread(self._collector.close, timeout)
        self._is_closed = True
        self._has_lines.set()
        return is_stored

    def _say(self, key: str, line: str) -> None:
        def add() -> None:
            self._lines.append((key, line))
            self._has_lines.set()

        self._loop.call_soon_threadsafe(add)

    def _keep_publishing(self) -> None:
        gauges = Gauges(self._name, self._job.checkpoint.every_seconds)
        while True:
            gauges.publish(summary := self._collector.summary())
            time.sleep(min(max(1, send_interval(len(summary["workers"]))), LONGEST_GAUGE_SECONDS))


class Hub:
    """Can be sent to any process of the job. Only the driver, which started it, closes it."""

    def __init__(self, actor: Any, peak_tflops: float | None) -> None:
        self._actor, self.peak_tflops = actor, peak_tflops
        self._driver: _Driver | None = None

    def __reduce__(self) -> tuple:
        return Hub, (self._actor, self.peak_tflops)

    @classmethod
    def start(cls, submission: runs.Submission, on_spike: "OnSpike | None" = None) -> Self:
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        options = MetricsHub.options(  # type: ignore[attr-defined]
            name=f"metrics-hub-{submission.id}",
            scheduling_strategy=here,
            max_concurrency=MOST_OPEN_CALLS,
            enable_task_events=False,
        )
        hub = cls(options.remote(submission, on_spike), submission.job().metrics.peak_tflops)
        hub._driver = _Driver(hub._actor, submission)
        return hub

    def send(self, batch: Batch) -> Future:
        return self._actor.receive.remote(batch).future()

    def straggler(self) -> Future[tuple[int, int, float] | None]:
        """The attempt, the rank that its group now waits for, and its compute time over the typical one."""
        return self._actor.straggler.remote().future()

    def event(self, kind: str, message: str, **fields: Any) -> None:
        """Print, journal and forward an event. Never waits or raises."""
        with contextlib.suppress(Exception):
            fields = {f"{name}_" if name in ("id", "time") else name: fields[name] for name in fields}
            event = make_event(kind, message, **fields)
            stored = self._actor.event.remote(event)
            if self._driver:
                self._driver.sent(event, stored)

    def close(self, state: runs.Ending, timeout: float) -> None:
        driver, self._driver = self._driver, None
        if driver:
            driver.close(state, timeout)


class _Driver:
    """Prints the hub's lines itself: Ray would prefix them, fold similar ones and drop the last."""

    def __init__(self, actor: Any, submission: runs.Submission) -> None:
        self._actor = actor
        self._printed: dict[str, None] = {}
        self._printing = threading.Lock()
        self._hub_has_spoken = False
        self._unstored: dict[ray.ObjectRef, Event] = {}
        self._trackers = TrackerProcess(submission, _print)
        self._printer = threading.Thread(target=self._keep_printing, name="hub-log", daemon=True)
        self._printer.start()

    def sent(self, event: Event, stored: ray.ObjectRef) -> None:
        if not self._hub_has_spoken:  # it is still starting, and will take these calls in any order
            self._print_once(event["id"], event_line(event))
        self._unstored[stored] = event
        stored.future().add_done_callback(lambda done: done.exception() or self._unstored.pop(stored, None))

    def close(self, state: runs.Ending, timeout: float) -> None:
        deadline = time.monotonic() + timeout
        share = timeout / 2  # the rest is the trackers'
        is_stored = False
        with contextlib.suppress(ray.exceptions.RayError):
            if unstored := list(self._unstored):
                ray.wait(unstored, num_returns=len(unstored), timeout=share / 2)
            left = deadline - share - time.monotonic()
            is_stored = ray.get(self._actor.close.remote(left * 0.8), timeout=max(left, 0.01))
            self._printer.join(max(0, deadline - share - time.monotonic()))
        for event in list(self._unstored.values()):
            self._print_once(event["id"], event_line(event))
        if not is_stored:
            _print("The journal may lack the last steps and events: they could not be stored in time.")
        with contextlib.suppress(Exception):
            ray.kill(self._actor)
        self._trackers.close(state, deadline - time.monotonic())

    def _keep_printing(self) -> None:
        is_last = False
        # Unlike ray.get, waiting on a future is safe while the main thread shuts Ray down.
        with contextlib.suppress(Exception):
            while not is_last and ray.is_initialized():
                lines, is_last = self._actor.lines.remote().future().result()
                self._hub_has_spoken = True
                for key, line in lines:
                    self._print_once(key, line)

    def _print_once(self, key: str, line: str) -> None:
        with self._printing:
            if key not in self._printed:
                self._printed[key] = None
                if len(self._printed) > REMEMBERED_LINES:
                    del self._printed[next(iter(self._printed))]
                _print(line)


def _print(line: str) -> None:
    with contextlib.suppress(OSError):  # a closed pipe must not stop the journal's close
        print(f"{line}\n", end="", flush=True)
