"""The language-model trainer on one rank: what it prepares once, and the function that each group runs."""

import time
from collections import defaultdict
from collections.abc import Callable, Generator
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import torch

from forge_ray.config import Job
from forge_ray.config.parse import updated
from forge_ray.data.batch import Batch, Origin
from forge_ray.data.stream import Stream, steps_after
from forge_ray.elastic.status import Phase
from forge_ray.elastic.worker.attempt import Attempt, current_attempt
from forge_ray.elastic.worker.replicas import Replicas
from forge_ray.elastic.worker.steps import Steps
from forge_ray.errors import BadInput
from forge_ray.metrics.worker.peaks import device_peak
from forge_ray.profiling.traces import build_profiler
from forge_ray.train.device import compute_dtype, touch_memory
from forge_ray.train.engine import Engine, PendingStep, warm_up
from forge_ray.train.exchange import Exchange
from forge_ray.train.layout import (
    Layout,
    WorkerSpec,
    choose_layout,
    micro_batches_for,
    teams_of,
    warm_up_rows,
    with_recomputation_settled,
    workers_like,
)
from forge_ray.train.shares import Pace, Shares
from forge_ray.train.step_log import StepLog


class Prepared(NamedTuple):
    job: Job  # with the device's dtype
    spec: WorkerSpec
    stream: Stream
    flops_per_token: float
    fewest_rows: int  # for which it has compiled code
    pace: Pace


def prepare(job: Job, spec: WorkerSpec, record: dict[str, Any], device: torch.device) -> Prepared:
    """A worker's warm-up. After it, joining a group is quick."""
    _use_threads(job)
    stream = Stream(job, Origin(**record["origin"]))
    if stream.fingerprints() != record["fingerprints"]:
        raise BadInput(
            "A worker reads other data than the driver. Set data.path to a dataset that all share."
        )
    expected = with_recomputation_settled(job, [spec])
    row_counts = warm_up_rows(expected, spec)
    warm_up(expected, device, row_counts)
    if device.type == "cpu":  # or a group would wait for its newcomer's page faults
        count = max(job.cluster.min_workers, min(spec.node_slots, job.most_workers))
        with suppress(BadInput):
            touch_memory(choose_layout(expected, workers_like(spec, count)).device_bytes)
    if not job.metrics.peak_tflops:
        device_peak(device, compute_dtype(job, device))
    return Prepared(job, spec, stream, record["flops_per_token"], min(2, *row_counts), Pace())


def train() -> None:
    attempt = current_attempt()
    _use_threads(attempt.context.prepared.job)
    with attempt.progress.during(None):
        Trainer(attempt).run()


