"""What the report shows."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from forge_ray import runs
from forge_ray.metrics.history import Timeline, timeline
from forge_ray.metrics.journal import wall_time
from forge_ray.metrics.journal.segments import BOOKKEEPING, Journal
from forge_ray.metrics.lines import duration, network_advice, own_names, short_count
from forge_ray.metrics.report import charts
from forge_ray.metrics.report.charts import Chart, Series, draw
from forge_ray.metrics.reports import WORK_AT_RISK
from forge_ray.metrics.trackers.base import run_info
from forge_ray.storage import Folder

CURVES = (
    "train/loss",
    "train/grad_norm",
    "train/tokens",
    "train/tokens_per_sec",
    "train/mfu",
    "eval/loss",
    "cluster/world_size",
    "gpu/max_reserved_gb",
    "host/rss_gb",
    "time/network_share",
    "cluster/sent_gb",
    "host/sent_gbit_per_sec",
    WORK_AT_RISK,
)
TONES = {
    "fault": "bad",
    "checkpoint_failed": "bad",
    "excluded": "bad",
    "damaged": "bad",
    "spike": "warn",
    "skipped_step": "warn",
    "straggler": "warn",
    "network": "warn",
    "layout": "change",
    "shares": "change",
    "regroup": "change",
    "restore": "change",
    "checkpoint": "good",
}
CAUSE_TONES = {
    "Training": "main",
    "Waiting for data": "warn",
    "Waiting for the network": "network",
    "Checkpoints": "good",
    "Steps undone": "undone",
    "Recovering and regrouping": "bad",
    "Between submissions": "change",
}
MARKED = ("checkpoint", "regroup", "spike", "fault")  # later kinds are drawn on top
MOST_MARKS = 100  # of each kind
MOST_EVENTS = 1000
MOST_OWN_CHARTS = 24
WIDE, NARROW = (1100, 250), (532, 160)


def render(run: Folder, status: dict[str, Any]) -> str:
    info = run_info(runs.latest_submission(run))
    own = _own_metrics(run) if status["own_loop"] else []
    line = timeline(run, (*CURVES, *own, *wall_time.COLUMNS))
    steps = np.flatnonzero(line.is_step)
    began = float(line["time"][steps[0]] - line["seconds"][steps[0]]) if len(steps) else info.began
    span = max(float(line["time"][steps].max()) - began, 1e-3) if len(steps) else 1
    events = [event | {"at": event["time"] - began} for event in sorted(line.events, key=lambda e: e["time"])]
    spent = wall_time.wall_time(line)
    marks = [[each for each in events if each["kind"] == kind and each["at"] >= 0] for kind in MARKED]
    layouts = [event["message"] for event in events if event["kind"] == "layout"]
    if len(events) > MOST_EVENTS:
        events = [event for event in events if event["kind"] != "checkpoint"]
    pages = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    pages.filters["duration"] = duration
    return pages.get_template("page.html").render(
        status=status,
        began=time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(began)),
        tiles=_tiles(run, line, status, spent),
        last_layout=layouts[-1] if layouts else "",
        advice=network_advice(status["metrics"]),
        spent=spent,
        cause_tones=CAUSE_TONES,
        total=sum(spent.values()),
        charts=[chart for chart in _charts(line, own, began, span) if chart],
        marks=[event for kind in marks for event in kind[-MOST_MARKS:]],
        events=events[-MOST_EVENTS:],
        event_count=len(line.events),
        tones=TONES,
        config=info.config,
        layout=charts,
        wide_width=WIDE[0],
    )


def _own_metrics(run: Folder) -> list[str]:
    """The first of the names that a user's function reported."""
    tables = (table for each in runs.submissions(run) for table in Journal(each).tables())
    names = dict.fromkeys(name for table in tables for name in table.column_names if name not in BOOKKEEPING)
    return [name for name in own_names(names) if name not in CURVES][:MOST_OWN_CHARTS]


def _tiles(
    run: Folder, line: Timeline, status: dict[str, Any], spent: dict[str, float]
) -> list[tuple[str, str, str]]:
    """Title, value and remark."""
    planned = f"of {status['steps']:,}" if status["steps"] else ""
    tiles = [("Step", f"{status['step']:,}", planned)]
    kept = np.flatnonzero(line.is_step & line.is_kept)
    if not len(kept):
        return tiles
    metrics, seconds, wall = status["metrics"], line["seconds"][kept].sum(), sum(spent.values())
    losses = line["train/loss"][kept]
    if metrics.get("smoothed/loss") is not None and np.isfinite(losses).any():
        first = losses[np.isfinite(losses)][0]
        tiles.append(("Smoothed loss", f"{metrics['smoothed/loss']:.3f}", f"from {first:.3f}"))
    if np.isfinite(tokens := line["train/tokens"][kept[-1]]):
        rate = f"{short_count(tokens / seconds)} a second" if seconds else ""
        tiles.append(("Tokens", short_count(tokens), rate))
    if np.isfinite(mfu := line["train/mfu"][line.is_logged]).any():
        tiles.append(("MFU", f"{np.nanmedian(mfu):.1%}", "median"))
    if wall:
        tiles.append(("Goodput", f"{min(1, seconds / wall):.1%}", f"of {duration(wall)}"))
    faults = sum(event["kind"] == "fault" for event in line.events) + _silent_restarts(line, run)
    tiles.append(("Faults", f"{faults:,}", f"{int((line.is_step & ~line.is_kept).sum()):,} steps undone"))
    return tiles


