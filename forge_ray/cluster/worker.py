"""The actor that holds one device. It outlives its groups, and runs each attempt in a new thread."""

from __future__ import annotations

import contextlib
import importlib
import os
import re
import sys
import sysconfig
import threading
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import ray

from forge_ray import storage
from forge_ray.cluster.nodes import describe_machine
from forge_ray.cluster.ray_train.context import ContextPerAttempt
from forge_ray.elastic.status import Failure, HeldShard, Machine, Outcome, Status
from forge_ray.errors import ForgeError
from forge_ray.imports import without_collecting
from forge_ray.metrics.secrets import redact

if TYPE_CHECKING:
    from forge_ray.checkpoint.catalog import Entry, Receipt
    from forge_ray.cluster.metrics.hub import Hub
    from forge_ray.config import Job
    from forge_ray.elastic.worker.assignment import RankAssignment
    from forge_ray.elastic.worker.attempt import Attempt, WorkerContext
    from forge_ray.runs import Submission

STACK_AFTER_SECONDS = 10
# Unpickling a worker's first Train context would import these, while the whole group waits.
NEEDED_BY_A_CONTEXT = ("forge_ray.cluster.ray_train.callbacks", "forge_ray.cluster.ray_train.controller")
_BROKEN_CONNECTION = re.compile(r"gloo/transport|NCCL|Connection (closed|reset|refused)|Broken pipe")

# A warm-up. It takes the submission's record and the device, and what it returns stays for every attempt.
Prepare = Callable[[dict[str, Any], Any], Any]


@dataclass(frozen=True)
class Setup:
    job: Job
    submission: Submission
    record: dict[str, Any]  # the submission's, so that a worker can start while storage is out
    hub: Hub
    backend: str | None
    makes_replicas: bool


class Imports(NamedTuple):
    """What a training function has loaded, so that a newcomer can do it before the group waits for that."""

    modules: list[str]
    environment: dict[str, str]  # which it has set, perhaps for those modules to read


