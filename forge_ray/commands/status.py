"""forge-ray status: where a run stands, from its folder alone."""

import time
from collections.abc import Iterator
from typing import Any

from forge_ray import runs
from forge_ray.checkpoint.catalog import checkpoints
from forge_ray.metrics import lines
from forge_ray.metrics.journal.summary import latest_summary, planned_steps
from forge_ray.metrics.reports import AGES, WORK_AT_RISK
from forge_ray.metrics.trackers.states import overview, overview_lines
from forge_ray.storage import Folder

MOST_RANKS = 32
RECENT_EVENTS = 8
RECENT_CHECKPOINTS = 12
RANK_COLUMNS = {
    "rank": ("rank", "{}"),
    "host": ("host", "{}"),
    "node_id": ("node", "{:.8}"),
    "pid": ("pid", "{}"),
    "device": ("device", "{}"),
    "step": ("step", "{}"),
    "tokens": ("tokens", "{:,}"),
    "compute_sec": ("compute", "{:.3f}s"),
    "data_loading_sec": ("data", "{:.3f}s"),
    "gpu/max_reserved_gb": ("GPU memory", "{:.1f} GiB"),
    "gpu/utilization": ("busy", "{:.0%}"),
    "gpu/temperature_c": ("heat", "{:.0f} C"),
    "host/rss_gb": ("RAM", "{:.2f} GiB"),
}


def status(run: Folder) -> dict[str, Any]:
    submission = runs.latest_submission(run)
    record, state, summary = submission.record(), submission.state(), latest_summary(run)
    planned = planned_steps(record, summary)
    left = lines.seconds_left(summary["step"], planned, summary["metrics"])
    return {
        "name": record["config"]["run"]["name"],
        "run": run.uri,
        "state": state,
        "reason": _reason(submission, state),
        "step": summary["step"],
        "steps": planned,
        "last_step_time": summary["step_time"],
        "eta_sec": left if state == "running" else None,
        "own_loop": "own_loop" in record,
        "parent": record.get("parent"),
        "metrics": summary["metrics"],
        "workers": summary["workers"],
        "checkpoints": [{"step": entry.step, "bytes": entry.bytes} for entry in checkpoints(run)],
        "trackers": overview(submission, state),
        "events": summary["events"],
    }


def _reason(submission: runs.Submission, state: runs.State) -> str:
    if ending := submission.ending():
        return ending.get("reason", "")
    lease = submission.lease()
    if state != "running":
        silence = lines.duration(max(0, time.time() - lease["time"]))
        return f"no sign of life for {silence}: the job has ended, or cannot write to its storage"
    if "error" in lease:
        return f"it cannot save, and the figures here are out of date: {lease['error']}"
    return ""


def status_text(found: dict[str, Any]) -> str:
    blocks = [_progress(found), _ranks(found), _checkpoints(found["checkpoints"]), _events(found["events"])]
    blocks.append(iter(overview_lines(Folder(found["run"]), found["trackers"], found["state"])))
    return lines.printable("\n\n".join(filter(None, map("\n".join, blocks))))


def _progress(found: dict[str, Any]) -> Iterator[str]:
    yield f"{found['name']}: {found['state']}" + (f" ({found['reason']})" if found["reason"] else "")
    if found["parent"]:
        yield f"forked from {found['parent']}"
    step, planned, metrics = found["step"], found["steps"], found["metrics"]
    parts = [f"step {step:,} of {planned:,} ({step / planned:.0%})" if planned else f"step {step:,}"]
    if metrics.get("train/tokens"):
        parts.append(f"{lines.short_count(metrics['train/tokens'])} tokens")
    if metrics.get("cluster/goodput") is not None:
        parts.append(f"goodput {metrics['cluster/goodput']:.1%}")
    if found["last_step_time"]:
        parts.append(f"last step {lines.duration(max(0, time.time() - found['last_step_time']))} ago")
    if found["eta_sec"]:
        parts.append(f"ETA {lines.duration(found['eta_sec'])}")
    yield ", ".join(parts)
    if metrics:
        yield lines.metrics_text(metrics, shows_own=found["own_loop"])
    if found["state"] == "running" and (ages := _ages(metrics, found["last_step_time"])):
        yield ages
    yield from filter(None, (_network(metrics, found["workers"]), lines.network_advice(metrics)))


def _ages(metrics: dict[str, Any], last_step_time: float | None) -> str:
    since = max(0, time.time() - last_step_time) if last_step_time else 0
    parts = [
        f"newest {what} {lines.duration(metrics[name] + since)} old"
        for what, name in zip(("snapshot", "checkpoint"), AGES, strict=True)
        if metrics.get(name) is not None
    ]
    if (at_risk := metrics.get(WORK_AT_RISK)) is not None:
        undone = f"{lines.duration(at_risk + since)} of work" if at_risk else "no finished step"
        parts.append(f"a lost node would undo {undone}")
    return ", ".join(parts)


def _network(metrics: dict[str, Any], workers: list[dict[str, Any]]) -> str:
    names = ("time/network_sec", "time/network_share", "cluster/sent_gb", "cluster/network_gbit_per_sec")
    seconds, share, sent, rate = map(metrics.get, names)
    if seconds and share and sent and rate:
        return (
            f"network {seconds:.3f}s a step ({share:.0%}), "
            f"in which the busiest node sends {lines.size(round(sent * 2**30))} at {lines.gbit(rate)}"
        )
    if len({each["node_id"] for each in workers}) > 1 and (rate := metrics.get("host/sent_gbit_per_sec")):
        return f"the busiest host sends {lines.gbit(rate)}, all of its traffic counted"
    return ""


def _ranks(found: dict[str, Any]) -> Iterator[str]:
    workers = found["workers"]
    if not workers:
        return
    if found["state"] != "running":
        yield "The last workers:"
    if len(workers) > MOST_RANKS:
        yield f"The slowest {MOST_RANKS} of {len(workers):,} ranks (--json lists all):"
        workers = sorted(workers, key=lambda worker: -(worker.get("compute_sec") or 0))[:MOST_RANKS]
    columns = [
        [title, *("-" if worker.get(key) is None else form.format(worker[key]) for worker in workers)]
        for key, (title, form) in RANK_COLUMNS.items()
        if any(key in worker for worker in workers)
    ]
    slowest = found["metrics"].get("cluster/slowest_rank")
    columns.append(["", *("straggler" if worker["rank"] == slowest else "" for worker in workers)])
    widths = [max(map(len, column)) for column in columns]
    for cells in zip(*columns, strict=True):
        yield "  ".join(cell.ljust(width) for cell, width in zip(cells, widths, strict=True)).rstrip()


def _checkpoints(entries: list[dict[str, int]]) -> Iterator[str]:
    if entries:
        yield f"Checkpoints ({lines.size(sum(entry['bytes'] for entry in entries))} in all):"
        if len(entries) > RECENT_CHECKPOINTS:
            yield f"  {len(entries) - RECENT_CHECKPOINTS} earlier ones (--json lists all)"
        yield from (
            f"  step {each['step']}  {lines.size(each['bytes'])}" for each in entries[-RECENT_CHECKPOINTS:]
        )


def _events(events: list[dict[str, Any]]) -> Iterator[str]:
    if events:
        yield "Recent events:"
    for event in events[-RECENT_EVENTS:]:
        when = time.strftime("%b %d %H:%M:%S", time.localtime(event["time"]))
        yield f"  {when}  {lines.event_line(event).splitlines()[0]}"
