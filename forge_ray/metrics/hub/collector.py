"""The hub's work, without Ray: join the reports, aggregate them, and store the journal."""

import concurrent.futures
import contextlib
import heapq
import itertools
import math
import threading
import time
import uuid
from collections import defaultdict
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import Any

import orjson

from forge_ray.errors import ForgeError
from forge_ray.metrics import lines
from forge_ray.metrics.history import restored_step
from forge_ray.metrics.hub.aggregate import Aggregator
from forge_ray.metrics.hub.group import Group
from forge_ray.metrics.hub.join import Joined, Joiner
from forge_ray.metrics.hub.log import StepLines
from forge_ray.metrics.hub.recover import recover
from forge_ray.metrics.hub.spikes import OnSpike, Spikes
from forge_ray.metrics.journal.segments import Journal, Record, metrics_in
from forge_ray.metrics.journal.summary import latest_summary, planned_steps, write_summary
from forge_ray.metrics.reports import (
    AGES,
    WORK_AT_RISK,
    Batch,
    Event,
    Place,
    Receipt,
    make_event,
    send_interval,
)
from forge_ray.runs import Submission

TICK_SECONDS = 0.1
WRITE_SECONDS = 1.0
BUCKET_WRITE_SECONDS = 10.0  # each request is billed; events and checkpoints do not wait for it
MOST_UNWRITTEN = 100_000
RECENT_EVENTS = 20


