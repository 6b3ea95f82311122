"""Copies a rank's state to host memory, as often as a small share of the time allows."""

import statistics
import threading
import time
from collections import deque
from collections.abc import Callable

import numpy as np

from forge_ray.checkpoint.catalog import Receipt
from forge_ray.checkpoint.shard_file import ShardFile
from forge_ray.checkpoint.shelf import Generation
from forge_ray.checkpoint.state import State

TIME_SHARE = 0.015
SHORTEST_INTERVAL_SECONDS = 1.0

# Takes the new generation, the last whole one, and this rank's shard. True once every holder has it.
Deposit = Callable[[Generation, Generation | None, np.ndarray, Receipt], bool]


class SnapshotSaver:
    def __init__(self, state: State, attempt: int, deposit: Deposit | None, whole: Generation | None) -> None:
        """A rank whose shard is a replica has no `deposit`."""
        self._state, self._attempt, self._deposit = state, attempt, deposit
        self._whole = whole
        self._latest: Generation | None = None
        self._file: ShardFile | None = None
        self._thread: threading.Thread | None = None
        self._costs: deque[float] = deque(maxlen=5)
        self._shares_cores = not any(shard.local.is_cuda for shard in state.tensors.values())
        self._next_time = 0.0
        self.failed = False

    @property
    def is_busy(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    @property
    def has_own_whole(self) -> bool:
        return self._whole is not None and self._whole.attempt == self._attempt

    def is_due(self) -> bool:
        return not self.is_busy and time.monotonic() >= self._next_time

    def begin(self, step: int, *, previous_is_whole: bool) -> None:
        """Call on all ranks between steps, once no rank is busy."""
        if previous_is_whole and self._latest:
            self._whole = self._latest
        self._latest = Generation(self._attempt, step, self._state.count)
        if self._deposit is None:
            return
        self._file = self._file or ShardFile(self._state)
        started = time.monotonic()
        self._file.capture()
        arguments = (self._file, self._deposit, self._latest, started, time.monotonic() - started)
        self._thread = threading.Thread(target=self._store, args=arguments, name="snapshot", daemon=True)
        self._thread.start()

    def wait(self) -> None:
        if self._thread:
            self._thread.join()

    def _store(
        self, file: ShardFile, deposit: Deposit, new: Generation, started: float, stall: float
    ) -> None:
        self.failed = True
        self.failed = not deposit(new, self._whole, *file.seal())
        # A GPU trains on while the host copies. A CPU lends its cores: here, and to sender and receiver.
        self._costs.append(stall + (3 * time.thread_time() if self._shares_cores else 0))
        interval = statistics.median_low(self._costs) / TIME_SHARE
        if len(self._costs) == 1:
            interval /= 4  # the first also pays for new buffers and connections
        self._next_time = started + max(SHORTEST_INTERVAL_SECONDS, interval)
