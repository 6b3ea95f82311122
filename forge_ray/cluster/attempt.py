"""What a worker builds for one group, and takes down after it."""

import contextlib
import statistics
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from forge_ray.checkpoint.catalog import LastSave, find
from forge_ray.checkpoint.copier import Copier
from forge_ray.checkpoint.durable import DurableSaver
from forge_ray.checkpoint.reader import Reader
from forge_ray.checkpoint.restore import Restored, restore
from forge_ray.checkpoint.snapshot_store import placement
from forge_ray.checkpoint.snapshots import SnapshotSaver
from forge_ray.checkpoint.state import State, largest_shard_bytes
from forge_ray.cluster import keeper
from forge_ray.cluster.messages import Outcome, Seat, Status
from forge_ray.cluster.resident import Resident
from forge_ray.cluster.tracker import MetricsTracker
from forge_ray.config.parse import updated
from forge_ray.data.batch import rank_rows
from forge_ray.data.stream import steps_after
from forge_ray.elastic.worker.control import Control
from forge_ray.elastic.worker.gpu_check import check_gpus
from forge_ray.elastic.worker.process_group import ProcessGroup
from forge_ray.elastic.worker.progress import Progress
from forge_ray.models.shape import is_run, split_step
from forge_ray.profiling.memory import save_allocator_snapshot
from forge_ray.profiling.traces import build_profiler
from forge_ray.storage import Folder
from forge_ray.train.device import compute_dtype
from forge_ray.train.engine import Engine
from forge_ray.train.loop import train
from forge_ray.train.loop_log import StepLog
from forge_ray.train.loop_saves import Saves, Wishes

STORAGE_PATIENCE_SECONDS = 120