class Trainer:
    """Making one lays the group out and restores its state."""

    def __init__(self, attempt: Attempt) -> None:
        job, spec, stream, flops_per_token, fewest_rows, pace = attempt.context.prepared
        device, given = attempt.context.device, attempt.assignment
        self._attempt, self._stream, self._rank = attempt, stream, given.rank
        # Processors may differ, and a collective needs one type. GPUs without bf16 never join ones with it.
        own_facts = (tuple(spec), compute_dtype(job, device) == torch.float32, pace.seconds_per_row)
        described, in_float32, paces = zip(*self._gather_by_rank(own_facts), strict=True)
        dtype = "float32" if any(in_float32) else "bfloat16"
        job = updated(job, {"train.dtype": dtype})
        specs = [WorkerSpec(*each) for each in described]
        job = with_recomputation_settled(job, specs)
        # It was admitted, so only a node that has lost workers may not fit.
        if job.train.sharding == "hybrid":
            job = updated(job, {"train.sharding": "auto"})
        self._job: Job = job
        self._layout: Layout = choose_layout(job, specs)
        self._micro_batches_for = fitted = partial(micro_batches_for, job, specs, self._layout.replicas)
        self._teams = teams_of(self._layout.replicas, job.train.context_parallel)
        by_team = [paces[team.start] for team in self._teams]
        self._shares = Shares(job.train.global_batch, by_team, pace, fit=lambda counts: bool(fitted(counts)))
        own = next(replica for replica in self._layout.replicas if given.rank in replica.ranks)
        self._replicas = replicas = Replicas(
            attempt,
            [replica.ranks for replica in self._layout.replicas],
            build=lambda: Engine(job, device, len(stream.names), own.reshards, fewest_rows),
            kind=(dtype, own.reshards, job.train.activation_checkpointing),
        )
        assert isinstance(replicas.model, Engine)
        self._engine = engine = replicas.model
        if not replicas.is_current:  # at once: the next group would take them for those of the new state
            engine.drop_gradients()
            engine.owe_evaluation(None)
        attempt.reporter(flops_per_token=flops_per_token, dtype=engine.dtype)
        self._steps = steps = Steps(
            job.train.steps, engine, overlaps=job.checkpoint.overlap, replicas=replicas
        )
        if steps.restored.source == "start":
            engine.initialize()
        replicas.hold(steps.restored.step)
        self._exchange = None
        if replicas.links and not replicas.is_lone:
            self._exchange = Exchange(replicas.links, replicas.layout, engine.optimizer.shapes, engine.dtype)
        attempt.event("layout", self._layout.explanation, replicas=len(replicas.layout), if_changed=True)
        if not self._shares.are_even:
            attempt.event("shares", self._shares.describe())

    def run(self) -> None:
        attempt, job, steps = self._attempt, self._job, self._steps
        context, first = attempt.context, steps.restored.step
        missing, seconds_spent = self._take_over(next(steps_after(job, first), 0))
        batches = self._batches(first, missing)
        attempt.cleanup.callback(lambda: batches.close())
        follows_speed = job.train.rows_follow_speed and len(self._teams) > 1
        follows_speed &= job.train.context_parallel == 1  # or a rank's time includes waits for its team
        profiler = attempt.cleanup.enter_context(
            build_profiler(
                job.profiling, context.submission.run, self._rank, partial(context.event, "notice")
            )
        )
        if attempt.control.on_any_rank(self._engine.unevaluated == first):
            attempt.reporter().outside_loop(first, self._evaluate())
        log = StepLog(job, self._stream, attempt, steps, started=time.time() - seconds_spent)
        in_flight: list[PendingStep] = []

        def record(queued: PendingStep, evaluate: Callable[[], dict[str, float]] | None = None) -> None:
            log.record(queued, evaluate)
            if follows_speed:
                result = queued.wait()
                self._shares.add_timing(result.compute_sec, result.tokens // job.data.seq_len)

        def finish() -> None:
            if in_flight:
                record(in_flight.pop())

        for step in steps.over(steps_after(job, first), finish):
            if follows_speed and self._shares.revise(self._gather_by_rank):
                attempt.event("shares", self._shares.describe())
                batches.close()
                batches = self._batches(step - 1, list(range(job.train.global_batch)))
            rows, batch, accumulation_steps = log.wait_for_batch(batches)
            with attempt.progress.during(Phase.PROFILING):
                profiler.step(step)
            with self._replicas.together():
                self._engine.accumulate(step, rows, batch, accumulation_steps)
            queued = self._update(step)
            finish()  # a lone replica reads results one step late, so that its device always has work queued
            if (every := job.eval.every_steps) and (step % every == 0 or step == job.train.steps):
                self._engine.owe_evaluation(step)
                record(queued, self._evaluate)
            elif self._exchange:
                record(queued)
            else:
                in_flight.append(queued)

    def _update(self, step: int) -> PendingStep:
        engine, replicas = self._engine, self._replicas
        engine.reduce(self._exchange, self._steps.take_unfinished_copy())
        if not self._exchange:
            with replicas.updating(step):
                engine.update(step)
            return engine.pending(step)
        (queued := engine.pending(step)).wait()
        replicas.commit(self._steps.confirm_step)
        with replicas.updating(step):
            engine.update(step, self._exchange)
        return queued

    def _take_over(self, step: int) -> tuple[list[int], float]:
        """The rows of the step in flight that no survivor has gradients of, and the time that it has had."""
        engine, replicas, control = self._engine, self._replicas, self._attempt.control
        done = engine.unfinished if engine.unfinished.step == step else None
        offers = {
            rank: (rows, seconds)
            for rank, rows, seconds in control.gather((self._rank, done and done.rows, done and done.seconds))
        }
        covered: set[int] = set()
        spent = 0.0
        for ranks in replicas.layout:
            has_all = all(offers[rank][0] is not None for rank in ranks)
            rows = {row for rank in ranks for row in offers[rank][0]} if has_all else set()
            # A replica that was away for a while may have rows that others have taken over since.
            if rows and covered.isdisjoint(rows):
                covered |= rows
                spent = max(spent, *(offers[rank][1] for rank in ranks))
            elif ranks == replicas.own:
                engine.drop_gradients()
        return [row for row in range(self._job.train.global_batch) if row not in covered], spent

    def _batches(self, first: int, missing: list[int]) -> Generator[tuple[list[int], Batch, int], None, None]:
        """Each step's rows for this rank, their samples, and the micro-batches that its replica needs."""
        job, shares = self._job, self._shares
        sizes = (not shares.are_even and self._micro_batches_for(shares.counts)) or self._layout.micro_batches

        def parts_of(count: int) -> defaultdict[int, range]:
            teams = zip(self._teams, shares.parts(count), strict=True)
            return defaultdict(lambda: range(0), {rank: part for team, part in teams for rank in team})

        def share(rows: list[int]) -> tuple[list[int], int]:
            parts = parts_of(len(rows))
            most = max(-(-len(parts[rank]) // sizes[rank]) for rank in self._replicas.own)
            return rows[parts[self._rank].start : parts[self._rank].stop], most

        steps, total = steps_after(job, first), job.train.global_batch
        opening = next(steps) if len(missing) < total else None
        with self._stream.prefetched(steps, parts_of(total)[self._rank]) as prefetched:
            if opening:
                rows, accumulation_steps = share(missing)
                yield rows, self._stream.batch(opening, rows), accumulation_steps
            rows, accumulation_steps = share(list(range(total)))
            for batch in prefetched:
                yield rows, batch, accumulation_steps

    def _gather_by_rank(self, value: Any) -> list[Any]:
        return [each for _, each in sorted(self._attempt.control.gather((self._rank, value)))]

    def _evaluate(self) -> dict[str, float]:
        held_out = {name: held for name in self._stream.names if (held := self._stream.held_out(name))}
        links = self._exchange.links if self._exchange else None
        with self._attempt.progress.during(Phase.EVALUATING), self._replicas.together():
            metrics = self._engine.evaluate(held_out, min(self._layout.micro_batches), links)
        self._attempt.group.check()
        self._engine.owe_evaluation(None)
        return metrics


def _use_threads(job: Job) -> None:
    """The setting belongs to the calling thread."""
    torch.set_num_threads(max(1, int(job.cluster.cpus_per_worker)))
