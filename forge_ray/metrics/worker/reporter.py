"""A rank's side of reporting: a step costs one append, and a thread does the rest."""

import concurrent.futures
import contextlib
import itertools
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import Any

from forge_ray.metrics.lines import printable
from forge_ray.metrics.reports import Batch, Receipt, StepReport, Worker, send_interval

# While the hub or storage is down, a rank keeps this many steps and then forgets the oldest.
MOST_HELD_STEPS = 100_000
MOST_OPEN_CALLS = 64
SAMPLE_SECONDS = 1.0
HEARTBEAT_SECONDS = 5.0
LARGEST_COUNT = 2**40  # the journal's sums must fit 64 bits


class Reporter:
    """Holds each report until a receipt from `send` says that it is in the journal."""

    def __init__(
        self, worker: Worker, send: Callable[[Batch], Future[Receipt]], sample: Callable[[], dict[str, float]]
    ) -> None:
        self._worker, self._send, self._sample = worker, send, sample
        self._numbers = itertools.count()
        self._unsent: deque[tuple] = deque(maxlen=MOST_HELD_STEPS)
        self._unstored: deque[StepReport] = deque(maxlen=MOST_HELD_STEPS)
        self._answers: list[Future[Receipt]] = []
        self._hub_id: str | None = None
        self._must_repeat = False
        self._last_ended = time.time()
        self._sampled = self._sent = -math.inf
        self._sending = threading.Lock()
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._keep_sending, name="metrics", daemon=True)
        self._thread.start()

    def step(
        self,
        step: int,
        *,
        tokens: int,
        loss: Any,
        started: float | None = None,
        ended: float | None = None,
        grad_norm: Any = None,
        lr: Any = None,
        loss_tokens: Any = None,
        global_loss: Any = None,
        compute_sec: float | None = None,
        data_loading_sec: float | None = None,
        checkpoint_sec: float | None = None,
        extra: Mapping[str, Any] | None = None,
    ) -> None:
        """Report a finished step. Every rank calls this for every step. Tensors are read later."""
        started = self._last_ended if started is None else started
        self._last_ended = ended = time.time() if ended is None else ended
        self._unsent.append(
            (
                next(self._numbers),
                step,
                _held(tokens),
                _held(loss),
                started,
                ended,
                _held(grad_norm),
                _held(lr),
                _held(loss_tokens),
                _held(global_loss),
                compute_sec,
                data_loading_sec,
                checkpoint_sec,
                {name: _held(value) for name, value in extra.items()} if extra else None,
            )
        )

    def flush(self, timeout: float) -> bool:
        """Whether every step reported so far reached the journal within `timeout` seconds."""
        deadline = time.monotonic() + timeout
        if not self._sending.acquire(timeout=timeout):
            return False
        try:
            try:
                answer = self._send_steps(urgent=True)
            finally:
                self._sending.release()
            answer.result(max(0, deadline - time.monotonic()))
        except Exception:
            return False
        return True

    def close(self, timeout: float = 5) -> None:
        """With no timeout this returns at once, and what is not stored yet follows in the background."""
        self._closed.set()
        if timeout:
            deadline = time.monotonic() + timeout
            self._thread.join(timeout)
            concurrent.futures.wait(self._answers, max(0, deadline - time.monotonic()))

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
                while self._unstored and (self._worker.attempt, self._unstored[0].number) <= receipt.stored:
                    self._unstored.popleft()

    def _send_steps(self, urgent: bool) -> Future[Receipt]:
        steps = [report for _ in range(len(self._unsent)) if (report := _plain(self._unsent.popleft()))]
        self._unstored += steps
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


def _held(value: Any) -> Any:
    """A tensor's present value, without its graph and without waiting for the device."""
    return value.detach().clone() if hasattr(value, "detach") else value


def _number(value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError, RuntimeError, OverflowError):
        return math.nan


def _plain(held: tuple) -> StepReport | None:
    """None where the step or its tokens are no count: the hub then takes the report as lost."""
    number, step, tokens, loss, *optional, extra = held
    step, tokens = _number(step), _number(tokens)
    if not (0 <= step < LARGEST_COUNT and 0 <= tokens < LARGEST_COUNT):
        return None
    numbers: list[Any] = [None if value is None else _number(value) for value in optional]
    report = StepReport(number, int(step), int(tokens), _number(loss), *numbers)
    if extra:
        return report._replace(extra={printable(str(name)): _number(value) for name, value in extra.items()})
    return report
