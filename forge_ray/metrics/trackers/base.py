"""What a tracker is given, and what it must do."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from forge_ray import runs
from forge_ray.config import Metrics
from forge_ray.config import Run as RunSettings
from forge_ray.config.limits import CODE_FIELDS
from forge_ray.metrics.reports import Event
from forge_ray.metrics.secrets import redact
from forge_ray.storage import Folder

DEFAULT_PROJECT = "forge-ray"


@dataclass(frozen=True)
class RunInfo:
    folder: Folder
    submission: runs.Submission
    name: str
    id: str  # the same in every submission, and new when the folder is deleted and the name used again
    began: float
    settings: Metrics
    config: dict[str, Any]  # flat: "optimizer.lr"
    parent: str | None

    @property
    def local_storage(self) -> Path:
        """Where the driver keeps files that cannot live in a bucket."""
        return (
            Path(self.folder.uri).parent if self.folder.is_local else Path(Folder(RunSettings().storage).uri)
        )

    def unset_among(self, names: Iterable[str]) -> list[str]:
        """Of the names that a tracker holds, our settings that no longer have a value."""
        sections = {name.partition(".")[0] for name in self.config if "." in name}
        return [name for name in names if name not in self.config and name.partition(".")[0] in sections]


def run_info(submission: runs.Submission, settings: Metrics | None = None) -> RunInfo:
    first = runs.submissions(submission.run)[0]
    record, began = submission.record(), first.record()["time"]
    sections = record["config"]
    if "own_loop" in record:  # the other sections describe a model that this run does not train
        sections = {"run": sections["run"], "metrics": sections["metrics"]}
    config = {f"{section}.{name}": value for section in sections for name, value in sections[section].items()}
    for name in CODE_FIELDS:  # whole files of the user's, which may hold anything
        config.pop(name, None)
    config |= record.get("own_loop", {}).get("config", {})
    config |= {name: record[name] for name in ("parameters", "flops_per_token") if record.get(name)}
    return RunInfo(
        folder=submission.run,
        submission=submission,
        name=sections["run"]["name"],
        id=hashlib.sha256(f"{first.id} {began}".encode()).hexdigest()[:16],
        began=began,
        settings=settings or Metrics.model_validate(sections["metrics"]),
        config={name: value for name, value in config.items() if value is not None},
        parent=record.get("parent") or first.record().get("parent"),
    )


class Opened(NamedTuple):
    id: str = ""  # names the copy of the run; a copy not seen before gets the journal from its start
    link: str = ""
    hint: str = ""  # how to open or upload it
    last_step: int | None = None  # where the service itself knows what it holds; all events then come again


class Tracker:
    """Write `log`; the rest is optional. Any call may block or raise: it is made again after a new `open`."""

    def __init__(self, run: RunInfo) -> None:
        self.run = run
        # Stored with the run, so that a later job or `sync` finds the same place from another shell.
        self.remembered: dict[str, str] = {}

    def choose(self, key: str, *given: str | None) -> str | None:
        """The first value that is given, or else the one that was chosen last time."""
        if value := next(filter(None, given), None):
            self.remembered[key] = redact(value)
        return value or self.remembered.get(key)

    def destination(self) -> str:
        """Where the run goes, for messages. Must not wait."""
        return ""

    def open(self) -> Opened | None:
        return None

    def log(self, rows: list[dict[str, Any]]) -> None:
        """Rows hold step, time and finite metrics. Steps rise, but for a report from outside the loop."""
        raise NotImplementedError

    def note(self, events: dict[int, Event]) -> None:
        """Events by their number in the run."""

    def close(self, state: runs.State) -> None:
        """Return once everything is delivered."""
