"""Feeding one tracker from the journal. An outage is only lag, and `sync` is this same code run later."""

import hashlib
import importlib
import itertools
import math
import re
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any

import pyarrow.compute as pc

from forge_ray import runs
from forge_ray.errors import BadInput
from forge_ray.imports import without_collecting
from forge_ray.metrics.history import events_in, rows_in
from forge_ray.metrics.journal import Journal
from forge_ray.metrics.secrets import redact
from forge_ray.metrics.trackers.base import Opened, RunInfo, Tracker
from forge_ray.metrics.trackers.states import BUILT_IN, link_lines, read_state, write_state

ROWS_PER_CALL = 500


class Follower:
    def __init__(self, name: str, run: RunInfo, say: Callable[[str], None]) -> None:
        self.name, self._run, self._say = name, run, say
        self._tracker: Tracker | None = None
        self._state: dict[str, Any] = {}
        self._is_open = False
        self._announced = ""

    def catch_up(self, ending: runs.State | None = None) -> bool:
        """Send what the tracker lacks, and close it if `ending` is given. False if that failed."""
        try:
            if self._run.submission.is_superseded():  # the tracker's run is now another job's to write
                return True
            if not self._is_open:
                self._open()
            self._send_news()
            if self._state.get("error"):
                self._say(f"{self.name} has caught up")
                self._save(error="")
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
        self._save(destination=redact(self._tracker.destination()), closed=None)
        opened = self._tracker.open() or Opened()
        cursors = self._state.setdefault("cursors", {})
        self._cursor = cursors.setdefault(redact(opened.id), {"step": -1, "events": 0})
        if opened.last_step is not None:
            self._cursor.update(step=opened.last_step, events=0)
        self._read: dict[str, int] = {}  # records by submission id
        self._events_read = 0
        self._save(link=redact(opened.link), hint=redact(opened.hint), step=max(0, self._cursor["step"]))
        self._submissions = runs.submissions(self._run.folder)
        self._is_open = True
        if opened.link and opened.link != self._announced:
            self._say(link_lines(self._state))
        self._announced = opened.link

    def _send_news(self) -> None:
        assert self._tracker
        for submission in self._submissions:
            for table in Journal(submission).tables(self._read.get(submission.id, 0)):
                news = table.filter(pc.and_(table["logged"], pc.greater(table["step"], self._cursor["step"])))
                rows = self._first_attempts(rows_in(news))
                while batch := list(itertools.islice(rows, ROWS_PER_CALL)):
                    self._tracker.log(batch)
                    self._cursor["step"] = batch[-1]["step"]
                    self._save(step=batch[-1]["step"])
                events = dict(enumerate(events_in(table), self._events_read + 1))
                if unsent := {number: events[number] for number in events if number > self._cursor["events"]}:
                    self._tracker.note(unsent)
                    self._cursor["events"] = max(unsent)
                    self._save()
                self._events_read += len(events)
                self._read[submission.id] = self._read.get(submission.id, 0) + len(table)
        del self._submissions[:-1]  # only the latest can still grow

    def _first_attempts(self, rows: Iterator[dict[str, Any]]) -> Iterator[dict[str, Any]]:
        """Trackers cannot take a step back, so a redone step is left out. So are NaN and infinity."""
        highest = self._cursor["step"]
        for row in rows:
            if row["step"] > highest:
                highest = row["step"]
                yield {safe_name(name): value for name, value in row.items() if math.isfinite(value)}

    def _note_failure(self, error: Exception) -> None:
        reason = " ".join(redact(f"{type(error).__name__}: {error}").split())[:300]
        if not self._state.get("error"):
            self._say(f"{self.name} is behind, and loses nothing meanwhile: {reason}")
        try:
            if self._state:
                self._save(error=reason)
        except OSError:
            return

    def _save(self, **changes: Any) -> None:
        self._state |= changes
        write_state(self._run.folder, self.name, self._state)


def _tracker_class(name: str) -> type[Tracker]:
    module, _, attribute = BUILT_IN.get(name, name).partition(":")
    with without_collecting():
        found = getattr(importlib.import_module(module), attribute, None)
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
