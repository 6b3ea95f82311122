"""From the ranks' reports of a step to the journal's record of it."""

import math
from collections import deque
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Any, NamedTuple

from forge_ray.config import Metrics
from forge_ray.metrics.hub.group import Group
from forge_ray.metrics.hub.join import Joined
from forge_ray.metrics.hub.network import Network, Traffic
from forge_ray.metrics.hub.stragglers import Stragglers
from forge_ray.metrics.hub.totals import Totals
from forge_ray.metrics.journal.segments import TYPES, Record
from forge_ray.metrics.reports import StepReport
from forge_ray.metrics.worker.mfu import compute_mfu


@dataclass
class Past:
    """What carries over from one worker group, hub or submission to the next."""

    totals: Totals = field(default_factory=Totals)
    began: float | None = None
    regroups: int = 0
    attempt: int | None = None  # of this submission's last step
    step_tokens: int | None = None
    last_step: tuple[int, float] = (-1, -math.inf)  # and when it ended


class Step(NamedTuple):
    seconds: float
    tokens: int | None  # None where a rank's report is missing, or has no tokens
    loss: float | None
    data_sec: float | None
    checkpoint_sec: float | None
    traffic: Traffic | None = None


class Aggregator:
    def __init__(self, settings: Metrics, last_step: int | None, past: Past) -> None:
        self._settings, self._last_step, self._past = settings, last_step, past
        self._unlogged: tuple[Joined, Record, Group | None] | None = None
        self._first_step: int | None = None  # of the group
        self._past_before_group: Past | None = None
        self.network = Network(settings.window)
        self._start_window()

    def add(self, joined: Joined, group: Group, restored_step: int | None = None) -> Record:
        """`restored_step` is the step that the group started from. It comes once, maybe some steps late."""
        past, attempt = self._past, joined.place[0]
        if attempt != past.attempt:
            self._past_before_group = replace(past, totals=past.totals.copy())
            past.regroups += past.attempt is not None
            past.attempt = attempt
            self._start_window()
            self._first_step = joined.first.step
        if restored_step is not None and self._first_step is not None:
            past.totals.drop_between(restored_step, self._first_step)
        self._stragglers.add(joined)
        return self._add_step(joined, group)

    def add_replayed(self, joined: Joined) -> Record | None:
        """A step of an earlier group, as its rank 0 saw it. None if the journal has it."""
        report, (last_step, last_ended) = joined.first, self._past.last_step
        assert report.origin
        # A step from before that group began was redone by it, whatever its number.
        if report.step <= last_step and last_ended > report.origin.began:
            return None
        record = self._add_step(Joined(joined.place, report.origin.world_size, {0: report}), None)
        return record | {"replayed": True}

    def add_outside_loop(self, joined: Joined) -> list[Record]:
        """A report that is no step. The step that it follows is logged first."""
        report, (attempt, number) = joined.first, joined.place
        record = {"attempt": attempt, "number": number, "step": report.step, "time": report.ended}
        record = _extra(joined) | record | {"logged": True}
        if report.retracts is not None:
            if self._past_before_group and self._past.attempt == attempt:
                self._past, self._unlogged = self._past_before_group, None
            record["retracts"] = report.retracts
        return [last, record] if (last := self.log_last()) else [record]

    def is_scheduled(self, joined: Joined) -> bool:
        """Whether the step is logged even though no rank asked for that."""
        first = joined.first
        if first.step % self._settings.log_interval == 0 or first.step == (first.total or self._last_step):
            return True
        return not first.logged and any(name.startswith("eval/") for name in _extra(joined))

    def straggler(self) -> tuple[int, int, float] | None:
        """The attempt, the rank and its ratio."""
        slowest, attempt = self._stragglers.slowest(), self._past.attempt
        return (
            (attempt, slowest.rank, slowest.ratio)
            if slowest and slowest.is_straggler and attempt is not None
            else None
        )

    def _add_step(self, joined: Joined, group: Group | None) -> Record:
        past, (attempt, number), first = self._past, joined.place, joined.first
        step = _combine(joined)
        if group:
            step = step._replace(traffic=self.network.add(joined, step.seconds, group.workers))
        self._window.append(step)
        self._interval.append(step)
        ended = fmean(report.ended for report in joined.reports.values())
        past.began = past.began or ended - step.seconds
        past.last_step = first.step, ended
        trained = self._tokens_trained(joined, step)
        kept_sec, tokens = past.totals.add(first.step, step.seconds, trained or 0)
        record: Record = {
            "attempt": attempt,
            "number": number,
            "step": first.step,
            "time": ended,
            "seconds": step.seconds,
            "data_sec": step.data_sec,
            "checkpoint_sec": step.checkpoint_sec,
            "network_sec": step.traffic.network_sec if step.traffic else None,
            "kept_sec": kept_sec,
            "train/loss": step.loss,
            "train/grad_norm": first.grad_norm,
            "train/tokens": None if trained is None and not tokens else tokens,
            "cluster/world_size": joined.world_size,
            "cluster/regroups": past.regroups,
        }
        self._unlogged = (joined, record, group)
        # A function's own metrics come from rank 0. Trackers take a step once, so they wait for its repeat.
        lacks_own_metrics = first.logged and 0 not in joined.reports
        if (first.logged or self.is_scheduled(joined)) and not lacks_own_metrics:
            return self._log(joined, record, group)
        return record

    def log_last(self) -> Record | None:
        """The last step's metrics, if they are not logged yet. Without `seconds`, it counts only once."""
        return self._log(*self._unlogged) | {"seconds": None} if self._unlogged else None

    def _start_window(self) -> None:
        self._window: deque[Step] = deque(maxlen=self._settings.window)
        self._interval: list[Step] = []
        self._stragglers = Stragglers(self._settings.window)

    def _tokens_trained(self, joined: Joined, step: Step) -> int | None:
        """A step with a lost report trained all the same, on as many tokens as the step before it."""
        known = [report.tokens for report in joined.reports.values() if report.tokens is not None]
        if len(known) < len(joined.reports):
            return None
        if step.tokens is not None:
            self._past.step_tokens = step.tokens
        if self._past.step_tokens is not None:
            return self._past.step_tokens
        return round(fmean(known) * joined.world_size)

    def _log(self, joined: Joined, record: Record, group: Group | None) -> Record:
        """A replayed step has no group: its devices are gone."""
        interval, self._interval, self._unlogged = self._interval, [], None
        seconds = sum(step.seconds for step in interval)
        wall = record["time"] - (self._past.began or 0)
        losses = [each.loss for each in joined.reports.values() if each.loss is not None and each.tokens != 0]
        smooth = [step.loss for step in self._window if step.loss is not None and math.isfinite(step.loss)]
        metrics: dict[str, Any] = {
            "train/lr": joined.first.lr,
            "train/max_loss": _worst(losses) if joined.is_complete and losses else None,
            "train/step_time_sec": seconds / len(interval),
            "smoothed/loss": fmean(smooth) if smooth else None,
            "smoothed/step_time": fmean(step.seconds for step in self._window),
            "time/data_loading_sec": _mean([step.data_sec for step in interval]),
            "time/checkpoint_sec": _mean([step.checkpoint_sec for step in interval]),
            "cluster/goodput": min(1.0, record["kept_sec"] / wall) if wall > 0 else None,
        }
        if metrics["time/data_loading_sec"] is not None and seconds > 0:
            metrics["time/data_loading_share"] = sum(step.data_sec or 0 for step in interval) / seconds
        flops, peak = (group.anyone.flops_per_token, group.peak_tflops()) if group else (0, None)
        for prefix, steps in (("train", interval), ("smoothed", self._window)):
            if (rate := _tokens_per_sec(steps)) is not None:
                metrics[f"{prefix}/tokens_per_sec"] = rate
                metrics[f"{prefix}/mfu"] = compute_mfu(rate, flops, peak) if peak and flops else None
        if (rate := metrics.get("train/tokens_per_sec")) is not None:
            metrics["train/tokens_per_sec_per_device"] = rate / joined.world_size
            metrics["train/tflops_per_device"] = rate * flops / joined.world_size / 1e12 if flops else None
        if group:
            metrics |= self._stragglers.metrics() | group.take_metrics()
            metrics |= self.network.metrics([step.traffic for step in interval if step.traffic])
        logged = record | metrics | {"logged": True}
        return _extra(joined) | {name: value for name, value in logged.items() if value is not None}


