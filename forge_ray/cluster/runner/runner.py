"""Runs the elastic controller in a thread of the driver: Ray's news becomes events, and actions become calls.

The driver owns the workers and the snapshots, so both outlive Ray Train's controller.
"""

import contextlib
import random
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import ray
from ray.exceptions import RayError

from forge_ray.checkpoint.catalog import Entry, LastSave
from forge_ray.cluster import nodes
from forge_ray.cluster.metrics.hub import Hub
from forge_ray.cluster.ray_train.controller import TrainControllerHandle
from forge_ray.cluster.ray_train.worker_group import GroupOrder
from forge_ray.cluster.runner.inbox import Inbox
from forge_ray.cluster.runner.node_watch import NodeWatch
from forge_ray.cluster.runner.pool import Admission, Pool
from forge_ray.cluster.worker import Setup
from forge_ray.config import Job
from forge_ray.elastic import health
from forge_ray.elastic import messages as m
from forge_ray.elastic.controller import Controller, TooFewWorkers
from forge_ray.elastic.status import HeldShard
from forge_ray.errors import ForgeError
from forge_ray.runs import Ending, Submission

TICK_SECONDS = 0.2
STRAGGLER_SECONDS = 10
LONGEST_SAVE_SECONDS = 1800


@dataclass(frozen=True)
class RunSpec:
    job: Job  # of which only `run`, `cluster` and `checkpoint` are read
    submission: Submission
    hub: Hub
    need: nodes.Need
    max_workers: int
    admission: Admission
    last_save: LastSave
    shared_paths: tuple[str, ...] = ()
    backend: str | None = None
    lowest_tier: int = 0
    errors_allowed: float = 1
    is_users_function: bool = False


