"""Reading a run's journal across its submissions. Imports no torch."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import orjson
import pyarrow as pa

from forge_ray import runs
from forge_ray.metrics.journal.segments import BOOKKEEPING, Journal
from forge_ray.metrics.reports import Event
from forge_ray.storage import Folder

EVERY_STEP = ("step", "time", "train/loss", "train/grad_norm")
ORDERING = ("attempt", "step", "time", "seconds", "logged", "replayed", "retracts", "event")


@dataclass(frozen=True)
class Timeline:
    """All records of a run in order, as columns of floats. NaN stands for an absent value too."""

    columns: dict[str, np.ndarray]
    events: list[Event]
    is_step: np.ndarray
    is_logged: np.ndarray
    is_kept: np.ndarray  # no later fault undid it
    lengths: dict[str, int]  # records by submission id

    def __getitem__(self, name: str) -> np.ndarray:
        return self.columns[name]

    @cached_property
    def made_by(self) -> np.ndarray:
        """For each step, a record of the worker group that made it: itself, unless it was replayed."""
        rows = np.arange(len(self.is_step))
        latest = np.maximum.accumulate(np.where(self.is_step & (self["replayed"] != 1), rows, -1))
        return np.where(latest < 0, rows, latest)


def timeline(run: Folder, columns: Collection[str] = ()) -> Timeline:
    names = {*ORDERING, *columns}
    parts: dict[str, list[np.ndarray]] = {name: [np.empty(0)] for name in names - {"event"} | {"submission"}}
    found: list[Event] = []
    lengths: dict[str, int] = {}
    for position, submission in enumerate(runs.submissions(run)):
        lengths[submission.id] = 0
        for table in Journal(submission).tables(columns=names):
            lengths[submission.id] += len(table)
            found += [event | {"submission": position} for event in events_in(table)]
            parts["submission"].append(np.full(len(table), position))
            for name in names - {"event"}:
                parts[name].append(table[name].cast(pa.float64(), safe=False).to_numpy())
    joined = {name: np.concatenate(each) for name, each in parts.items()}
    stands = np.ones(len(joined["step"]), bool)
    for row in np.flatnonzero(~np.isnan(joined["retracts"])):
        is_same_group = [joined[name][:row] == joined[name][row] for name in ("submission", "attempt")]
        stands[:row] &= ~(is_same_group[0] & is_same_group[1] & (joined["replayed"][:row] != 1))
    is_step, is_logged = stands & ~np.isnan(joined["seconds"]), stands & (joined["logged"] == 1)
    return Timeline(joined, found, is_step, is_logged, _is_kept(joined, is_step, found), lengths)


def _is_kept(columns: dict[str, np.ndarray], is_step: np.ndarray, found: list[Event]) -> np.ndarray:
    """A record is undone by a later step that is no higher, or by a later restore of an earlier one."""
    step = columns["step"]
    undoes_from = np.append(np.where(is_step, step, np.inf), np.inf)
    rows = np.flatnonzero(is_step)
    submissions, attempts = columns["submission"][rows], columns["attempt"][rows]
    for event in found:
        if (restored := restored_step(event)) is not None:
            low, high = np.searchsorted(submissions, [event["submission"], event["submission"] + 1])
            first = low + np.searchsorted(attempts[low:high], event.get("attempt", -1))
            at = rows[first] if first < len(rows) else len(step)
            undoes_from[at] = min(undoes_from[at], restored + 1)
    return step < np.minimum.accumulate(undoes_from[::-1])[::-1][1:]


def restored_step(event: Event) -> int | None:
    """The last step in the state that a worker group started from."""
    is_start = event["kind"] in ("restore", "regroup") and isinstance(event.get("attempt", -1), int)
    return event["step"] if is_start and isinstance(event.get("step"), int) else None


def history(run: Folder, *, every_step: bool = False) -> Iterator[dict[str, Any]]:
    """The logged steps that were kept, with all their metrics. Or every kept step's loss and norm."""
    line = timeline(run)
    chosen = line.is_kept & (line.is_step if every_step else line.is_logged)
    start = 0
    for submission_id, length in line.lengths.items():
        end = start + length  # a live run has gone on since the timeline was read
        for table in Journal(runs.Submission(run, submission_id)).tables(
            0, EVERY_STEP if every_step else None
        ):
            table = table.slice(0, end - start)
            yield from rows_in(table.filter(chosen[start : start + len(table)]))
            start += len(table)


def events(run: Folder) -> list[Event]:
    tables = (table for each in runs.submissions(run) for table in Journal(each).tables(columns=["event"]))
    return sorted((event for table in tables for event in events_in(table)), key=lambda event: event["time"])


def events_in(table: pa.Table) -> list[Event]:
    return [orjson.loads(text) for text in table["event"].drop_null().to_pylist()]


def rows_in(table: pa.Table) -> Iterator[dict[str, Any]]:
    """Each record as its step, its time and the metrics that it has."""
    names = ["step", "time", *sorted(set(table.column_names) - set(BOOKKEEPING))]
    for batch in table.select(names).to_batches(max_chunksize=4096):
        for values in zip(*(column.to_pylist() for column in batch.columns), strict=True):
            yield {name: value for name, value in zip(names, values, strict=True) if value is not None}
