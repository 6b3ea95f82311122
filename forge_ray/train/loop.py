"""The language-model trainer on one rank: what it prepares once, and the function that each group runs."""

from functools import partial
from typing import NamedTuple

import torch

from forge_ray.config import Job
from forge_ray.config.parse import updated
from forge_ray.data.batch import Origin, rank_rows
from forge_ray.data.stream import Stream, steps_after
from forge_ray.elastic.status import Phase
from forge_ray.elastic.worker.attempt import Attempt, current_attempt
from forge_ray.elastic.worker.steps import Steps
from forge_ray.errors import BadInput
from forge_ray.metrics.worker.peaks import device_peak
from forge_ray.profiling.traces import build_profiler
from forge_ray.runs import Submission
from forge_ray.train.device import compute_dtype
from forge_ray.train.engine import Engine, PendingStep, warm_up
from forge_ray.train.layout import WorkerSpec
from forge_ray.train.step_log import StepLog


class Prepared(NamedTuple):
    job: Job  # fitted to the device
    stream: Stream
    flops_per_token: float


def prepare(job: Job, spec: WorkerSpec, submission: Submission, device: torch.device) -> Prepared:
    """A worker's warm-up. After it, joining a group is quick."""
    _use_threads(job)
    record = submission.record()
    stream = Stream(job, Origin(**record["origin"]))
    if stream.fingerprints() != record["fingerprints"]:
        raise BadInput(
            "A worker reads other data than the driver. Set data.path to a dataset that all share."
        )
    warm_up(job, device)
    if not job.metrics.peak_tflops:
        device_peak(device, compute_dtype(job, device))
    return Prepared(job, stream, record["flops_per_token"])


def train() -> None:
    attempt = current_attempt()
    job, stream, flops_per_token = attempt.context.prepared
    device = attempt.context.device
    _use_threads(job)
    with attempt.progress.during(None):
        # Processors may differ, and a collective needs one type. GPUs without bf16 never join ones with it.
        if attempt.control.on_any_rank(compute_dtype(job, device) == torch.float32):
            job = updated(job, {"train.dtype": "float32"})
        engine = Engine(
            job, device, len(stream.names), attempt.assignment.node_by_rank, attempt.group.connect
        )
        attempt.cleanup.callback(engine.close)
        attempt.reporter(flops_per_token=flops_per_token, dtype=engine.dtype)
        steps = Steps(job.train.steps, engine, overlaps=job.checkpoint.overlap)
        if steps.restored.source == "start":
            engine.initialize()
        _loop(job, stream, engine, steps, attempt)


def _loop(job: Job, stream: Stream, engine: Engine, steps: Steps, attempt: Attempt) -> None:
    context, rank, first = attempt.context, attempt.assignment.rank, steps.restored.step
    rows = rank_rows(job.train.global_batch, rank, attempt.assignment.world_size)
    batches = attempt.cleanup.enter_context(stream.prefetched(steps_after(job, first), rows))
    profiler = attempt.cleanup.enter_context(
        build_profiler(job.profiling, context.submission.run, rank, partial(context.event, "notice"))
    )
    evaluate = partial(
        engine.evaluate, {name: held for name in stream.names if (held := stream.held_out(name))}
    )
    log = StepLog(job, stream, attempt, steps)
    in_flight: list[PendingStep] = []

    def finish() -> None:
        if in_flight:
            log.record(in_flight.pop())

    for step in steps.over(steps_after(job, first), finish):
        batch = log.wait_for_batch(batches)
        with attempt.progress.during(Phase.PROFILING):
            profiler.step(step)
        queued = engine.step(step, batch, steps.take_unfinished_copy())
        finish()  # results are read one step late, so that the device always has work queued
        if (every := job.eval.every_steps) and (step % every == 0 or step == job.train.steps):
            log.record(queued, evaluate)
        else:
            in_flight.append(queued)


def _use_threads(job: Job) -> None:
    """The setting belongs to the calling thread."""
    torch.set_num_threads(max(1, int(job.cluster.cpus_per_worker)))
