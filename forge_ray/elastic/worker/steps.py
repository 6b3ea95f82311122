"""The loop that makes a training function elastic: state is restored before it, and saved between steps."""

import operator
import random
import socket
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from forge_ray.checkpoint.catalog import UNJOURNALED
from forge_ray.checkpoint.restore import Restored, restore
from forge_ray.checkpoint.state import Checkpointable
from forge_ray.checkpoint.state_dicts import StateDicts
from forge_ray.elastic.status import Phase
from forge_ray.elastic.worker.attempt import Leave, current_attempt
from forge_ray.elastic.worker.replicas import Replicas
from forge_ray.elastic.worker.saves import Flags, Saves
from forge_ray.errors import BadInput

STORAGE_RETRY_SECONDS = 120


def steps(total: int, /, **objects: Any) -> Iterator[int]:
    """Counts from 1 to `total`, or on from the last saved step, after restoring `objects` to it.

    Each object needs `state_dict` and `load_state_dict`. Every rank must call this, once.
    """
    attempt = current_attempt()
    given = attempt.assignment
    if not hasattr(total, "__index__") or operator.index(total) < 0:
        raise BadInput(f"forge_ray.steps takes the number of steps first, not {total!r:.60}.")
    if not objects:
        raise BadInput(
            "Name what forge_ray.steps should save, as in steps(1000, model=model, optimizer=optimizer)."
        )
    submission = attempt.context.submission
    if submission.run.is_local and not submission.folder.exists("submission.json"):
        raise BadInput(
            f"{socket.gethostname()} cannot see {submission.run}. All nodes must share storage_path: "
            "use a shared volume, s3:// or gs://."
        )
    loop = Steps(operator.index(total), StateDicts(objects, given.rank, given.world_size), overlaps=False)
    if given.snapshot and loop.restored.source == "start":
        raise ConnectionAbortedError("the snapshot was lost while it was being loaded")
    if loop.restored.step:
        _reseed(loop.restored.step)
    return loop.timed()


class Steps:
    """Restores the state when it is made. Our own trainer and `steps` both loop through it."""

    def __init__(
        self, total: int, state: Checkpointable, *, overlaps: bool | None, replicas: Replicas | None = None
    ) -> None:
        """With `overlaps`, the state is copied beside the next step, whose update must wait for that."""
        self._attempt = attempt = current_attempt()
        if attempt.uses_steps:
            raise BadInput(
                "A training function can call forge_ray.steps only once. Loop over all its steps there."
            )
        with attempt.progress.during(Phase.STARTING):
            in_replicas = replicas.restored_step if replicas else None
            self.restored = self._restore(state) if in_replicas is None else Restored(in_replicas, "replica")
            self._saves = Saves(attempt, state.state, self.restored, overlaps, replicas)
        self._total = max(total, self.restored.step)
        self._on_break: Callable[[], None] = lambda: None
        self._save_seconds = 0.0
        self._flags: Flags | None = None
        self.commits_steps = replicas is not None and not replicas.is_lone
        attempt.progress.start_from(self.restored.step, self.restored.source)
        attempt.begin_steps(self._saves, on_return=lambda: self._on_break())

    def over(self, numbers: Iterable[int], finish: Callable[[], None]) -> Iterator[int]:
        """The body may leave its step queued on the device. `finish` completes it before a save."""
        saves, progress = self._saves, self._attempt.progress
        saves.catch_up(self.restored.step)
        for step in numbers:
            saves.check()
            self._flags = None
            yield step
            flags = self._flags or saves.agree_on_flags()
            if step < self._total and saves.are_due(step, flags):
                finish()
                started = time.perf_counter()
                with progress.during(Phase.SAVING):
                    if flags.leave:
                        saves.save_for_next_group(step, durably=flags.leave_durably)
                        raise Leave
                    saves.begin(step, flags)
                self._save_seconds += time.perf_counter() - started
        finish()
        with progress.during(Phase.SAVING):
            saves.save_and_wait(self._total)

    def timed(self) -> Iterator[int]:
        """For a body that is done when it ends. Each step is reported with what it passed to Ray Train."""
        metrics, started = self._attempt.metrics, time.time()
        metrics.begin_steps(self.restored.step, self._total)

        def end(step: int) -> None:
            nonlocal started
            ages = self.step_ended(step, started, ended := time.time())
            metrics.step_ended(step, ages)
            started = ended

        def end_early(step: int) -> None:
            end(step)
            self._saves.save_and_wait(step)

        for step in self.over(range(self.restored.step + 1, self._total + 1), finish=lambda: None):
            metrics.step_began(step)
            self._on_break = lambda step=step: end_early(step)  # type: ignore[misc]
            yield step
            self._on_break = lambda: None
            end(step)

    def confirm_step(self) -> None:
        """Returns once every rank has called it in this step. The loop does it after a body that has not."""
        self._flags = self._saves.agree_on_flags()

    def step_ended(self, step: int, started: float, ended: float) -> dict[str, float]:
        """Call before reporting a step, with Unix times. Returns metrics to report with it."""
        if not self.commits_steps:
            self._attempt.group.check()
        self._attempt.progress.finished(step, started, ended)
        self._saves.step_ended(ended)
        return self._saves.ages()

    def take_unfinished_copy(self) -> Future | None:
        return self._saves.take_unfinished_copy()

    def take_save_seconds(self) -> float:
        seconds, self._save_seconds = self._save_seconds, 0.0
        return seconds

    def _restore(self, state: Checkpointable) -> Restored:
        attempt, given = self._attempt, self._attempt.assignment
        snapshot = None
        if given.snapshot:
            source = given.stores.source(given.snapshot, given.node_by_rank[given.rank])
            snapshot = (given.snapshot.generation.step, source)
        run = replace(attempt.context.submission.run, retry_seconds=STORAGE_RETRY_SECONDS)
        restored = restore(
            state.load, run, snapshot, attempt.event, rank=given.rank, gather=attempt.control.gather
        )
        if (entry := restored.entry) and attempt.control.on_any_rank(
            given.rank == 0 and entry.folder.exists(UNJOURNALED)
        ):
            attempt.reporter().replay(entry.folder.read(UNJOURNALED), restored.step)
        return restored


def _reseed(step: int) -> None:
    """A function that seeds at its top would otherwise draw its first batches again after every restart.

    The new seeds follow from the old ones, so ranks that drew alike still do.
    """
    torch.manual_seed((int(torch.randint(2**62, ())) + step) % 2**63)
    np.random.seed((int(np.random.randint(2**31)) + step) % 2**32)
    random.seed(random.getrandbits(62) + step)
