"""Timing on the device's own clock: CUDA events on a GPU, the host's clock on a CPU."""

import contextlib
import time
from collections import defaultdict, deque
from collections.abc import Iterator
from typing import Any

import torch

from forge_ray.profiling.memory import default_device


class DeviceEvent:
    """Marks when the device reaches the work queued so far. Making one does not wait."""

    def __init__(self, device: torch.device) -> None:
        self.is_cuda = device.type == "cuda"
        self._event: Any = None
        if self.is_cuda:
            self._event = torch.cuda.Event(enable_timing=True)
            self._event.record(torch.cuda.current_stream(device))
        self._counter, self.queued_at = time.perf_counter(), time.time()

    def has_passed(self) -> bool:
        return not self.is_cuda or self._event.query()

    def wait(self) -> None:
        if self.is_cuda:
            self._event.synchronize()

    def seconds_since(self, earlier: "DeviceEvent") -> float:
        """Both must have passed."""
        if self.is_cuda:
            return earlier._event.elapsed_time(self._event) / 1000
        return self._counter - earlier._counter


Interval = tuple[DeviceEvent, DeviceEvent]


def seconds_in(intervals: list[Interval]) -> float:
    return sum(stop.seconds_since(start) for start, stop in intervals)


class DeviceClock:
    """Puts a device's events on the wall clock, however late someone asks."""

    def __init__(self, device: torch.device) -> None:
        self._known = DeviceEvent(device)
        self._known.wait()
        self._known_at = time.time()

    def wait_for(self, event: DeviceEvent) -> float:
        """The Unix time at which the device reached it."""
        if not event.is_cuda:
            return event.queued_at
        had_passed = event.has_passed()
        event.wait()
        reached_at = time.time()
        if had_passed:
            reached_at = min(reached_at, self._known_at + event.seconds_since(self._known))
        self._known, self._known_at = event, reached_at
        return reached_at


class Stopwatch:
    """Collects intervals whose ends may lie in different places, such as the hooks of a backward pass."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._intervals: list[Interval] = []
        self._started: DeviceEvent | None = None

    def start(self, *_: object) -> None:
        self._started = DeviceEvent(self._device)

    def stop(self, *_: object) -> None:
        if self._started:
            self._intervals.append((self._started, DeviceEvent(self._device)))
        self._started = None

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        self.start()
        yield
        self.stop()

    def take(self) -> list[Interval]:
        intervals, self._intervals = self._intervals, []
        return intervals


class CUDATimer:
    """`with timer("forward"): ...` records CUDA events, or reads the clock on a CPU. It never waits."""

    def __init__(self, device: torch.device | None = None) -> None:
        self._device = device or default_device()
        self._seconds: defaultdict[str, float] = defaultdict(float)
        self._running: deque[tuple[str, DeviceEvent, DeviceEvent]] = deque()

    @contextlib.contextmanager
    def __call__(self, name: str) -> Iterator[None]:
        start = DeviceEvent(self._device)
        yield
        self._running.append((name, start, DeviceEvent(self._device)))
        self._collect(wait=False)

    def read(self, *, wait: bool = False) -> dict[str, float]:
        """Seconds per region since the last read. Without `wait`, unfinished ones count next time."""
        self._collect(wait)
        seconds, self._seconds = dict(self._seconds), defaultdict(float)
        return seconds

    def _collect(self, wait: bool) -> None:
        while self._running and (wait or self._running[0][2].has_passed()):
            name, start, stop = self._running.popleft()
            stop.wait()
            self._seconds[name] += stop.seconds_since(start)
