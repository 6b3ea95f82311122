"""Which trackers a run has, and how far each has come: trackers/NAME.json in the run's folder."""

import shlex
from typing import Any

from forge_ray import runs
from forge_ray.config import Metrics
from forge_ray.metrics.journal.summary import read_versioned, write_versioned
from forge_ray.storage import Folder

BUILT_IN = {
    "MLflow": "forge_ray.metrics.trackers.mlflow:MLflow",
    "W&B": "forge_ray.metrics.trackers.wandb:WeightsAndBiases",
    "TensorBoard": "forge_ray.metrics.trackers.tensorboard:TensorBoard",
}


def enabled(settings: Metrics) -> list[str]:
    switches = (settings.enable_mlflow, settings.enable_wandb, settings.enable_tensorboard)
    return [name for name, is_on in zip(BUILT_IN, switches, strict=True) if is_on] + settings.trackers


def read_state(run: Folder, name: str) -> dict[str, Any]:
    stored = read_versioned(run / "trackers", _file(name))
    server = stored.get("destination", "")  # all that the first release remembered
    remembered = {"server": server} if server.startswith(("http", "databricks")) else {}
    return {"name": name, "remembered": remembered} | stored


def write_state(run: Folder, name: str, state: dict[str, Any]) -> None:
    write_versioned(run / "trackers", _file(name), state)


def overview(
    submission: runs.Submission, state: runs.State, settings: Metrics | None = None
) -> list[dict[str, Any]]:
    """name, link, hint, step, error, needs_cure, complete and behind, for trackers that are on or synced."""
    folder = submission.run / "trackers"
    stored = [read_versioned(folder, file) for file in folder.names() if file.endswith(".json")]
    switched_on = enabled(settings or Metrics.model_validate(submission.record()["config"]["metrics"]))
    found: dict[str, dict[str, Any]] = {name: {} for name in switched_on} | {
        each["name"]: each for each in stored if each
    }
    rows = []
    for name, each in found.items():
        is_complete = each.get("closed") == {"state": state, "submission": submission.id}
        is_behind = bool(each.get("error")) if state == "running" else not is_complete
        rows.append(
            {"name": name, "step": each.get("step", 0), "complete": is_complete}
            | {"behind": is_behind and name in switched_on, "needs_cure": each.get("needs_cure", False)}
            | {key: each.get(key, "") for key in ("link", "hint", "error")}
        )
    return rows


def overview_lines(run: Folder, trackers: list[dict[str, Any]], state: runs.State) -> list[str]:
    lines = []
    for each in trackers:
        if each["behind"] and each["needs_cure"]:
            then = "" if state == "running" else f" Then run: {sync_command(run)}"
            lines.append(f"{each['name']} is behind: {each['error']}{then}")
        elif each["behind"]:
            reason = f" ({each['error']})" if each["error"] else ""
            fix = "It retries by itself." if state == "running" else f"Catch up with: {sync_command(run)}"
            lines.append(f"{each['name']} is behind{reason}. {fix}")
        if each["link"]:
            lines.append(link_lines(each))
    return lines


def link_lines(tracker: dict[str, Any]) -> str:
    return f"{tracker['name']}: {tracker['link']}" + (f"\n  {tracker['hint']}" if tracker["hint"] else "")


def sync_command(run: Folder) -> str:
    return f"forge-ray sync {shlex.quote(run.uri)}"


def _file(name: str) -> str:
    return name.replace("W&B", "wandb").replace(":", ".").lower() + ".json"
