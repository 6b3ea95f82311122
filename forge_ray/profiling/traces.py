"""torch.profiler traces of a range of steps, with a summary of the top kernels."""

import contextlib
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Self

import torch
from torch.profiler import ProfilerActivity

from forge_ray.config import Profiling
from forge_ray.profiling.memory import take_allocator_snapshot, write_allocator_snapshot
from forge_ray.storage import Folder

TOP_KERNELS = 30
MOST_ALLOCATIONS = 100_000
UPLOAD_WAIT_SECONDS = 30


class Profiler:
    """Call `step` before each step. Leaving early saves the steps so far. A failure only loses the trace.

    Another thread writes to storage, and only the end of the `with` block waits for it.
    """

    def __init__(
        self, steps: range, run: Folder, folder: Folder, rank: int, say: Callable[[str], None]
    ) -> None:
        self._say = say
        self._steps, self._run, self._folder, self._rank = steps, run, folder, rank
        self._profile: torch.profiler.profile | None = None
        self._first = self._last = 0
        self._uploads: list[threading.Thread] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._never_raising():
            self._finish()
        deadline = time.monotonic() + UPLOAD_WAIT_SECONDS
        for upload in self._uploads:
            upload.join(max(0, deadline - time.monotonic()))
        if any(upload.is_alive() for upload in self._uploads):
            self._say(
                f"rank {self._rank} is still saving its trace to {self._folder} after "
                f"{UPLOAD_WAIT_SECONDS} s, and goes on without waiting"
            )

    def step(self, step: int) -> None:
        if self._profile is None and step not in self._steps:
            return
        with self._never_raising():
            if step not in self._steps:
                self._finish()
            elif self._profile is None:
                self._start()
                self._first = step
            else:
                self._profile.step()
            self._last = step

    def _start(self) -> None:
        activities = [ProfilerActivity.CPU]
        if torch.cuda.is_initialized():
            activities.append(ProfilerActivity.CUDA)
            torch.cuda.memory._record_memory_history(stacks="python", max_entries=MOST_ALLOCATIONS)
        profile = torch.profiler.profile(
            activities=activities,
            record_shapes=True,
            schedule=lambda _: torch.profiler.ProfilerAction.RECORD,  # with a schedule, steps are marked
            acc_events=True,
        )
        profile.start()
        self._profile = profile

    def _finish(self) -> None:
        profile, self._profile = self._profile, None
        if profile is None:
            return
        profile.stop()
        on_gpu = ProfilerActivity.CUDA in profile.activities
        snapshot = None
        if on_gpu:
            snapshot = take_allocator_snapshot()
            torch.cuda.memory._record_memory_history(enabled=None)
        with tempfile.TemporaryDirectory() as scratch:
            path = Path(scratch, "trace.json.gz")
            profile.export_chrome_trace(str(path))
            trace = path.read_bytes()
        order = "self_device_time_total" if on_gpu else "self_cpu_time_total"
        table = profile.key_averages().table(sort_by=order, row_limit=TOP_KERNELS)
        name = f"rank{self._rank}-steps{self._first}-{self._last}"
        upload = threading.Thread(
            target=self._upload, args=(name, trace, table, snapshot), name="trace-upload", daemon=True
        )
        upload.start()
        self._uploads.append(upload)

    def _upload(self, name: str, trace: bytes, table: str, snapshot: bytes | None) -> None:
        with self._never_raising():
            write_allocator_snapshot(self._run, self._rank, snapshot)
            self._folder.write(f"{name}.trace.json.gz", trace)
            self._folder.write(f"{name}.kernels.txt", table.encode())
            self._say(f"saved the trace and its top kernels as {self._folder}/{name}.*")

    @contextlib.contextmanager
    def _never_raising(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._steps = range(0)
            self._say(f"rank {self._rank} could not save its trace to {self._folder}: {error}")


def build_profiler(
    settings: Profiling, run: Folder | str, rank: int, say: Callable[[str], None] = print
) -> Profiler:
    """A profiler that does nothing unless `settings` choose this rank."""
    run = Folder(str(run))
    is_chosen = settings.enable and rank in settings.ranks
    steps = range(settings.start_step, settings.end_step) if is_chosen else range(0)
    return Profiler(
        steps, run, Folder(settings.trace_dir) if settings.trace_dir else run / "profiles", rank, say
    )
