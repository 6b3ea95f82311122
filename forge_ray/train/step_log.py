"""Turns each finished step into a report, and notices the bad ones."""

import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import TypeVar

from forge_ray.config import Job
from forge_ray.data.stream import Stream
from forge_ray.elastic.status import Phase
from forge_ray.elastic.worker.attempt import Attempt
from forge_ray.elastic.worker.steps import Steps
from forge_ray.errors import ForgeError
from forge_ray.train.engine import PendingStep, StepResult
from forge_ray.train.spikes import ways_out

MAX_SKIPPED_IN_A_ROW = 5

T = TypeVar("T")


class StepLog:
    def __init__(self, job: Job, stream: Stream, attempt: Attempt, steps: Steps, started: float) -> None:
        self._job, self._stream, self._steps = job, stream, steps
        self._progress, self._event, self._report = attempt.progress, attempt.event, attempt.reporter().step
        self._started = started
        self._data_waits: deque[float] = deque()
        self._skipped: list[int] = []

    def wait_for_batch(self, batches: Iterator[T]) -> T:
        asked = time.perf_counter()
        with self._progress.during(Phase.READING):
            batch = next(batches)
        self._data_waits.append(time.perf_counter() - asked)
        return batch

    def record(self, pending: PendingStep, evaluate: Callable[[], dict[str, float]] | None = None) -> None:
        result = pending.wait()
        try:
            evaluation = evaluate() if evaluate else {}
        except Exception:
            if self._steps.commits_steps:  # so it stands, and no later group will report it
                self._report_step(result, {})
            raise
        self._report_step(result, evaluation)

    def _report_step(self, result: StepResult, evaluation: dict[str, float]) -> None:
        extra = result.extra | self._by_dataset(result) | evaluation
        extra |= self._steps.step_ended(result.step, self._started, result.ended)
        self._report(
            result.step,
            tokens=result.tokens,
            loss=result.local_loss,
            loss_tokens=result.loss_tokens,
            global_loss=result.loss,
            grad_norm=result.grad_norm,
            lr=result.lr,
            started=self._started,
            ended=result.ended,
            compute_sec=result.compute_sec,
            data_loading_sec=self._data_waits.popleft(),
            checkpoint_sec=self._steps.take_save_seconds() + result.copy_wait_sec,
            exchange_sec=result.exchange_sec,
            sent_bytes=result.sent_bytes,
            extra=extra,
        )
        self._started = result.ended
        if result.skipped:
            self._note_skipped(result.step)
        else:
            self._skipped.clear()

    def _by_dataset(self, result: StepResult) -> dict[str, float]:
        trained = self._stream.tokens_trained(result.step)
        values = {f"data/{name}/tokens": float(tokens) for name, tokens in trained.items()}
        for name, loss, tokens in zip(
            self._stream.names, result.source_loss_sums, result.source_tokens, strict=True
        ):
            if tokens:
                values[f"loss/{name}"] = loss / tokens
        return values

    def _note_skipped(self, step: int) -> None:
        self._skipped.append(step)
        self._event("skipped_step", f"Skipped step {step}: its loss or gradient is not finite.", step=step)
        if len(self._skipped) == MAX_SKIPPED_IN_A_ROW:
            first = self._skipped[0]
            samples = f"{self._stream.samples(first).start} to {self._stream.samples(step)[-1]}"
            raise ForgeError(
                f"The loss or gradient was not finite in steps {first} to {step} (samples {samples}). "
                f"None of them changed the weights. Lower optimizer.lr in a fork, or look at the data.\n"
                f"{ways_out(self._job, first, step, self._job.run_uri)}"
            )
