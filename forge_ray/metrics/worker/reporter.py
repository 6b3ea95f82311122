"""A rank's side of reporting: a step costs one append, and a thread does the rest."""

import concurrent.futures
import contextlib
import itertools
import json
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import Any

from forge_ray.metrics.lines import printable
from forge_ray.metrics.reports import Batch, Origin, Receipt, StepReport, Worker, send_interval

# While the hub or storage is down, a rank keeps this many steps and then forgets the oldest.
MOST_HELD_STEPS = 100_000
MOST_OPEN_CALLS = 64
SAMPLE_SECONDS = 1.0
HEARTBEAT_SECONDS = 5.0
POLL_SECONDS = 0.05
JOURNAL_SECONDS = 5.0  # the longest that a checkpoint waits for its steps to be stored
LARGEST_COUNT = 2**40  # the journal's sums must fit 64 bits
UNSTORED_VERSION = 1
OPTIONAL_NUMBERS = (
    "loss",
    "grad_norm",
    "lr",
    "loss_tokens",
    "global_loss",
    "compute_sec",
    "data_loading_sec",
    "checkpoint_sec",
    "exchange_sec",
)


class Reporter:
    """Holds each report until a receipt from `send` says that it is in the journal.

    `measure_peak` gives the device's TFLOP/s and their source, if `worker` lacks them and MFU needs them.
    """

    def __init__(
        self,
        worker: Worker,
        send: Callable[[Batch], Future[Receipt]],
        sample: Callable[[], dict[str, float]],
        measure_peak: Callable[[], tuple[float, str]] | None = None,
    ) -> None:
        self._worker, self._send, self._sample, self._measure_peak = worker, send, sample, measure_peak
        self.rank, self._flops_per_token = worker.rank, worker.flops_per_token
        self._began: float | None = None
        self._numbers = itertools.count()
        self._unsent: deque[StepReport] = deque(maxlen=MOST_HELD_STEPS)  # these may still hold tensors
        self._unstored: deque[StepReport] = deque(maxlen=MOST_HELD_STEPS)
        self._answers: list[Future[Receipt]] = []
        self._hub_id: str | None = None
        self._must_repeat = False
        self._last_ended = time.time()
        self._sampled = self._sent = -math.inf
        self._sending = threading.Lock()
        self._moving = threading.Lock()  # guards _unstored; never held during a call to the hub
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._keep_sending, name="metrics", daemon=True)
        self._thread.start()

    def step(
        self,
        step: int,
        tokens: Any = None,
        loss: Any = None,
        *,
        started: float | None = None,
        ended: float | None = None,
        grad_norm: Any = None,
        lr: Any = None,
        loss_tokens: Any = None,
        global_loss: Any = None,
        compute_sec: float | None = None,
        data_loading_sec: float | None = None,
        checkpoint_sec: float | None = None,
        exchange_sec: float | None = None,
        sent_bytes: int | None = None,
        extra: Mapping[str, Any] | None = None,
        logged: bool = False,
        total: int | None = None,
    ) -> None:
        """Report a finished step. Every rank calls this for every step. Tensors are read later."""
        started = self._last_ended if started is None else started
        self._last_ended = ended = time.time() if ended is None else ended
        if self._began is None:
            self._began = started
        self._unsent.append(
            StepReport(
                next(self._numbers),
                step,
                detached(tokens),
                detached(loss),
                started,
                ended,
                detached(grad_norm),
                detached(lr),
                detached(loss_tokens),
                detached(global_loss),
                compute_sec,
                data_loading_sec,
                checkpoint_sec,
                {name: detached(value) for name, value in extra.items()} if extra else None,
                logged,
                total,
                exchange_sec=exchange_sec,
                sent_bytes=sent_bytes,
            )
        )

    def outside_loop(self, step: int, extra: Mapping[str, Any], retracts: int | None = None) -> None:
        """Report metrics that follow `step` and are no step themselves. Every rank calls this."""
        now, values = time.time(), {name: detached(value) for name, value in extra.items()}
        report = StepReport(next(self._numbers), step, None, None, now, now, extra=values)
        self._unsent.append(report._replace(is_step=False, retracts=retracts))

    def set_flops_per_token(self, flops_per_token: float) -> None:
        self._flops_per_token = flops_per_token

    def unstored(self) -> bytes:
        """The steps that have no receipt, for `replay`. Empty if there are none."""
        with self._moving:
            reports = [*self._unstored, *filter(None, map(_plain, self._unsent.copy()))]
        own = Origin(self._worker.world_size, self._began or 0)
        steps: list[dict[str, Any]] = []
        for report in reports:
            if report.retracts is not None:
                steps = [step for step in steps if step["origin"] is not own]
            if report.is_step:
                steps.append(report._replace(origin=report.origin or own)._asdict())
        # Unlike orjson, json keeps NaN apart from an absent value.
        return json.dumps({"format_version": UNSTORED_VERSION, "steps": steps}).encode() if steps else b""

    def replay(self, data: bytes, through_step: int) -> None:
        """Report an earlier group's `unstored` steps. Every rank calls this before its first step.

        The hub leaves out those that it has.
        """
        for report in _parse_unstored(data):
            if report.step <= through_step:
                extra = None if self.rank else report.extra
                self._unsent.append(report._replace(number=next(self._numbers), extra=extra))

    def flush(self, timeout: float, *, unless: threading.Event | None = None) -> bool:
        """Whether every step reported so far reached the journal, in time and before `unless` was set."""
        return self._send_now(timeout, unless, urgent=True)

    def deliver(self, timeout: float) -> bool:
        """Whether the hub has every step so far. Unlike `flush`, it waits for no other rank or storage."""
        return self._send_now(timeout, None, urgent=False)

    def close(self, timeout: float = 5) -> None:
        """With no timeout this returns at once, and what is not stored yet follows in the background."""
        self._closed.set()
        if timeout:
            deadline = time.monotonic() + timeout
            self._thread.join(timeout)
            concurrent.futures.wait(self._answers, max(0, deadline - time.monotonic()))

    def _send_now(self, timeout: float, unless: threading.Event | None, *, urgent: bool) -> bool:
        deadline = time.monotonic() + timeout
        if not self._sending.acquire(timeout=timeout):
            return False
        try:
            try:
                answer = self._send_steps(urgent)
            finally:
                self._sending.release()
            while not concurrent.futures.wait([answer], min(timeout, POLL_SECONDS)).done:
                if time.monotonic() > deadline or (unless and unless.is_set()):
                    return False
            answer.result()
        except Exception:
            return False
        return True

    def _keep_sending(self) -> None:
        closing = False
        while True:
            # Watching never ends a run, not even when the hub is gone for good.
            with self._sending, contextlib.suppress(Exception):
                self._read_receipts()
                is_due = self._unsent or self._unstored or time.monotonic() - self._sent > HEARTBEAT_SECONDS
                if closing or (is_due and len(self._answers) < MOST_OPEN_CALLS):
                    self._send_steps(urgent=closing)
            if closing:
                return
            closing = self._closed.wait(send_interval(self._worker.world_size))

    def _read_receipts(self) -> None:
        for answer in [each for each in self._answers if each.done()]:
            self._answers.remove(answer)
            receipt = None if answer.exception() else answer.result()
            if receipt is None or self._hub_id not in (None, receipt.hub_id):
                self._must_repeat = True
            if receipt:
                self._hub_id = receipt.hub_id
                attempt = self._worker.attempt
                with self._moving:
                    while self._unstored and (attempt, self._unstored[0].number) <= receipt.stored:
                        self._unstored.popleft()

    def _send_steps(self, urgent: bool) -> Future[Receipt]:
        with self._moving:
            steps = [report for _ in range(len(self._unsent)) if (report := _plain(self._unsent.popleft()))]
            self._unstored += steps
        self._update_worker()
        if urgent or self._must_repeat:  # an urgent batch stands alone, in case the hub restarts meanwhile
            steps, self._must_repeat = list(self._unstored), False
        self._sent, sample = time.monotonic(), {}
        if self._sent - self._sampled > SAMPLE_SECONDS:
            if steps or self._sampled > -math.inf:  # the first step allocates most, so it is sampled at once
                self._sampled = self._sent
            with contextlib.suppress(Exception):  # a failing device must not take the steps with it
                sample = self._sample()
        self._answers.append(self._send(Batch(self._worker, steps, sample, urgent)))
        return self._answers[-1]

    def _update_worker(self) -> None:
        self._worker = self._worker._replace(flops_per_token=self._flops_per_token)
        if self._flops_per_token and not self._worker.peak_tflops and self._measure_peak:
            measure, self._measure_peak = self._measure_peak, None
            with contextlib.suppress(Exception):  # MFU is then absent
                tflops, source = measure()
                self._worker = self._worker._replace(peak_tflops=tflops, peak_source=source)


