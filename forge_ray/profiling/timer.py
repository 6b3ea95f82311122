"""Timing regions on the device's own clock."""

import contextlib
import time
from collections import defaultdict, deque
from collections.abc import Iterator

import torch

from forge_ray.profiling.memory import default_device


class CUDATimer:
    """`with timer("forward"): ...` records CUDA events, or reads the clock on a CPU. It never waits."""

    def __init__(self, device: torch.device | None = None) -> None:
        self._device = device or default_device()
        self._seconds: defaultdict[str, float] = defaultdict(float)
        self._running: deque[tuple[str, torch.cuda.Event, torch.cuda.Event]] = deque()

    @contextlib.contextmanager
    def __call__(self, name: str) -> Iterator[None]:
        if self._device.type != "cuda":
            started = time.perf_counter()
            yield
            self._seconds[name] += time.perf_counter() - started
            return
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record(torch.cuda.current_stream(self._device))
        yield
        end.record(torch.cuda.current_stream(self._device))
        self._running.append((name, start, end))
        self._collect(wait=False)

    def read(self, *, wait: bool = False) -> dict[str, float]:
        """Seconds per region since the last read. Without `wait`, unfinished ones count next time."""
        self._collect(wait)
        seconds, self._seconds = dict(self._seconds), defaultdict(float)
        return seconds

    def _collect(self, wait: bool) -> None:
        while self._running and (wait or self._running[0][2].query()):
            name, start, end = self._running.popleft()
            end.synchronize()
            self._seconds[name] += start.elapsed_time(end) / 1000