class Collector:
    """The future of an event or an urgent batch ends once it is stored; any other batch's ends at once.

    `say(key, line)` gets the log's lines. After a restart, a line may come again under the same key.
    """

    def __init__(
        self, submission: Submission, say: Callable[[str, str], None], on_spike: OnSpike | None = None
    ) -> None:
        self._submission, self._say = submission, say
        record = submission.record()
        self._summary = latest_summary(submission.run)
        self._planned, self._parameters = planned_steps(record, {}), record.get("parameters")
        past, self._stored, known = recover(submission)
        self._aggregator = Aggregator(submission.job().metrics, self._planned, past)
        self._joiner = Joiner(self._stored)
        self._spikes = Spikes(self._note, on_spike)
        self._lines = StepLines(say, shows_own="own_loop" in record)
        self._groups: defaultdict[int, Group] = defaultdict(Group)
        self._event_ids = {event["id"] for event in known}
        self._restored = {
            event.get("attempt", -1): restored_step(event) for event in known if _restores(event)
        }
        self._devices = ""
        self._unwritten: list[Record] = []
        self._waiting: list[tuple[Place, int, Future]] = []  # a heap
        self._waiting_for_next_write: list[Future] = []
        self._arrivals = itertools.count()
        self._hurry_for = self._stored
        self._clock = 0.0
        self._id = uuid.uuid4().hex
        self._lock = threading.RLock()
        self._write_now, self._closing, self._closed = threading.Event(), threading.Event(), threading.Event()
        threading.Thread(target=self._keep_joining, name="join", daemon=True).start()
        threading.Thread(target=self._keep_writing, name="journal", daemon=True).start()

    def receive(self, batch: Batch) -> Future:
        stored = self._receive(batch)
        if not batch.urgent:
            return stored
        # A checkpoint is committed on this answer, and then prunes the one that a spike is about to pin.
        answer: Future = Future()
        stored.add_done_callback(
            lambda _: _answer_after(self._spikes.pending.copy(), answer, stored.result())
        )
        return answer

    def straggler(self) -> tuple[int, int, float] | None:
        """The attempt, the rank and its ratio, unless that group has been replaced."""
        with self._lock:
            found = self._aggregator.straggler()
            return found if found and found[0] == max(self._groups, default=None) else None

    def _receive(self, batch: Batch) -> Future:
        stored: Future = Future()
        attempt = batch.worker.attempt
        with self._lock:
            self._joiner.add(batch, self._clock)
            if attempt >= self._joiner.done[0]:
                self._meet(batch)
            last = (attempt, max(report.number for report in batch.steps)) if batch.steps else self._stored
            # Thousands of open calls are costly, so only urgency or a long storage outage holds one open.
            if last <= self._stored or not (batch.urgent or self._is_backed_up()):
                stored.set_result(Receipt(self._id, self._stored))
                return stored
            heapq.heappush(self._waiting, (last, next(self._arrivals), stored))
            if batch.urgent:
                self._hurry_for = max(self._hurry_for, last)
                self._join(self._clock)
        return stored

    def event(self, event: Event) -> Future:
        stored: Future = Future()
        with self._lock:
            self._waiting_for_next_write.append(stored)
            self._write_now.set()
            if event["id"] not in self._event_ids:
                self._event_ids.add(event["id"])
                self._unwritten.append({"time": event["time"], "event": orjson.dumps(event).decode()})
                recent = sorted([*self._summary["events"], event], key=lambda each: each["time"])
                self._summary["events"] = recent[-RECENT_EVENTS:]
                if _restores(event):
                    self._restored[event.get("attempt", -1)] = restored_step(event)
                self._say(event["id"], lines.event_line(event))
        return stored

    def summary(self) -> dict[str, Any]:
        with self._lock:
            summary = self._summary | {
                "workers": self._groups[max(self._groups)].table() if self._groups else []
            }
            attempt = max(self._restored, default=None)
            if attempt is not None and (attempt > self._joiner.done[0] or self._joiner.done[0] < 0):
                summary["step"] = self._restored[attempt]
            return summary

    def close(self, timeout: float) -> bool:
        """Whether all that was received is stored."""
        deadline = time.monotonic() + timeout
        with self._lock:
            self._join(math.inf)
        concurrent.futures.wait(self._spikes.pending.copy(), timeout / 2)
        with self._lock:
            if last := self._aggregator.log_last():
                self._add(last)
            self._lines.flush()
            self._closing.set()
            self._write_now.set()
        return self._closed.wait(max(0, deadline - time.monotonic()))

    def _is_backed_up(self) -> bool:
        return len(self._unwritten) > MOST_UNWRITTEN

    def _meet(self, batch: Batch) -> None:
        worker, group = batch.worker, self._groups[batch.worker.attempt]
        is_new = worker.rank not in group.workers
        group.add(batch)
        if is_new and group.is_complete:
            self._write_now.set()
            if (devices := group.devices()) != self._devices:
                model = f"{self._parameters:,} parameters, " if self._parameters else ""
                if worker.flops_per_token:
                    model += f"{worker.flops_per_token:,.0f} FLOPs per token; "
                self._note(f"devices-{worker.attempt}", "devices", ("" if self._devices else model) + devices)
                self._devices = devices

    def _keep_joining(self) -> None:
        while not self._closing.wait(TICK_SECONDS):
            with self._lock:
                # Ranks hold back their reports during a backlog: that time is not held against them.
                if not self._is_backed_up():
                    self._clock += TICK_SECONDS
                self._join(self._clock)

    def _join(self, now: float) -> None:
        for joined in self._joiner.ready(now):
            try:
                self._aggregate(joined)
            except Exception as error:  # one report with absurd values must not stop the journal
                self._note(
                    f"unusable-{joined.place[0]}", "notice", f"a step's report was unusable: {error!r}"
                )
        if self._stored < self._hurry_for <= self._joiner.done:
            self._write_now.set()
        for attempt in [each for each in self._groups if each < self._joiner.done[0]]:
            del self._groups[attempt]

    def _aggregate(self, joined: Joined) -> None:
        attempt, group, first = joined.place[0], self._groups[joined.place[0]], joined.first
        if first.total:
            self._planned = self._summary["steps"] = first.total
        if not first.is_step:
            *logged_last, outside = self._aggregator.add_outside_loop(joined)
            for each in logged_last:
                self._add(each)
            self._add_outside_loop(outside)
            return
        if first.origin:
            record = self._aggregator.add_replayed(joined)
        else:
            restores = [self._restored.pop(each) for each in sorted(self._restored) if each <= attempt]
            record = self._aggregator.add(joined, group, restores[-1] if restores else None)
        if record is None:
            return
        self._add(record, self._aggregator.is_scheduled(joined))
        if not record.get("logged"):
            self._refresh_ages(first.extra or {})
        step, loss = record["step"], record.get("train/loss")
        if loss is not None:
            self._spikes.see(attempt, step, loss, record["time"])
        if (rank := record.get("cluster/slowest_rank")) is not None:
            slower, host = record["cluster/straggler_ratio"] - 1, group.workers[rank].host
            message = f"rank {rank} on {host} computes {slower:.0%} longer than the others"
            self._note(f"straggler-{attempt}-{rank}", "straggler", message, step=step, rank=rank)
        if advice := lines.network_advice(record):
            workers, nodes = self._aggregator.network.shape
            self._note(f"network-{workers}-{nodes}", "network", advice, step=step)

    def _refresh_ages(self, extra: Mapping[str, float]) -> None:
        """An alert on these must neither wait for the next logged step, nor see one that has ended."""
        names = (*AGES, WORK_AT_RISK)
        if ages := {name: extra[name] for name in names if name in extra}:
            others = {name: value for name, value in self._summary["metrics"].items() if name not in names}
            self._summary["metrics"] = others | ages

    def _add(self, record: Record, is_scheduled: bool = True) -> None:
        self._unwritten.append(record)
        self._summary |= {"step": record["step"], "step_time": record["time"]}
        if record.get("logged"):
            self._summary["metrics"] = metrics_in(record)
            self._lines.add(record, self._planned, is_scheduled)

    def _add_outside_loop(self, record: Record) -> None:
        self._unwritten.append(record)
        if "retracts" in record:
            self._summary |= {"step": record["step"], "metrics": {}}
        self._summary["metrics"] = self._summary["metrics"] | metrics_in(record)
        self._lines.add(record, self._planned, is_scheduled=False)

    def _note(self, key: str, kind: str, message: str, **fields: Any) -> None:
        if key not in self._event_ids:
            self.event(make_event(kind, message, id=key, **fields))

    def _keep_writing(self) -> None:
        journal, failing = Journal(self._submission), False
        summarised, summary_due = None, 0.0
        pause = WRITE_SECONDS if self._submission.run.is_local else BUCKET_WRITE_SECONDS
        while not self._closed.is_set():
            is_urgent = self._write_now.wait(0 if failing else pause)
            self._write_now.clear()
            closing = self._closing.is_set()
            try:
                self._write(journal)
                if (is_urgent or time.monotonic() > summary_due) and (
                    summary := self.summary()
                ) != summarised:
                    write_summary(self._submission, summarised := summary)
                    summary_due = time.monotonic() + send_interval(len(summary["workers"]))
            except Exception as error:
                if not failing:
                    self._note(
                        str(time.time()), "notice", f"cannot write the journal, and will retry: {error}"
                    )
                failing, summarised = True, None
                time.sleep(WRITE_SECONDS)
                continue
            failing = False
            if closing:
                self._closed.set()
            else:
                with contextlib.suppress(OSError, ForgeError):  # the next write tries again
                    journal.merge_small_segments()

    def _write(self, journal: Journal) -> None:
        with self._lock:
            records, through = list(self._unwritten), self._joiner.done
            waiting = len(self._waiting_for_next_write)
        if records:
            journal.append(records)
        with self._lock:
            del self._unwritten[: len(records)]
            self._stored = through
            done = self._waiting_for_next_write[:waiting]
            del self._waiting_for_next_write[:waiting]
            while self._waiting and self._waiting[0][0] <= through:
                done.append(heapq.heappop(self._waiting)[2])
        for future in done:
            if future.set_running_or_notify_cancel():
                future.set_result(Receipt(self._id, through))


def _answer_after(others: set[Future], answer: Future, receipt: Receipt) -> None:
    if others:
        others.pop().add_done_callback(lambda _: _answer_after(others, answer, receipt))
    elif answer.set_running_or_notify_cancel():
        answer.set_result(receipt)


def _restores(event: Event) -> bool:
    return restored_step(event) is not None
