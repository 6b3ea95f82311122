"""Feeding one tracker from the journal. An outage is only lag, and `sync` is this same code run later."""

import hashlib
import importlib
import itertools
import math
import re
from collections import deque
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa

from forge_ray import runs
from forge_ray.errors import BadInput
from forge_ray.imports import without_collecting
from forge_ray.metrics.history import events_in, rows_in
from forge_ray.metrics.journal.segments import Journal
from forge_ray.metrics.lines import printable
from forge_ray.metrics.reports import Event
from forge_ray.metrics.secrets import redact
from forge_ray.metrics.trackers.base import Opened, RunInfo, Tracker
from forge_ray.metrics.trackers.states import BUILT_IN, link_lines, read_state, write_state

ROWS_PER_CALL = 500
LAST_EVENT_TRIES = 50


class Follower:
    def __init__(self, name: str, run: RunInfo, say: Callable[[str], None]) -> None:
        self.name, self._run, self._say = name, run, say
        self._tracker: Tracker | None = None
        self._state: dict[str, Any] = {}
        self._is_open = False
        self._announced = ""
        self._has_refused_events = False
        self.needs_cure = False  # the last error will stay until the user acts

    def catch_up(self, ending: runs.State | None = None) -> bool:
        """Send what the tracker lacks, and close it if `ending` is given. False if that failed."""
        try:
            if self._run.submission.is_superseded():  # the tracker's run is now another job's to write
                return True
            if not self._is_open:
                self._open()
            self._send_events(self._send_rows(), LAST_EVENT_TRIES if ending else 1)
            self.needs_cure = False
            if self._state.get("error"):
                self._say(f"{self.name} has caught up")
                self._save(error="", needs_cure=False)
            if ending and self._tracker:
                self._is_open = False
                self._tracker.close(ending)
                self._save(closed={"state": ending, "submission": self._run.submission.id})
        except Exception as error:
            self._is_open = False
            self._note_failure(error)
            return False
        return True

    def _open(self) -> None:
        self._state = self._state or read_state(self._run.folder, self.name)
        self._tracker = self._tracker or _tracker_class(self.name)(self._run)
        self._tracker.remembered = self._state["remembered"]
        self._save(destination=redact(self._tracker.destination()), closed=None)
        opened = self._tracker.open() or Opened()
        cursors = self._state.setdefault("cursors", {})
        self._cursor = cursors.setdefault(redact(opened.id), {"step": -1, "events": 0})
        if opened.last_step is not None:
            self._cursor.update(step=opened.last_step, events=0, refused=[])
        self._refused: list[int] = self._cursor.setdefault("refused", [])  # events, by number
        self._retries: deque[tuple[int, Event]] = deque()
        self._read: dict[str, int] = {}  # records by submission id
        self._events_read = 0
        self._save(link=redact(opened.link), hint=redact(opened.hint), step=max(0, self._cursor["step"]))
        self._submissions = runs.submissions(self._run.folder)
        self._is_open = True
        if opened.link and opened.link != self._announced:
            self._say(link_lines(self._state))
        self._announced = opened.link

    def _send_rows(self) -> dict[int, Event]:
        """Returns the events that were met on the way."""
        assert self._tracker
        events: dict[int, Event] = {}
        for submission in self._submissions:
            for table in Journal(submission).tables(self._read.get(submission.id, 0)):
                rows = self._news(table)
                while batch := list(itertools.islice(rows, ROWS_PER_CALL)):
                    self._tracker.log([row for row, _ in batch])
                    for row, is_step in batch:
                        self._cursor.update({"step": row["step"]} if is_step else {"outside": row["time"]})
                    self._save(step=max(0, self._cursor["step"]))
                events.update(enumerate(events_in(table), self._events_read + len(events) + 1))
                self._read[submission.id] = self._read.get(submission.id, 0) + len(table)
        del self._submissions[:-1]  # only the latest can still grow
        self._events_read += len(events)
        return events

    def _send_events(self, events: dict[int, Event], tries: int) -> None:
        """A refused event holds nothing back. It is sent again alone, here and after each later `open`."""
        self._retries += [(number, events[number]) for number in self._refused if number in events]
        if unsent := {number: events[number] for number in events if number > self._cursor["events"]}:
            if not self._note(unsent):
                self._refused += unsent
                self._retries += unsent.items()
            self._cursor["events"] = max(unsent)
            self._save()
        for _ in range(min(tries, len(self._retries))):
            number, event = self._retries.popleft()
            if self._note({number: event}):
                self._refused.remove(number)
                self._save()

    def _note(self, events: dict[int, Event]) -> bool:
        assert self._tracker
        try:
            self._tracker.note(events)
        except Exception as error:
            if not self._has_refused_events:
                self._say(
                    f"{self.name} did not take an event, and goes on with the metrics: {_reason(error)}"
                )
            self._has_refused_events = True
            return False
        return True

    def _news(self, table: pa.Table) -> Iterator[tuple[dict[str, Any], bool]]:
        """Each row that the tracker lacks, and whether it is a step or a report from outside the loop.

        Trackers cannot take a step back, so a redone step is left out. So are NaN and infinity.
        """
        table = table.filter(table["logged"])
        step, time, attempt, kept_sec, retracts, replayed = (
            table[name].cast(pa.float64(), safe=False).to_numpy()
            for name in ("step", "time", "attempt", "kept_sec", "retracts", "replayed")
        )
        is_step, stands = ~np.isnan(kept_sec), np.ones(len(table), bool)
        is_new_outside = ~is_step & (time > self._cursor.get("outside", 0))
        for at in np.flatnonzero(~np.isnan(retracts)):
            stands[:at] &= (attempt[:at] != attempt[at]) | (replayed[:at] == 1)
            if is_new_outside[at] and step[at] < self._cursor["step"] <= retracts[at]:
                self._cursor["step"] = int(step[at])  # the real steps of these numbers are still to come
        highest = np.maximum.accumulate(np.append(self._cursor["step"], np.where(is_step & stands, step, -1)))
        is_new = stands & (is_new_outside | (is_step & (step > highest[:-1])))
        for row, kind in zip(rows_in(table.filter(is_new)), is_step[is_new].tolist(), strict=True):
            yield {safe_name(name): value for name, value in row.items() if math.isfinite(value)}, kind

    def _note_failure(self, error: Exception) -> None:
        reason, needs_cure = _reason(error), isinstance(error, BadInput)
        if not self._state.get("error") or (needs_cure and not self.needs_cure):
            self._say(f"{self.name} is behind, and loses nothing meanwhile: {reason}")
        self.needs_cure = needs_cure
        try:
            if self._state:
                self._save(error=reason, needs_cure=needs_cure)
        except OSError:
            return

    def _save(self, **changes: Any) -> None:
        self._state |= changes
        write_state(self._run.folder, self.name, self._state)


def _reason(error: Exception) -> str:
    text = str(error) if isinstance(error, BadInput) else f"{type(error).__name__}: {error}"
    return printable(" ".join(redact(text).split())[:400])


def _tracker_class(name: str) -> type[Tracker]:
    module, _, attribute = BUILT_IN.get(name, name).partition(":")
    try:
        with without_collecting():
            found = getattr(importlib.import_module(module), attribute, None)
    except ModuleNotFoundError as error:
        raise BadInput(f"{error}. Install it for the driver, or correct metrics.trackers.") from None
    if not (isinstance(found, type) and issubclass(found, Tracker)):
        raise BadInput(f"metrics.trackers: {name} is not a subclass of forge_ray.Tracker.")
    return found


@lru_cache(maxsize=4096)
def safe_name(name: str) -> str:
    """A name that every tracker accepts. One that had to change gets a checksum, so no two become one."""
    parts = [re.sub(r"[^\w.\- ]", "_", part, flags=re.ASCII).strip(". ") for part in name.split("/")]
    safe = "/".join(part for part in parts if part).lstrip("_/. ")[:200]
    return (
        name
        if safe == name and name
        else f"{safe or 'metric'}-{hashlib.sha256(name.encode()).hexdigest()[:6]}"
    )
