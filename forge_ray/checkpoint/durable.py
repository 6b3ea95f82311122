"""Writes checkpoints behind training's back, and keeps trying through an outage."""

import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future

import orjson
from torch.distributed import Store

from forge_ray.checkpoint.catalog import UNJOURNALED, Entry, LastSave, Receipt, shard_name
from forge_ray.checkpoint.copier import Copier
from forge_ray.checkpoint.retention import is_milestone, prune
from forge_ray.checkpoint.shard_file import ShardFile
from forge_ray.checkpoint.state import State
from forge_ray.config import Checkpoint
from forge_ray.errors import ForgeError
from forge_ray.runs import Submission

LONGEST_PAUSE_SECONDS = 30


class DurableSaver:
    """Each rank writes its shard and posts a receipt in the group's store. Rank 0 then commits.

    No collective is involved, so a save cannot deadlock with the step that it overlaps.
    """

    def __init__(
        self,
        submission: Submission,
        settings: Checkpoint,
        state: State,
        copier: Copier,
        *,
        attempt: int,
        rank: int,
        writes: bool,
        store: Store,
        last: LastSave,
        event: Callable[..., None],
        unjournaled: Callable[[], bytes],
    ) -> None:
        """`unjournaled` waits for the journal, and gives the steps that have still not reached it."""
        self._submission, self._settings, self._count, self._copier = (
            submission,
            settings,
            state.count,
            copier,
        )
        self._attempt, self._rank, self._store = attempt, rank, store
        self._event, self._unjournaled = event, unjournaled
        self.committed = last  # known on rank 0
        self.begun = last
        self._file = copier.file_for(state) if writes else None
        self._index = state.index
        self._thread: threading.Thread | None = None
        self._give_up = threading.Event()
        self._abandoned = False
        self._fatal: Exception | None = None
        self._failing: OSError | None = None

    @property
    def is_writing(self) -> bool:
        return self._thread is not None and self._thread.is_alive() and not self._failing

    @property
    def is_writing_milestone(self) -> bool:
        return self.is_writing and is_milestone(self.begun.step, self._settings)

    def step_is_due(self, step: int) -> bool:
        """The same on all ranks. Also true after a multiple that a fault kept from being saved."""
        cadences = (self._settings.every_steps, self._settings.keep_every)
        return any(step // every > self.begun.step // every for every in cadences if every)

    def time_is_due(self, every_seconds: float = math.inf) -> bool:
        """Never while the last one is under way, which training would have to wait for."""
        is_late = time.time() - self.begun.time >= min(every_seconds, self._settings.every_seconds)
        return self._rank == 0 and is_late and self.wait(0)

    def check(self) -> None:
        if self._fatal:
            raise self._fatal

    def begin(self, step: int, state: State) -> None:
        """Call on all ranks between steps. Waits for a save in progress, but replaces one that fails."""
        self._end_previous()
        self.begun = LastSave(step, time.time())
        if self._file is None:
            return
        self._file = self._copier.file_for(state, self._file)
        arguments = (self._file, self._copier.capture(self._file), step)
        self._thread = threading.Thread(target=self._save, args=arguments, name="save", daemon=True)
        self._thread.start()

    def wait(self, timeout: float | None = None) -> bool:
        if self._thread:
            self._thread.join(timeout)
        self.check()
        return not (self._thread and self._thread.is_alive())

    def finish(self, timeout: float) -> None:
        """Wait until this rank's part is stored. Only an outage counts against `timeout`."""
        deadline = time.monotonic() + timeout
        while not self.wait(0.05) and not self._abandoned:
            if self._failing and time.monotonic() > deadline:
                raise ForgeError(
                    f"Could not save step {self.begun.step} for {timeout:.0f} s: {self._failing}"
                )

    def abandon(self) -> None:
        """From any thread: the group is gone, so nothing more will be saved."""
        self._abandoned = True
        self._give_up.set()

    def _end_previous(self) -> None:
        while not self.wait(0.05):
            if self._abandoned:
                raise ConnectionAbortedError("the group was left during a save")
            if self._failing:
                self._give_up.set()
                self._store.set(f"{self.begun.step}/abandoned", "")
        self._give_up = threading.Event()
        self._failing = None

    def _save(self, file: ShardFile, copy: Future, step: int) -> None:
        entry = Entry.new(self._submission, self._attempt, step)
        try:
            copy.result()
            data, receipt = file.seal()
            if not self._persist(step, lambda: entry.folder.write(shard_name(self._index), data.data)):
                return
            self._store.set(f"{step}/{self._index}", orjson.dumps(tuple(receipt)).decode())
            if self._rank == 0 and (receipts := self._receipts(step)):
                unjournaled = self._unjournaled()
                if self._persist(step, lambda: self._commit(entry, receipts, unjournaled)):
                    self._committed(entry, sum(each.bytes for each in receipts))
        except Exception as error:
            self._fatal = error

    def _commit(self, entry: Entry, receipts: list[Receipt], unjournaled: bytes) -> None:
        if unjournaled:
            entry.folder.write(UNJOURNALED, unjournaled)
        if self._abandoned or self._submission.is_fenced(self._attempt):
            raise ConnectionAbortedError("another group has taken over")
        entry.commit(self._submission, receipts)

    def _persist(self, step: int, write: Callable[[], None]) -> bool:
        pause = 1
        while True:
            try:
                write()
            except ConnectionAbortedError:
                raise
            except OSError as error:
                if not self._failing and self._store.add(f"{step}/failures", 1) == 1:
                    message = f"Could not save step {step}: {error}. Earlier checkpoints stand; trying again."
                    self._event("checkpoint_failed", message, step=step)
                self._failing = error
            else:
                self._failing = None
                return True
            if self._give_up.wait(pause):
                return False
            pause = min(2 * pause, LONGEST_PAUSE_SECONDS)

    def _receipts(self, step: int) -> list[Receipt] | None:
        keys = [f"{step}/{index}" for index in range(self._count)]
        pause = 0.005
        while not self._store.check(keys):
            if self._give_up.wait(pause) or self._store.check([f"{step}/abandoned"]):
                return None
            if self._store.check([f"{step}/failures"]):
                self._failing = OSError("another rank cannot write its shard")
            pause = min(2 * pause, 0.2)
        self._failing = None
        receipts = [Receipt(*orjson.loads(raw)) for raw in self._store.multi_get(keys)]
        for key in keys:
            self._store.delete_key(key)
        return receipts

    def _committed(self, entry: Entry, size: int) -> None:
        self.committed = LastSave(entry.step, self.begun.time)
        seconds = time.time() - self.begun.time
        message = f"Saved step {entry.step} ({size / 2**20:,.0f} MiB in {seconds:.1f} s)."
        self._event("checkpoint", message, step=entry.step, bytes=size, seconds=seconds)
        try:
            prune(entry, self._settings)
        except OSError as error:  # the next commit prunes again
            self._event("notice", f"Could not delete older checkpoints: {error}")
