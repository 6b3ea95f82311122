"""A submission's latest state in one small file, so that `status` never reads the journal."""

from typing import Any

from forge_ray import runs
from forge_ray.errors import BadInput
from forge_ray.storage import Folder

FORMAT_VERSION = 1


def write_versioned(folder: Folder, name: str, value: dict[str, Any]) -> None:
    folder.write_json(name, {**value, "format_version": FORMAT_VERSION}, sync=False)


def read_versioned(folder: Folder, name: str) -> dict[str, Any]:
    """Empty where there is no such file, or a power cut left it empty: the journal can rebuild it."""
    try:
        value = folder.read_json(name) or {}
    except ValueError:
        return {}
    if value.pop("format_version", 0) > FORMAT_VERSION:
        raise BadInput(f"{folder}/{name} was written by a newer forge-ray. Upgrade to open it.")
    return value


def write_summary(submission: runs.Submission, summary: dict[str, Any]) -> None:
    write_versioned(submission.folder, "summary.json", summary)


def latest_summary(run: Folder) -> dict[str, Any]:
    """step, step_time, metrics, workers, events and maybe steps. Only the latest submission has workers."""
    empty: dict[str, Any] = {"step": 0, "step_time": None, "metrics": {}, "workers": [], "events": []}
    for age, submission in enumerate(reversed(runs.submissions(run))):
        if summary := read_versioned(submission.folder, "summary.json"):
            return summary | {"workers": []} if age else summary
    return empty


def planned_steps(record: dict[str, Any], summary: dict[str, Any]) -> int | None:
    """A user's function says how long it is only once its loop begins, if at all."""
    if "own_loop" in record:
        return record["own_loop"]["steps"] or summary.get("steps")
    return record["config"]["train"]["steps"]