class TrainWorker(ContextPerAttempt):
    def __init__(self, run_name: str) -> None:
        super().__init__()
        self._run_name = run_name
        self._gpu_index = gpu_index(ray.get_gpu_ids(), os.environ.get("CUDA_VISIBLE_DEVICES"))
        self._context: WorkerContext | None = None
        self._attempt: Attempt | None = None
        self._thread_id = 0
        self._status = Status()
        self._news = threading.Event()
        self._lock = threading.Lock()
        self._is_warming = False
        self._begun = self._aborted = 0  # attempts
        self._store: object = None
        self._first_environment: dict[str, str] | None = None

    def __repr__(self) -> str:
        return f"TrainWorker({self._run_name})"

    def hello(self, paths: list[str]) -> tuple[Machine, Any]:
        machine = describe_machine(paths, self._gpu_index)
        if self._gpu_index is not None:  # Ray Train finds a worker's device through this
            every_gpu = ",".join(map(str, range(int(machine.resources["GPU"]))))
            os.environ.setdefault("CUDA_VISIBLE_DEVICES", every_gpu)
        return machine, self.get_metadata()

    def warm_up(self, setup: Setup, prepare: Prepare, imports: Imports | None) -> None:
        with self._lock:
            if self._is_warming:  # Ray repeats a call after a broken connection
                return
            self._is_warming = True
        try:
            # In a thread that ends. One that lived on would keep its OpenMP team, and with more threads
            # than cores OpenMP sleeps between operations.
            with ThreadPoolExecutor(1) as thread:
                self._context = thread.submit(self._prepare, setup, prepare, imports).result()
            self._announce(Status(is_warm=True))
        except Exception as error:
            self._announce(Status(outcome=describe_failure(error)))

    def imports(self) -> Imports:
        """Only installed packages: a user's own files may do anything when they are imported."""
        installed = (sysconfig.get_path("purelib"), sysconfig.get_path("platlib"))
        files = {
            name: vars(module).get("__file__")
            for name, module in list(sys.modules.items())
            if hasattr(module, "__dict__")
        }
        before = self._first_environment or {}
        return Imports(
            [name for name, file in files.items() if isinstance(file, str) and file.startswith(installed)],
            {
                name: value
                for name, value in os.environ.items()
                if before.get(name) != value and name not in self.RANK_VARIABLES
            },
        )

    def begin(self, attempt: int, context: dict[str, Any], opens_store: bool) -> tuple[Any, str | None]:
        """Returns the rendezvous' address, and the path of this worker's log."""
        from forge_ray.elastic.worker.process_group import open_store

        with self._lock:
            if attempt <= max(self._begun, self._aborted):  # calls can overtake each other
                raise ConnectionAbortedError(f"attempt {attempt} is over")
            self._begun = attempt
            log_path = self.renew_context(attempt, context)
            self._store = store = open_store(host := ray.util.get_node_ip_address()) if opens_store else None
        return ((host, store.port) if store else None), log_path

    def run(self, train_fn_ref: Any, assignment: RankAssignment, rank: int) -> None:
        from forge_ray.elastic.worker.attempt import Attempt

        assert self._context
        with self._lock:
            if assignment.attempt > self._aborted:
                self._attempt = Attempt(self._context, replace(assignment, rank=rank), self._news.set)
                # A new thread has an empty DTensor cache. The old one would hand back the old group's mesh.
                self.start_thread(partial(self._run, train_fn_ref, self._attempt))

    def ask_to_leave(self, attempt_number: int, durably: bool) -> None:
        if (attempt := self._attempt) and attempt.assignment.attempt == attempt_number:
            attempt.ask_to_leave(durably)

    def abort(self, attempt_number: int, lost: frozenset[int] = frozenset()) -> None:
        with self._lock:
            self._aborted = max(self._aborted, attempt_number)
            if not (attempt := self._attempt) and self._status.attempt < attempt_number:
                self._status = Status(is_warm=True, attempt=attempt_number, outcome="aborted")
                self.end_reports(attempt_number)
        if attempt and attempt.assignment.attempt <= attempt_number:
            attempt.abort(lost)
        self._news.set()

    def status(self, wait: float) -> Status:
        """Answers when there is news, or after `wait` seconds as a sign of life."""
        if attempt := self._attempt:
            attempt.hear_from_head()
        self._news.wait(wait)
        self._news.clear()
        held = self._context.replica.held if self._context else tuple
        if not (attempt := self._attempt):
            return replace(self._status, held=held())
        if self.background_error() and not attempt.group.aborted.is_set():
            threading.Thread(target=attempt.abort, daemon=True).start()
        frame = (
            sys._current_frames().get(self._thread_id)
            if attempt.progress.seconds_in_phase > STACK_AFTER_SECONDS
            else None
        )
        return replace(
            attempt.status(),
            held=held(),
            stack="".join(traceback.format_stack(frame, limit=8)) if frame else "",
        )

    def save_replica(self, held: HeldShard, entry: Entry) -> Receipt:
        assert self._context
        return self._context.replica.save(held, entry)

    def _prepare(self, setup: Setup, prepare: Prepare, imports: Imports | None) -> WorkerContext:
        # Not at the top: they bring torch, and the driver imports this module too.
        with without_collecting():
            if imports:
                os.environ.update(imports.environment)
            import torch

            from forge_ray.cluster.metrics.tracker import MetricsTracker
            from forge_ray.elastic.worker.attempt import WorkerContext
            from forge_ray.elastic.worker.gpu_check import keep_nccl_log

            for name in [*NEEDED_BY_A_CONTEXT, *(imports.modules if imports else [])]:
                with contextlib.suppress(Exception):
                    importlib.import_module(name)
        keep_nccl_log()
        device = torch.device("cpu" if self._gpu_index is None else f"cuda:{self._gpu_index}")
        if device.type == "cuda":
            torch.cuda.set_device(device)
        prepared = prepare(setup.record, device)
        self._first_environment = dict(os.environ)
        open_reporter = partial(MetricsTracker, setup.hub)
        return WorkerContext(
            setup.job,
            setup.submission,
            device,
            setup.backend,
            setup.hub.event,
            open_reporter,
            prepared,
            ray.util.get_node_ip_address(),
            setup.makes_replicas,
        )

    def _run(self, train_fn_ref: Any, attempt: Attempt) -> None:
        from forge_ray.elastic.worker.attempt import Leave

        self._thread_id = threading.get_ident()
        outcome: Outcome = "finished"
        result = None
        try:
            result = attempt.run(partial(self.call, train_fn_ref, attempt))
        except Leave:
            outcome = "left"
        except BaseException as raised:
            error = self.background_error() or raised
            was_told = (
                attempt.group.was_told_to_abort and error is raised and not isinstance(error, ForgeError)
            )
            outcome = "aborted" if was_told else describe_failure(error)
            if isinstance(outcome, Failure) and not outcome.from_peer:
                self.keep_error(error)
            if isinstance(outcome, Failure) and attempt.context.replica.has_network_error:
                outcome = replace(outcome, broke_replica=True)
            del error
            attempt.abort()  # or only our neighbours in the ring would notice
        status = replace(attempt.status(), outcome=outcome)
        try:
            attempt.close()
        except Exception:  # what is left of the old group could spoil the next, so have this worker replaced
            traceback.print_exc()
            os._exit(1)
        with self._lock:
            self.end_reports(attempt.assignment.attempt, result)
            self._status, self._attempt = status, None
        self._news.set()

    def _announce(self, status: Status) -> None:
        self._status = status
        self._news.set()


def gpu_index(assigned: list, visible: str | None) -> int | None:
    """CUDA's number for the GPU that Ray assigned, under a mask of indices or UUIDs."""
    if not assigned:
        return None
    return visible.split(",").index(str(assigned[0])) if visible else int(assigned[0])


def describe_failure(error: BaseException) -> Failure:
    kind = type(error).__name__
    files = {frame.f_code.co_filename for frame, _ in traceback.walk_tb(error.__traceback__)}
    from_storage = (
        isinstance(error, OSError) and not isinstance(error, FileNotFoundError) and storage.__file__ in files
    )
    is_broken_connection = (
        kind.startswith("Dist")
        or isinstance(error, ConnectionAbortedError)
        or (type(error) in (RuntimeError, ConnectionError) and _BROKEN_CONNECTION.search(str(error)))
    )
    return Failure(
        summary=redact(f"{kind}: {str(error).strip().partition(chr(10))[0]}"),
        traceback=redact("".join(traceback.format_exception(error, limit=-8))),
        time=time.time(),
        from_peer=bool(is_broken_connection) and not from_storage,
        from_storage=from_storage,
        final=type(error)(str(error)) if isinstance(error, ForgeError) else None,
    )
