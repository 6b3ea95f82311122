"""Copies a rank's state to the keepers' memory, behind training's back."""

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

# Takes the new generation, the last whole one, and this rank's shard. True once every holder has it.
Deposit = Callable[[Generation, Generation | None, np.ndarray, Receipt], bool]


class SnapshotSaver:
    def __init__(
        self, state: State, copier: Copier, attempt: int, deposit: Deposit | None, whole: Generation | None
    ) -> None:
        """A rank whose shard is a replica has no `deposit`."""
        self._state, self._copier, self._attempt, self._deposit = state, copier, attempt, deposit
        self._whole = whole
        self._latest: Generation | None = None
        self._file = copier.new_file(state) if deposit else None
        self._thread: threading.Thread | None = None
        self.cadence = Cadence()
        self.failed = False

    @property
    def has_own_whole(self) -> bool:
        return self._whole is not None and self._whole.attempt == self._attempt

    def begin(self, step: int, *, previous_is_whole: bool) -> None:
        """Call on all ranks between steps, once every rank's last one has ended."""
        if previous_is_whole and self._latest:
            self._whole = self._latest
        self._latest = Generation(self._attempt, step, self._state.count)
        if self._file is None:
            return
        self.cadence.snapshot_began(started := time.monotonic())
        copy = self._copier.capture(self._file)
        arguments = (self._file, copy, self._deposit, self._latest, time.monotonic() - started)
        self._thread = threading.Thread(target=self._store, args=arguments, name="snapshot", daemon=True)
        self._thread.start()

    def wait(self) -> None:
        if self._thread:
            self._thread.join()

    def _store(self, file: ShardFile, copy: Future, deposit: Deposit, new: Generation, stall: float) -> None:
        self.failed = True
        try:
            copy.result()
            self.failed = not deposit(new, self._whole, *file.seal())
        finally:
            self.cadence.snapshot_ended(time.monotonic(), stall)