def detached(value: Any) -> Any:
    """A tensor's present value, without its graph and without waiting for the device."""
    return value.detach().clone() if hasattr(value, "detach") else value


def _number(value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError, RuntimeError, OverflowError):
        return math.nan


def _count(value: Any) -> int | None:
    number = _number(value)
    return int(number) if 0 <= number < LARGEST_COUNT else None


def _plain(held: StepReport) -> StepReport | None:
    """None where the step is no count: the hub then takes the report as lost."""
    if (step := _count(held.step)) is None:
        return None
    numbers: dict[str, Any] = {
        name: _number(value) for name in OPTIONAL_NUMBERS if (value := getattr(held, name)) is not None
    }
    extra = {printable(str(name)): _number(value) for name, value in (held.extra or {}).items()}
    numbers |= {name: _count(getattr(held, name)) for name in ("tokens", "total", "sent_bytes")}
    return held._replace(
        step=step, started=_number(held.started), ended=_number(held.ended), extra=extra or None, **numbers
    )


def _parse_unstored(data: bytes) -> list[StepReport]:
    """Empty if the bytes are damaged, or of another version."""
    try:
        stored = json.loads(data)
        if stored["format_version"] != UNSTORED_VERSION:
            return []
        reports = []
        for fields in stored["steps"]:
            world_size, began = fields["origin"]
            origin = Origin(_count(world_size) or 1, float(began))
            report = _plain(StepReport(**fields)._replace(origin=origin, is_step=True, retracts=None))
            if report is None or not math.isfinite(report.ended - report.started):
                return []
            reports.append(report)
    except (ValueError, TypeError, KeyError, AttributeError, OverflowError, RecursionError):
        return []
    return reports