def _silent_restarts(line: Timeline, run: Folder) -> int:
    """Restarts that no event explains: a user's own loop tells of none, nor does a job that is killed."""
    steps = np.flatnonzero(line.is_step)
    endings = [runs.Submission(run, each).ending() or {} for each in line.lengths]
    faults = np.array([event["time"] for event in line.events if event["kind"] == "fault"])
    regroups = {
        (each["submission"], each.get("attempt")) for each in line.events if each["kind"] == "regroup"
    }
    count = 0
    for at in np.flatnonzero(_begins_group(line)[steps]):
        before, after = steps[at - 1], steps[at]
        submission = int(line["submission"][line.made_by[before]])
        if submission == line["submission"][after]:
            is_orderly = (submission, line["attempt"][after]) in regroups
        else:
            is_orderly = endings[submission].get("state") in ("finished", "stopped")
        since = line["time"][before] - line["seconds"][before]
        count += not (is_orderly or ((since <= faults) & (faults <= line["time"][after])).any())
    return count


def _begins_group(line: Timeline) -> np.ndarray:
    """True at the first step of every worker group but the first."""
    steps = np.flatnonzero(line.is_step)
    is_new = np.zeros(len(line.is_step), bool)
    makers = line.made_by[steps]
    is_new[steps[1:]] = (np.diff(line["attempt"][makers]) != 0) | (np.diff(line["submission"][makers]) != 0)
    return is_new


def _charts(line: Timeline, own: list[str], began: float, span: float) -> list[Chart | None]:
    seconds = line["time"] - began
    stretch = np.cumsum(_begins_group(line))

    def series(name: str, rows: np.ndarray, style: str = "main") -> Series:
        return Series(style, seconds[rows], line[name][rows], line["step"][rows], stretch[rows])

    def small(title: str, note: str, curve: Series, text: Callable[[float], str]) -> Chart | None:
        chart = Chart(title, note, *NARROW, span)
        return draw(chart, [curve], text, from_zero=True, integers=title == "Workers")

    def own_chart(name: str) -> Chart | None:
        curve = series(name, line.is_logged & line.is_kept)
        with np.errstate(over="ignore"):  # single precision keeps the axis's arithmetic in range
            curve = curve._replace(values=curve.values.astype(np.float32).astype(float))
        return draw(Chart(name, "as reported", *NARROW, span), [curve], "{:.4g}".format, from_zero=False)

    loss = [
        series("train/loss", line.is_step & ~line.is_kept, "undone"),
        series("train/loss", line.is_step & line.is_kept),
        series("eval/loss", line.is_logged & line.is_kept, "eval")._replace(
            stretch=np.arange((line.is_logged & line.is_kept).sum())
        ),
    ]
    logged, gib = line.is_logged, "{:.3g}".format

    def percent(share: float) -> str:
        return f"{100 * share:.3g}%"

    return [
        draw(Chart("Loss", "every step", *WIDE, span), loss, "{:.4g}".format, from_zero=False),
        *map(own_chart, own),
        small("MFU", "share of the devices' peak", series("train/mfu", logged), percent),
        small("Workers", "", series("cluster/world_size", line.is_step, "area"), "{:.0f}".format),
        small("Throughput", "tokens a second", series("train/tokens_per_sec", logged), short_count),
        small("Network", "share of a step", series("time/network_share", logged), percent),
        small("Gradients sent", "GiB a step, busiest node", series("cluster/sent_gb", logged), gib),
        small("Host traffic", "Gbit/s sent, busiest host", series("host/sent_gbit_per_sec", logged), gib),
        small("Work at risk", "seconds that a lost node would undo", series(WORK_AT_RISK, logged), gib),
        small("GPU memory", "GiB reserved, worst rank", series("gpu/max_reserved_gb", logged), gib),
        small("Host memory", "GiB not shared, worst rank", series("host/rss_gb", logged), gib),
        small("Gradient norm", "every step", series("train/grad_norm", line.is_step), gib),
        small("Step time", "seconds", series("seconds", line.is_step), gib),
    ]