def _combine(joined: Joined) -> Step:
    reports = list(joined.reports.values())
    loss = next((report.global_loss for report in reports if report.global_loss is not None), None)
    tokens = [report.tokens for report in reports if report.tokens is not None]
    return Step(
        # Each rank's times add up to the wall time, so their mean does. Their maximum would not.
        seconds=fmean(report.ended - report.started for report in reports),
        tokens=sum(tokens) if len(tokens) == joined.world_size else None,
        loss=_mean_loss(reports) if loss is None else loss,
        data_sec=_mean([report.data_loading_sec for report in reports]),
        checkpoint_sec=_mean([report.checkpoint_sec for report in reports]),
    )


def _mean_loss(reports: list[StepReport]) -> float | None:
    """Over the ranks that gave one, weighted by their tokens if all gave those."""
    given = [
        (each.loss, each.tokens if each.loss_tokens is None else each.loss_tokens)
        for each in reports
        if each.loss is not None
    ]
    is_weighted = all(weight is not None for _, weight in given)
    weighted = [(loss, (weight or 0) if is_weighted else 1) for loss, weight in given]
    total = sum(weight for _, weight in weighted)
    return sum(loss * weight for loss, weight in weighted if weight) / total if total else None


def _extra(joined: Joined) -> dict[str, float]:
    extra: dict[str, float] = {}
    for rank in sorted(joined.reports, reverse=True):
        extra.update(joined.reports[rank].extra or ())
    return {f"extra/{name}" if name in TYPES else name: value for name, value in extra.items()}


def _tokens_per_sec(steps: Collection[Step]) -> float | None:
    counted = [step for step in steps if step.tokens is not None]
    seconds = sum(step.seconds for step in counted)
    return sum(step.tokens or 0 for step in counted) / seconds if seconds > 0 else None


def _mean(values: list[float | None]) -> float | None:
    """Where some have a value, the others spent no time on it."""
    known = [value for value in values if value is not None]
    return sum(known) / len(values) if known else None


def _worst(losses: list[float]) -> float:
    return math.nan if any(map(math.isnan, losses)) else max(losses)