class Runner:
    def __init__(self, spec: RunSpec) -> None:
        self._spec, self._inbox, cluster = spec, Inbox(), spec.job.cluster
        self.is_users_function = spec.is_users_function
        self.ended: Future[str] = Future()
        settings = m.Settings(
            cluster.min_workers,
            spec.max_workers,
            head_node=nodes.own_id(),
            asks_for_all=cluster.max_workers is not None,
            wait_seconds=cluster.wait_seconds,
            hold_seconds=random.uniform(60, 120),  # so that two jobs do not tie
            errors_allowed=spec.errors_allowed,
            exclude=cluster.exclude,
            snapshots=spec.job.checkpoint.snapshots,
            check_gpus=cluster.check_gpus,
            lowest_tier=spec.lowest_tier,
            is_first_submission=spec.submission.number == 1,
        )
        offences = (spec.submission.run.read_json(health.FILE) or {}).get("offences", [])
        self._controller = Controller(settings, spec.last_save, offences, self._inbox.now())
        setup = Setup(
            spec.job,
            spec.submission,
            spec.submission.record(),
            spec.hub,
            spec.backend,
            makes_replicas=not spec.is_users_function,
        )
        self._pool = Pool(
            self._inbox, setup, spec.need, spec.admission, spec.shared_paths, spec.is_users_function
        )
        self._nodes = NodeWatch(self._inbox, self._pool.pids_on, self._pool.tell_of_drain)
        self._is_closed = threading.Event()
        self._fence, self._offences = _Writer(self._is_closed), _Writer(self._is_closed)
        self._thread = threading.Thread(target=self._run, name="elastic-controller", daemon=True)

    def __enter__(self) -> Self:
        self.train_controller = TrainControllerHandle()
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._is_closed.set()
        self._inbox.put(None)
        self._thread.join()
        self._nodes.close()
        self._pool.close()
        self.train_controller.close()

    def ending(self) -> Ending:
        """Raises why the run has failed."""
        return "stopped" if self.ended.result() == "stopped" else "finished"

    def request(self, request: m.Requested) -> None:
        self._inbox.put(request)

    def release_workers(self) -> None:
        """From any thread, once the run has ended."""
        self._inbox.soon(self._pool.close)

    def _run(self) -> None:
        try:
            self._inbox.every(STRAGGLER_SECONDS, self._ask_for_straggler)
            events: list[m.Event] = []
            while not self._is_closed.is_set():
                began = self._inbox.now()
                for action in self._controller.step(events, began):
                    self._carry_out(action)
                if (spent := self._inbox.now() - began) > 0.005 and len(events) > 100:
                    time.sleep(spent)  # a large group's heartbeats gather meanwhile
                events = self._inbox.take(TICK_SECONDS)
        except Exception as error:
            if not self.ended.done():
                self.ended.set_exception(error)

    def _carry_out(self, action: m.Action) -> None:
        pool, watch = self._pool, self._nodes
        match action:
            case m.RequestWorkers():
                pool.request(action)
            case m.WarmUp():
                pool.warm_up(action.worker)
            case m.ReleaseWorker():
                pool.release(action.worker)
            case m.AvoidNode():
                pool.avoid(action.node)
            case m.AskToLeave():
                pool.actor(action.worker).ask_to_leave.remote(action.attempt, action.durably)
            case m.Abort():
                pool.actor(action.worker).abort.remote(action.attempt, action.lost)
            case m.WatchNode():
                watch.add(action.machine)
            case m.ReleaseNode():
                watch.remove(action.node)
            case m.FenceStores():
                watch.fence(action)
            case m.ProbeLinks():
                watch.probe_links(action)
            case m.StartGroup():
                self._start_group(action)
            case m.EndGroup():
                self.train_controller.end_group(action)
            case m.SaveSnapshot(snapshot):
                self._save_aside(snapshot.generation.step, partial(watch.stores().save, snapshot))
            case m.SaveReplica(shards):
                writers = [(pool.actor(worker), held) for worker, held in shards]
                self._save_aside(shards[0][1].version.step, partial(_save_replica, writers))
            case m.FenceStorage():
                self._fence.write(partial(self._fence_storage, action.attempt))
            case m.WriteOffences():
                value = {"format_version": health.FORMAT_VERSION, "offences": action.offences}
                self._offences.write(partial(self._spec.submission.run.write_json, health.FILE, value))
            case m.Log(kind="waiting"):
                self._spec.hub.event("waiting", self._with_shortage(action.message), **action.fields)
            case m.Log():
                self._spec.hub.event(action.kind, action.message, **action.fields)
            case m.Finish(ending=TooFewWorkers()):
                self.ended.set_exception(TooFewWorkers(self._with_shortage(str(action.ending))))
            case m.Finish(ending=ForgeError() as error):
                self.ended.set_exception(error)
            case m.Finish(ending=str(ending)):
                self.ended.set_result(ending)

    def _start_group(self, action: m.StartGroup) -> None:
        workers = self._pool.form(action.workers)
        order = GroupOrder(action, workers, self._nodes.stores(), self._spec.submission.run)

        def started(failure: Any) -> m.Event | None:
            return m.StartFailed(action.attempt, failure) if failure else None

        self._inbox.when_done(self.train_controller.start_group(order), started)

    def _save_aside(self, step: int, save: Callable[[Submission], None]) -> None:
        def run() -> None:
            problem = None
            try:
                save(self._spec.submission)
            except (RayError, OSError, ForgeError) as error:
                problem = str(error).strip().rpartition("\n")[2] or type(error).__name__
            self._inbox.put(m.SaveEnded(step, problem))

        threading.Thread(target=run, name="save", daemon=True).start()

    def _fence_storage(self, attempt: int) -> None:
        self._spec.submission.fence(attempt)
        self._inbox.put(m.StorageFenced(attempt))

    def _ask_for_straggler(self) -> None:
        self._inbox.when_done(self._spec.hub.straggler(), lambda found: found and m.Straggling(*found))

    def _with_shortage(self, message: str) -> str:
        return f"{message} {nodes.describe_shortage(self._pool.need)}"


def _save_replica(writers: list[tuple[Any, HeldShard]], submission: Submission) -> None:
    entry = Entry.new(submission, *writers[0][1].version)
    calls = [actor.save_replica.remote(held, entry) for actor, held in writers]
    entry.commit(submission, ray.get(calls, timeout=LONGEST_SAVE_SECONDS))


class _Writer:
    """Writes one small file on the side, through any outage. A newer value replaces one that still waits."""

    def __init__(self, is_closed: threading.Event) -> None:
        self._is_closed, self._turn = is_closed, threading.Lock()
        self._newest: Callable[[], None] | None = None

    def write(self, write: Callable[[], None]) -> None:
        self._newest = write
        threading.Thread(target=self._keep_trying, args=(write,), name="storage", daemon=True).start()

    def _keep_trying(self, write: Callable[[], None]) -> None:
        with self._turn:
            while self._newest is write:
                with contextlib.suppress(OSError):
                    return write()
                if self._is_closed.wait(1):
                    break
        return None
