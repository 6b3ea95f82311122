"""Telling a loss spike from noise, and acting on one."""

import math
import statistics
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Protocol

WINDOW = 64
FEWEST_STEPS = 20
# A spike is this many robust deviations, and this share of the level, above the recent median.
DEVIATIONS = 8
SHARE = 0.2
MAD_TO_DEVIATION = 1.4826
PIN_TIMEOUT_SECONDS = 2.0  # how long the event, and a checkpoint's commit, wait for a pin
PIN_RETRY_SECONDS = 2.0


class OnSpike(Protocol):
    def pin(self, step: int) -> int | None:
        """Keep the last checkpoint before `step`, and return its step. May block or raise."""

    def advice(self, step: int, pinned: int | None) -> str:
        """More lines for the event. Must not wait."""


class SpikeDetector:
    def __init__(self) -> None:
        self._recent: deque[tuple[int, float]] = deque(maxlen=WINDOW)
        self._in_spike = False

    def see(self, step: int, loss: float) -> float | None:
        """The usual loss, if this step begins a spike."""
        while self._recent and self._recent[-1][0] >= step:
            self._recent.pop()
            self._in_spike = False
        if not math.isfinite(loss):
            return None
        losses = [each for _, each in self._recent]
        self._recent.append((step, loss))
        if len(losses) < FEWEST_STEPS:
            return None
        level = statistics.median(losses)
        if loss - level <= SHARE * abs(level) / 2:
            self._in_spike = False
            return None
        deviation = MAD_TO_DEVIATION * statistics.median(abs(each - level) for each in losses)
        if self._in_spike or loss - level <= max(DEVIATIONS * deviation, SHARE * abs(level)):
            return None
        self._in_spike = True
        return level


class Spikes:
    """Words each spike's event. Pinning happens on threads of its own, since storage may be down."""

    def __init__(self, note: Callable[..., None], on_spike: OnSpike | None) -> None:
        self._note, self._on_spike = note, on_spike
        self._detector = SpikeDetector()
        self.pending: set[Future] = set()  # each ends with its spike's event, within PIN_TIMEOUT_SECONDS

    def see(self, attempt: int, step: int, loss: float, when: float) -> None:
        if (usual := self._detector.see(step, loss)) is None:
            return
        key = f"spike-{attempt}-{step}"

        def tell(more: str) -> None:
            message = f"Loss spike at step {step}: {loss:.3f}, against a usual {usual:.3f}.{more}"
            self._note(key, "spike", message, step=step, loss=loss, usual=usual, time=when)

        if self._on_spike is None:
            tell("")
            return
        told: Future = Future()
        self.pending.add(told)
        told.add_done_callback(self.pending.discard)
        arguments = (self._on_spike, key, step, tell, told)
        threading.Thread(target=self._pin, args=arguments, name="spike", daemon=True).start()

    def _pin(self, on_spike: OnSpike, key: str, step: int, tell: Callable[[str], None], told: Future) -> None:
        def outcome(pinned: int | None) -> str:
            kept = "" if pinned is None else f" The checkpoint of step {pinned} is kept."
            return f"{kept}\n{on_spike.advice(step, pinned)}"

        pin = _in_background(on_spike.pin, step)
        try:
            tell(outcome(pin.result(PIN_TIMEOUT_SECONDS)))
            return
        except Exception as error:
            reason = str(error) or "storage does not answer"
            tell(f" No checkpoint could be pinned yet: {reason}{outcome(None)}")
        finally:
            told.set_result(None)
        while pin.exception():
            time.sleep(PIN_RETRY_SECONDS)
            pin = _in_background(on_spike.pin, step)
        if (pinned := pin.result()) is not None:
            self._note(f"{key}-pin", "notice", f"About the spike at step {step}:{outcome(pinned)}", step=step)


def _in_background(pin: Callable[[int], int | None], step: int) -> Future[int | None]:
    """Unlike an executor's thread, this one cannot keep the process from ending."""
    result: Future[int | None] = Future()

    def run() -> None:
        try:
            result.set_result(pin(step))
        except Exception as error:
            result.set_exception(error)

    threading.Thread(target=run, name="pin", daemon=True).start()
    return result
