"""The training loop of one rank, from a restored state until the run ends or the group yields."""

import time
from collections.abc import Callable, Iterable

from forge_ray.config import Job
from forge_ray.data.batch import Batch
from forge_ray.elastic.worker.progress import Phase, Progress
from forge_ray.train.engine import Engine, PendingStep
from forge_ray.train.loop_log import StepLog
from forge_ray.train.loop_saves import Saves, Votes


def train(
    job: Job,
    engine: Engine,
    batches: Iterable[tuple[int, Batch]],
    *,
    evaluate: Callable[[], dict[str, float]],
    saves: Saves,
    log: StepLog,
    progress: Progress,
    before_step: Callable[[int], None],
) -> bool:
    """True if the run is finished. Ranks act only on the group's votes, so they all act at the same step."""
    in_flight: PendingStep | None = None
    for step, batch in log.timed(batches):
        with progress.during(Phase.PROFILING):
            before_step(step)
        saves.vote()
        previous, in_flight = in_flight, engine.step(step, batch, saves.unfinished_copy())
        # Results are read one step late, so that the device always has work queued.
        votes = saves.see(log.record(previous)) if previous else Votes()
        evaluates = _evaluates(job, step)
        if not (evaluates or saves.wants_boundary(step, votes)):
            continue
        votes = saves.see(log.record(in_flight, evaluate if evaluates else None))
        in_flight = None
        started = time.perf_counter()
        with progress.during(Phase.SAVING):
            if saves.at_boundary(step, votes):
                return False
        log.checkpoint_sec += time.perf_counter() - started
    if in_flight:
        log.record(in_flight)
    with progress.during(Phase.SAVING):
        saves.confirm_step()
        saves.save_and_wait(job.train.steps)
    return True


def _evaluates(job: Job, step: int) -> bool:
    every = job.eval.every_steps
    return every is not None and (step % every == 0 or step == job.train.steps)
