"""From the ranks' reports of a step to the journal's record of it."""

import math
from collections import deque
from collections.abc import Collection
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, NamedTuple

from forge_ray.config import Metrics
from forge_ray.metrics.hub.group import Group
from forge_ray.metrics.hub.join import Joined
from forge_ray.metrics.hub.stragglers import Stragglers
from forge_ray.metrics.hub.totals import Totals
from forge_ray.metrics.journal.segments import TYPES, Record
from forge_ray.metrics.worker.mfu import compute_mfu


@dataclass
class Past:
    """What carries over from one worker group, hub or submission to the next."""

    totals: Totals = field(default_factory=Totals)
    began: float | None = None
    regroups: int = 0
    attempt: int | None = None  # of this submission's last step
    step_tokens: int | None = None


class Step(NamedTuple):
    seconds: float
    tokens: int | None  # None where a rank's report is missing
    loss: float | None
    data_sec: float | None
    checkpoint_sec: float | None


class Aggregator:
    def __init__(self, settings: Metrics, last_step: int | None, past: Past) -> None:
        self._settings, self._last_step, self._past = settings, last_step, past
        self._unlogged: tuple[Joined, Record, Group] | None = None
        self._first_step: int | None = None  # of the group
        self._start_window()

    def add(self, joined: Joined, group: Group, restored_step: int | None = None) -> Record:
        """`restored_step` is the step that the group started from. It comes once, maybe some steps late."""
        past, (attempt, number) = self._past, joined.place
        first = joined.reports[min(joined.reports)]
        if attempt != past.attempt:
            past.regroups += past.attempt is not None
            past.attempt = attempt
            self._start_window()
            self._first_step = first.step
        if restored_step is not None and self._first_step is not None:
            past.totals.drop_between(restored_step, self._first_step)
        step = _combine(joined)
        self._window.append(step)
        self._interval.append(step)
        self._stragglers.add(joined)
        ended = fmean(report.ended for report in joined.reports.values())
        past.began = past.began or ended - step.seconds
        kept_sec, tokens = past.totals.add(first.step, step.seconds, self._tokens_trained(joined, step))
        record: Record = {
            "attempt": attempt,
            "number": number,
            "step": first.step,
            "time": ended,
            "seconds": step.seconds,
            "data_sec": step.data_sec,
            "checkpoint_sec": step.checkpoint_sec,
            "kept_sec": kept_sec,
            "train/loss": step.loss,
            "train/grad_norm": first.grad_norm,
            "train/tokens": tokens,
            "cluster/world_size": joined.world_size,
            "cluster/regroups": past.regroups,
        }
        self._unlogged = (joined, record, group)
        evaluated = any(name.startswith("eval/") for name in _extra(joined))
        if evaluated or first.step % self._settings.log_interval == 0 or first.step == self._last_step:
            return self._log(joined, record, group)
        return record

    def log_last(self) -> Record | None:
        """The last step's metrics, if they are not logged yet. Without `seconds`, it counts only once."""
        return self._log(*self._unlogged) | {"seconds": None} if self._unlogged else None

    def _start_window(self) -> None:
        self._window: deque[Step] = deque(maxlen=self._settings.window)
        self._interval: list[Step] = []
        self._stragglers = Stragglers(self._settings.window)

    def _tokens_trained(self, joined: Joined, step: Step) -> int:
        """A step with a lost report trained all the same, on as many tokens as the step before it."""
        if step.tokens is not None:
            self._past.step_tokens = step.tokens
        if self._past.step_tokens is not None:
            return self._past.step_tokens
        return round(fmean(report.tokens for report in joined.reports.values()) * joined.world_size)

    def _log(self, joined: Joined, record: Record, group: Group) -> Record:
        interval, self._interval, self._unlogged = self._interval, [], None
        seconds = sum(step.seconds for step in interval)
        wall = record["time"] - (self._past.began or 0)
        losses = [report.loss for report in joined.reports.values() if report.tokens]
        smooth = [step.loss for step in self._window if step.loss is not None and math.isfinite(step.loss)]
        metrics: dict[str, Any] = {
            "train/lr": joined.reports[min(joined.reports)].lr,
            "train/max_loss": _worst(losses) if joined.is_whole and losses else None,
            "train/step_time_sec": seconds / len(interval),
            "smoothed/loss": fmean(smooth) if smooth else None,
            "smoothed/step_time": fmean(step.seconds for step in self._window),
            "time/data_loading_sec": _mean([step.data_sec for step in interval]),
            "time/checkpoint_sec": _mean([step.checkpoint_sec for step in interval]),
            "cluster/goodput": min(1.0, record["kept_sec"] / wall) if wall > 0 else None,
        }
        if metrics["time/data_loading_sec"] is not None and seconds > 0:
            metrics["time/data_loading_share"] = sum(step.data_sec or 0 for step in interval) / seconds
        flops, peak = group.anyone.flops_per_token, group.peak_tflops()
        for prefix, steps in (("train", interval), ("smoothed", self._window)):
            if (rate := _tokens_per_sec(steps)) is not None:
                metrics[f"{prefix}/tokens_per_sec"] = rate
                metrics[f"{prefix}/mfu"] = compute_mfu(rate, flops, peak) if peak and flops else None
        if (rate := metrics.get("train/tokens_per_sec")) is not None:
            metrics["train/tokens_per_sec_per_device"] = rate / joined.world_size
            metrics["train/tflops_per_device"] = rate * flops / joined.world_size / 1e12 if flops else None
        logged = record | metrics | self._stragglers.metrics() | group.take_metrics() | {"logged": True}
        return _extra(joined) | {name: value for name, value in logged.items() if value is not None}


def _combine(joined: Joined) -> Step:
    reports = list(joined.reports.values())
    loss = next((report.global_loss for report in reports if report.global_loss is not None), None)
    weights = [report.tokens if report.loss_tokens is None else report.loss_tokens for report in reports]
    if loss is None and joined.is_whole and (total := sum(weights)):
        loss = (
            sum(each.loss * weight for each, weight in zip(reports, weights, strict=True) if weight) / total
        )
    return Step(
        # Each rank's times add up to the wall time, so their mean does. Their maximum would not.
        seconds=fmean(report.ended - report.started for report in reports),
        tokens=sum(report.tokens for report in reports) if joined.is_whole else None,
        loss=loss,
        data_sec=_mean([report.data_loading_sec for report in reports]),
        checkpoint_sec=_mean([report.checkpoint_sec for report in reports]),
    )


def _extra(joined: Joined) -> dict[str, float]:
    extra: dict[str, float] = {}
    for rank in sorted(joined.reports, reverse=True):
        extra.update(joined.reports[rank].extra or ())
    return {f"extra/{name}" if name in TYPES else name: value for name, value in extra.items()}


def _tokens_per_sec(steps: Collection[Step]) -> float | None:
    whole = [step for step in steps if step.tokens is not None]
    seconds = sum(step.seconds for step in whole)
    return sum(step.tokens or 0 for step in whole) / seconds if seconds > 0 else None


def _mean(values: list[float | None]) -> float | None:
    """Where some have a value, the others spent no time on it."""
    known = [value for value in values if value is not None]
    return sum(known) / len(values) if known else None


def _worst(losses: list[float]) -> float:
    return math.nan if any(map(math.isnan, losses)) else max(losses)
