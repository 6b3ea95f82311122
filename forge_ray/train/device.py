"""What differs between a CPU and a GPU: precision, memory, copies and clocks."""

import contextlib
import ctypes
import platform
import time
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from forge_ray.config import Job
from forge_ray.models.sizes import sizes_of

MIN_CPU_BF16_DIM = 128  # narrower matmuls gain less than the conversions cost
_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8


def keep_freed_memory() -> None:
    """glibc returns each large tensor to the kernel, which then zeroes the next one page by page.

    Only the main arena can keep them. A process that already has threads needs MALLOC_ARENA_MAX=1 at start.
    """
    if platform.libc_ver()[0] == "glibc":
        for setting, value in ((_M_MMAP_MAX, 0), (_M_TRIM_THRESHOLD, -1), (_M_ARENA_MAX, 1)):
            ctypes.CDLL(None).mallopt(setting, value)


def compute_dtype(job: Job, device: torch.device) -> torch.dtype:
    if job.train.dtype != "auto":
        return getattr(torch, job.train.dtype)
    if device.type == "cuda":
        is_faster = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        # The second test also heeds ONEDNN_MAX_CPU_ISA.
        has_bf16 = torch.cpu._is_avx512_bf16_supported() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
        is_faster = has_bf16 and sizes_of(job.model).dim >= MIN_CPU_BF16_DIM
    return torch.bfloat16 if is_faster else torch.float32


def weight_dtype(job: Job, dtype: torch.dtype) -> torch.dtype:
    """A user's whole model gets what plain PyTorch code expects: float32 weights, under autocast."""
    return torch.float32 if job.model.module else dtype


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Does not wait for the device."""
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


class Moment:
    """When the device reaches the work queued so far."""

    def __init__(self, device: torch.device) -> None:
        self.event: Any = None
        if device.type == "cuda":
            self.event = torch.cuda.Event(enable_timing=True)
            self.event.record(torch.cuda.current_stream(device))
        self.counter, self.unix_time = time.perf_counter(), time.time()

    def seconds_since(self, earlier: "Moment") -> float:
        return earlier.event.elapsed_time(self.event) / 1000 if self.event else self.counter - earlier.counter


Span = tuple[Moment, Moment]


def seconds_in(spans: list[Span]) -> float:
    return sum(stop.seconds_since(start) for start, stop in spans)


class Clock:
    """Puts the device's moments on the wall clock, however late someone asks."""

    def __init__(self, device: torch.device) -> None:
        self.known = Moment(device)
        if self.known.event:
            self.known.event.synchronize()
            self.known.unix_time = time.time()

    def wait_for(self, moment: Moment) -> float:
        """The Unix time at which the device reached it."""
        if moment.event:
            already_passed = moment.event.query()
            moment.event.synchronize()
            moment.unix_time = time.time()
            if already_passed:
                moment.unix_time = min(
                    moment.unix_time, self.known.unix_time + moment.seconds_since(self.known)
                )
            self.known = moment
        return moment.unix_time


class Stopwatch:
    """Collects spans of the device's time, such as those in which a rank computes between collectives."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.spans: list[Span] = []
        self.started: Moment | None = None

    def start(self, *_: object) -> None:
        self.started = Moment(self.device)

    def stop(self, *_: object) -> None:
        if self.started:
            self.spans.append((self.started, Moment(self.device)))
        self.started = None

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        self.start()
        yield
        self.stop()

    def take(self) -> list[Span]:
        spans, self.spans = self.spans, []
        return spans
