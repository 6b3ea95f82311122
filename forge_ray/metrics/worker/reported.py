"""Turns what a user's function passes to `ray.train.report` into a rank's step reports."""

import contextlib
import math
import numbers
import time
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from typing import Any

import numpy as np

from forge_ray.metrics.worker.reporter import LARGEST_COUNT, Reporter, detached

STANDARD = ("loss", "grad_norm", "lr", "tokens")
# Each name is a column of the journal, and a function may make up new ones at every step.
MOST_NAMES = 2000
LONGEST_NAME = 250
MOST_EARLY_REPORTS = 100


class ReportedMetrics:
    """For one call of the function, on one rank.

    Until `begin_steps`, nothing shows whether the function will loop over `forge_ray.steps`. So its reports
    count as steps, and `begin_steps` retracts them. With `has_saved_steps` the loop is sure to come, and
    they wait for it to say which step they follow.
    """

    def __init__(
        self, open_reporter: Callable[[], Reporter], restored_step: int, has_saved_steps: bool = False
    ) -> None:
        self._open_reporter, self._restored_step = open_reporter, restored_step
        self._has_saved_steps = has_saved_steps
        self._last_step: int | None = None
        self._last_given: int | None = None
        self._count = 0
        self._started: float | None = time.time()
        self._total: int | None = None
        self._early: list[dict[str, Any]] = []  # reports that may turn out to precede the loop
        self._in_step: dict[str, Any] | None = None
        self._names: set[str] = set()

    @property
    def last_step(self) -> int:
        """The step that a checkpoint reported now would resume from."""
        return self._restored_step if self._last_step is None else self._last_step

    def begin_steps(self, restored_step: int, total: int) -> None:
        retracts = self._last_step if self._total is None else None
        self._last_step, self._total, self._started = restored_step, total, None
        early, self._early = self._early, []
        with contextlib.suppress(Exception):
            for values in early:
                self._reporter.outside_loop(restored_step, self._own(values), retracts=retracts)
                retracts = None

    def step_began(self, step: int) -> None:
        self._in_step = {}
        # Later steps start where the last one ended, so that saves count as wall time.
        self._started = self._started or time.time()

    def step_ended(self, step: int, extra: Mapping[str, float]) -> None:
        values, self._in_step = self._in_step or {}, None
        with contextlib.suppress(Exception):
            self._send_step(step, values, extra, logged=bool(values))

    def report(self, metrics: Mapping[str, Any]) -> None:
        values: dict[str, Any] = {}
        # Watching never ends a run. A report that cannot be read still counts, to keep the ranks in line.
        with contextlib.suppress(Exception):
            values.update(_numbers(metrics))
        with contextlib.suppress(Exception):
            if self._in_step is not None:
                self._in_step |= values
            elif self._total is not None:
                self._reporter.outside_loop(self.last_step, self._own(values))
            else:
                self._report_without_loop(values)

    @cached_property
    def _reporter(self) -> Reporter:
        return self._open_reporter()

    def _report_without_loop(self, values: dict[str, Any]) -> None:
        self._count += 1
        self._early.append(values)
        if self._has_saved_steps:
            if len(self._early) > MOST_EARLY_REPORTS:
                self._reporter.outside_loop(self.last_step, self._own(self._early.pop(0)))
            return
        del self._early[:-MOST_EARLY_REPORTS]
        given = _whole_number(values.get("step"))
        step = self._restored_step + self._count if given is None else given
        is_repeat, self._last_given = given is None or given == self._last_given, given
        # A step that is no higher than an earlier one would undo it, and only a restart does that.
        if self._last_step is None or step > self._last_step:
            self._send_step(step, values, {}, logged=True)
        elif is_repeat:
            self._reporter.outside_loop(self._last_step, self._own(values))
        else:  # such as a count that starts again in each epoch
            self._send_step(self._last_step + 1, values, {}, logged=True)

    def _send_step(self, step: int, values: dict[str, Any], extra: Mapping[str, float], logged: bool) -> None:
        started, self._started, self._last_step = self._started, time.time(), step
        ended = self._started
        if isinstance(flops := values.get("flops_per_token"), float) and 0 < flops < math.inf:
            self._reporter.set_flops_per_token(flops)
        self._reporter.step(
            step,
            **{name: values.get(name) for name in STANDARD},
            started=started,
            ended=ended,
            extra=self._own(values) | dict(extra),
            logged=logged,
            total=self._total,
        )

    def _own(self, values: dict[str, Any]) -> dict[str, Any]:
        """Rank 0's values stand for the group."""
        if self._reporter.rank:
            return {}
        own, left_out = {}, 0
        for name, value in values.items():
            if name not in self._names and len(self._names) >= MOST_NAMES:
                left_out += 1
            elif name != "step" or _whole_number(value) != self.last_step:
                self._names.add(name)
                own[name] = value
        return own | {"extra/names_left_out": left_out} if left_out else own


def _numbers(metrics: Mapping, prefix: str = "", parents: tuple[int, ...] = ()) -> Iterator[tuple[str, Any]]:
    """Floats by their flat names. A tensor of one number stays one, since reading it would wait."""
    parents = (*parents, id(metrics))
    for key, value in metrics.items():
        name = f"{prefix}{key}"[:LONGEST_NAME]
        if isinstance(value, np.ndarray) and value.ndim == 0:
            value = value.item()
        if isinstance(value, Mapping):
            if id(value) not in parents:
                yield from _numbers(value, f"{name}/", parents)
        elif isinstance(value, numbers.Real | np.bool_):
            with contextlib.suppress(OverflowError, TypeError):
                yield name, float(value)
        elif hasattr(value, "detach") and getattr(value, "ndim", None) == 0:
            yield name, detached(value)


def _whole_number(value: Any) -> int | None:
    is_count = isinstance(value, float) and 0 <= value < LARGEST_COUNT and value.is_integer()
    return int(value) if is_count else None
