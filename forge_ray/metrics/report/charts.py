"""Curves over wall time, reduced to what a screen can show. The template turns them into SVG."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from forge_ray.metrics.lines import duration

LEFT, RIGHT, TOP, BOTTOM = 52, 14, 14, 24
PIXELS_PER_POINT = 2
TIME_TICKS = (0.1, 0.5, 1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 21600, 43200, 86400)


class Series(NamedTuple):
    style: str
    seconds: np.ndarray  # since the first step began
    values: np.ndarray
    steps: np.ndarray
    stretch: np.ndarray  # the line breaks where this changes


class Curve(NamedTuple):
    style: str
    line: str
    band: str  # lowest to highest of the values that a point stands for


@dataclass
class Chart:
    title: str
    note: str
    width: int
    height: int
    span: float
    low: float = 0
    high: float = 1
    curves: list[Curve] = field(default_factory=list)
    y_ticks: list[tuple[float, str]] = field(default_factory=list)
    hover: list[tuple[float, float, str]] = field(default_factory=list)

    def x(self, seconds: float | np.ndarray) -> np.ndarray:
        return np.round(LEFT + np.clip(seconds / self.span, 0, 1) * (self.width - LEFT - RIGHT), 1)

    def y(self, value: float | np.ndarray) -> np.ndarray:
        share = np.clip((value - self.low) / (self.high - self.low), 0, 1)
        return np.round(self.height - BOTTOM - share * (self.height - TOP - BOTTOM), 1)

    @property
    def x_ticks(self) -> list[tuple[float, str]]:
        wanted = self.span / (self.width / 85)
        gap = next((each for each in TIME_TICKS if each >= wanted), math.ceil(wanted / 86400) * 86400)
        return [(float(self.x(at)), _tick_text(at)) for at in np.arange(0, self.span, gap).tolist()]


def draw(
    chart: Chart,
    series: list[Series],
    text: Callable[[float], str],
    *,
    from_zero: bool,
    integers: bool = False,
) -> Chart | None:
    """None where nothing was measured."""
    series = [
        Series(each.style, *(column[np.isfinite(each.values)] for column in each[1:])) for each in series
    ]
    if not (series := [each for each in series if len(each.values)]):
        return None
    values = np.concatenate([each.values for each in series])
    low = min(0.0, values.min()) if from_zero else values.min()
    # One wild value must not flatten the rest.
    high = min(values.max(), low + 4 * (np.quantile(values, 0.995) - low) or values.max())
    gap = _round_gap((high - low) or abs(high) or 1, integers)
    chart.low, chart.high = math.floor(low / gap) * gap, (math.floor(high / gap) + 1) * gap
    ticks = np.arange(chart.low, chart.high + gap / 2, gap).tolist()
    chart.y_ticks = [(float(chart.y(tick)), text(round(tick, 12))) for tick in ticks]
    for each in series:
        _add_curve(chart, each, text)
    return chart


def _add_curve(chart: Chart, series: Series, text: Callable[[float], str]) -> None:
    column = chart.x(series.seconds) // PIXELS_PER_POINT
    breaks = np.diff(series.stretch, prepend=math.inf) != 0
    starts = np.flatnonzero(breaks | (np.diff(column, prepend=math.inf) != 0))
    counts = np.diff(starts, append=len(column))
    means = np.add.reduceat(series.values, starts) / counts
    xs, ys = chart.x(np.add.reduceat(series.seconds, starts) / counts).tolist(), chart.y(means).tolist()
    lows, highs = (
        chart.y(pick.reduceat(series.values, starts)).tolist() for pick in (np.minimum, np.maximum)
    )
    if series.style == "area":
        lows = [float(chart.y(chart.low))] * len(xs)
    line, band = [], []
    for stretch in np.split(np.arange(len(starts)), np.flatnonzero(breaks[starts])[1:]):
        line.append("M" + " ".join(f"{xs[i]},{ys[i]}" for i in stretch) + "h0")  # h0 shows a lone point
        outline = [f"{xs[i]},{highs[i]}" for i in stretch] + [f"{xs[i]},{lows[i]}" for i in stretch[::-1]]
        band.append("M" + " ".join(outline) + "Z")
    chart.curves.append(Curve(series.style, "".join(line), "".join(band)))
    if series.style != "undone":
        labels = (
            f"{text(mean)} at step {step:,.0f}"
            for mean, step in zip(means, series.steps[starts], strict=True)
        )
        chart.hover += zip(xs, ys, labels, strict=True)


def _round_gap(spread: float, integers: bool) -> float:
    power = 10.0 ** math.floor(math.log10(spread / 4))
    gap = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= spread / 5)
    return max(1, gap) if integers else gap


def _tick_text(seconds: float) -> str:
    text = duration(seconds).replace(".0s", "s")
    return text.removesuffix(" 00s").removesuffix(" 00m").removesuffix(" 0h")