class Attempt:
    def __init__(self, resident: Resident, seat: Seat, announce: Callable[[], None]) -> None:
        self.seat, self._resident, self._job = seat, resident, resident.job
        self._group = ProcessGroup(resident.device, seat.store_address)
        self._progress = Progress(on_first_step=announce)
        self._wishes = Wishes()
        self._restored: Restored | None = None
        self._durable: DurableSaver | None = None
        self._snapshots: SnapshotSaver | None = None
        self._holders: list[list[str]] | None = None
        self._cleanup = contextlib.ExitStack()

    @property
    def was_aborted(self) -> bool:
        return self._group.aborted.is_set() and not self._group.has_network_error

    def run(self) -> Outcome:
        try:
            return "finished" if self._train() else "yielded"
        except torch.OutOfMemoryError:
            save_allocator_snapshot(self._resident.submission.run, self.seat.rank)
            raise
        except Exception as error:
            if self._group.has_network_error:
                raise ConnectionError("NCCL lost its connection to another worker.") from error
            raise

    def ask_to_leave(self, durably: bool) -> None:
        self._wishes.leave_durably |= durably
        self._wishes.leave = True

    def abort(self) -> None:
        self._group.abort()
        if self._durable:
            self._durable.abandon()

    def close(self) -> None:
        self._durable = self._snapshots = None
        self._cleanup.close()

    def status(self) -> Status:
        progress, durable, snapshots = self._progress, self._durable, self._snapshots
        seconds, compute = list(progress.step_seconds), list(progress.compute_per_token)
        return Status(
            is_warm=True,
            attempt=self.seat.attempt,
            step=progress.step,
            phase=progress.phase,
            seconds_in_phase=progress.seconds_in_phase,
            step_seconds=statistics.median_low(seconds) if seconds else 0,
            compute_per_token=statistics.median(compute) if compute else None,
            collectives=self._group.collectives_entered(),
            restored=self._restored and (self._restored.step, self._restored.source),
            first_step_began=progress.first_step_began,
            last_step_ended=progress.last_step_ended,
            has_own_snapshot=bool(snapshots and snapshots.has_own_whole),
            is_saving=bool(durable and durable.is_writing),
            last_save=durable.committed if durable else None,
            holders=self._holders if self.seat.rank == 0 else None,
        )

    def _train(self) -> bool:
        resident, job, seat, stream = self._resident, self._job, self.seat, self._resident.stream
        world_size = len(seat.node_by_rank)
        resident.use_device()
        control = self._join()
        # Processors may differ, and a collective needs one type. GPUs without bf16 never join ones with it.
        if control.on_any_rank(compute_dtype(job, resident.device) == torch.float32):
            job = updated(job, {"train.dtype": "float32"})
        engine = Engine(job, resident.device, len(stream.names), seat.node_by_rank, self._group.connect)
        self._cleanup.callback(engine.close)
        state = engine.state()
        restored = self._restore(engine, state, control)
        tracker = MetricsTracker(
            resident.hub,
            flops_per_token=resident.flops_per_token,
            device=resident.device,
            dtype=engine.dtype,
            rank=seat.rank,
            world_size=world_size,
            attempt=seat.attempt,
        )
        self._cleanup.callback(tracker.close, timeout=0)
        copier = Copier(resident.device, overlaps=job.checkpoint.overlap)
        self._cleanup.callback(copier.close)
        self._durable = durable = DurableSaver(
            resident.submission,
            job.checkpoint,
            state,
            copier,
            attempt=seat.attempt,
            rank=seat.rank,
            store=self._group.store("saves"),
            last=seat.last_save if restored.source == "snapshot" else LastSave(restored.step, time.time()),
            event=resident.hub.event,
            before_commit=partial(tracker.flush, 5),
        )
        self._cleanup.callback(durable.abandon)
        self._group.check()
        self._snapshots = self._plan_snapshots(state, copier, restored)
        saves = Saves(
            durable,
            self._snapshots,
            copier,
            self._wishes,
            control,
            patience=job.cluster.wait_seconds,
            check_not_aborted=self._group.check,
        )
        saves.catch_up(restored.step)
        rows = rank_rows(job.train.global_batch, seat.rank, world_size)
        batches = self._cleanup.enter_context(stream.prefetched(steps_after(job, restored.step), rows))
        profiler = self._cleanup.enter_context(
            build_profiler(
                job.profiling, resident.submission.run, seat.rank, partial(tracker.event, "notice")
            )
        )
        log = StepLog(
            job,
            stream,
            report=tracker.step,
            event=self._event_once,
            progress=self._progress,
            check_not_aborted=self._group.check,
        )
        finished = train(
            job,
            engine,
            zip(steps_after(job, restored.step), batches, strict=True),
            evaluate=lambda: engine.evaluate({n: held for n in stream.names if (held := stream.held_out(n))}),
            saves=saves,
            log=log,
            progress=self._progress,
            before_step=profiler.step,
        )
        tracker.flush(2)  # this worker may be released as soon as it has left
        # Closing our connections early could break a peer's last collective.
        control.barrier()
        return finished

    def _join(self) -> Control:
        resident, seat = self._resident, self.seat
        self._cleanup.callback(self._group.leave)
        control = self._group.join(seat.rank, len(seat.node_by_rank))
        if seat.checks_gpus:
            self._event_once("notice", check_gpus(self._group, control, resident.device))
        else:
            self._group.connect()
        return control

    def _restore(self, engine: Engine, state: State, control: Control) -> Restored:
        seat, init_from = self.seat, self._job.model.init_from
        snapshot = None
        if seat.snapshot:
            source = keeper.source(seat.snapshot, seat.keepers, seat.node_by_rank[seat.rank])
            snapshot = (seat.snapshot.generation.step, source)
        run = replace(self._resident.submission.run, retry_seconds=STORAGE_PATIENCE_SECONDS)
        restored = restore(state, run, snapshot, self._event_once, rank=seat.rank, gather=control.gather)
        if restored.source == "start":
            for shard in state.tensors.values():  # a snapshot that failed may have loaded in part
                shard.local.detach().zero_()
            if init_from and is_run(init_from):
                parent, step = split_step(init_from)
                weights = {name: shard for name, shard in state.tensors.items() if name.startswith("model/")}
                Reader(find(Folder(parent), step).source()).load(replace(state, tensors=weights))
            else:
                engine.initialize()
        self._progress.step, self._restored = restored.step, restored
        return restored

    def _plan_snapshots(self, state: State, copier: Copier, restored: Restored) -> SnapshotSaver | None:
        seat = self.seat
        fitting = placement(seat.node_by_rank[: state.count], seat.room, largest_shard_bytes(state))
        self._holders = holders = fitting if self._job.checkpoint.snapshots else []
        if not holders:
            return None
        deposit = None
        if seat.rank < state.count:
            keepers = [seat.keepers[node] for node in holders[seat.rank]]
            deposit = partial(keeper.deposit, keepers, seat.rank, self._group.aborted)
        whole = seat.snapshot.generation if seat.snapshot and restored.source == "snapshot" else None
        return SnapshotSaver(state, copier, seat.attempt, deposit, whole)

    def _event_once(self, kind: str, message: str, **fields: Any) -> None:
        """For what every rank notices alike."""
        if self.seat.rank == 0:
            self._resident.hub.event(kind, message, **fields)
