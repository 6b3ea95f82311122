"""Copies a rank's state to the snapshot stores, behind training's back."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future

import numpy as np

from forge_ray.checkpoint.cadence import Cadence
from forge_ray.checkpoint.catalog import Receipt
from forge_ray.checkpoint.copier import Copier
from forge_ray.checkpoint.shard_file import ShardFile
from forge_ray.checkpoint.snapshot_store import Generation
from forge_ray.checkpoint.state import State

# Takes the nodes, the new generation, the last complete one and this rank's shard. True once all hold it.
Replicate = Callable[[list[str], Generation, Generation | None, np.ndarray, Receipt], bool]


class SnapshotSaver:
    def __init__(
        self, copier: Copier, attempt: int, replicate: Replicate, complete: Generation | None
    ) -> None:
        self._copier, self._attempt, self._replicate = copier, attempt, replicate
        self._complete, self._latest = complete, complete
        self.complete_time = self._latest_time = time.time()  # when its state was the newest
        self._file: ShardFile | None = None
        self._thread: threading.Thread | None = None
        self.cadence = Cadence()
        self.is_stored = True  # this rank's shard of the latest

    @property
    def has_own_complete(self) -> bool:
        return self._complete is not None and self._complete.attempt == self._attempt

    def prepare(self, state: State) -> None:
        self._file = self._copier.file_for(state, self._file)

    def confirm(self) -> None:
        """Every rank's shard of the latest is stored."""
        self._complete, self.complete_time = self._latest, self._latest_time

    def begin(self, step: int, state: State, holders: list[str]) -> None:
        """Call on all ranks between steps, once every rank's last one has ended. A replica has no holders."""
        self._latest, self._latest_time = Generation(self._attempt, step, state.count), time.time()
        if not holders:
            return
        self.is_stored = False
        self.cadence.snapshot_began(started := time.monotonic())
        self._file = file = self._copier.file_for(state, self._file)
        copy = self._copier.capture(file)
        arguments = (file, copy, holders, self._latest, time.monotonic() - started)
        self._thread = threading.Thread(target=self._store, args=arguments, name="snapshot", daemon=True)
        self._thread.start()

    def wait(self) -> None:
        if self._thread:
            self._thread.join()

    def _store(
        self, file: ShardFile, copy: Future, holders: list[str], new: Generation, stall: float
    ) -> None:
        try:
            copy.result()
            self.is_stored = self._replicate(holders, new, self._complete, *file.seal())
        finally:
            self.cadence.snapshot_ended(time.monotonic(), stall)
