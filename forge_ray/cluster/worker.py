"""The actor that holds one device. It outlives its groups, and runs each attempt in a new thread."""

from __future__ import annotations

import os
import re
import sys
import threading
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import TYPE_CHECKING

import ray

from forge_ray.cluster.messages import Failure, Outcome, Seat, Status
from forge_ray.cluster.nodes import describe_machine
from forge_ray.errors import ForgeError
from forge_ray.imports import without_collecting
from forge_ray.train.machine import Machine

if TYPE_CHECKING:
    from forge_ray.cluster.attempt import Attempt
    from forge_ray.cluster.hub import Hub
    from forge_ray.cluster.resident import Resident
    from forge_ray.config import Job
    from forge_ray.runs import Submission

_BROKEN_CONNECTION = re.compile(r"gloo/transport|NCCL|Connection (closed|reset|refused)|Broken pipe")


def train_rank(attempt: Attempt) -> Outcome:
    """The TorchTrainer's training function."""
    return attempt.run()


class TrainWorker:
    def __init__(self, run_name: str) -> None:
        self._run_name = run_name
        self._gpu_index = gpu_index(ray.get_gpu_ids(), os.environ.get("CUDA_VISIBLE_DEVICES"))
        self._resident: Resident | None = None
        self._attempt: Attempt | None = None
        self._thread: threading.Thread | None = None
        self._status = Status()
        self._news = threading.Event()
        self._lock = threading.Lock()
        self._first_live_attempt = 0

    def __repr__(self) -> str:
        return f"TrainWorker({self._run_name})"

    def hello(self, paths: list[str]) -> Machine:
        return describe_machine(paths, self._gpu_index)

    def warm_up(self, job: Job, submission: Submission, hub: Hub) -> None:
        try:
            # Not at the top: they bring torch, and the supervisor imports this module too.
            with without_collecting():
                import forge_ray.cluster.attempt  # noqa: F401
                from forge_ray.cluster.resident import Resident

            # In a thread that ends. One that lived on would keep its OpenMP team, and with more threads
            # than cores OpenMP sleeps between operations.
            with ThreadPoolExecutor(1) as thread:
                self._resident = thread.submit(Resident, job, submission, hub, self._gpu_index).result()
            self._announce(Status(is_warm=True))
        except Exception as error:
            self._announce(Status(outcome=describe_failure(error)))

    def open_store(self) -> tuple[str, int]:
        assert self._resident
        return self._resident.open_store(ray.util.get_node_ip_address())

    def start(self, train_fn: Callable[[Attempt], Outcome], seat: Seat, rank: int) -> None:
        from forge_ray.cluster.attempt import Attempt

        assert self._resident
        with self._lock:
            if seat.attempt < self._first_live_attempt:  # calls can overtake each other
                return self._announce(Status(is_warm=True, attempt=seat.attempt, outcome="aborted"))
            self._attempt = Attempt(self._resident, replace(seat, rank=rank), self._news.set)
            # A new thread has an empty DTensor cache. The old one would hand back the old group's mesh.
            self._thread = threading.Thread(target=self._run, args=(train_fn, self._attempt), daemon=True)
            return self._thread.start()

    def ask_to_leave(self, durably: bool) -> None:
        if attempt := self._attempt:
            attempt.ask_to_leave(durably)

    def abort(self, attempt_number: int) -> None:
        with self._lock:
            self._first_live_attempt = attempt_number + 1
            attempt = self._attempt
        if attempt and attempt.seat.attempt <= attempt_number:
            attempt.abort()
        self._news.set()

    def status(self, wait: float) -> Status:
        """Answers when there is news, or after `wait` seconds as a sign of life."""
        self._news.wait(wait)
        self._news.clear()
        return attempt.status() if (attempt := self._attempt) else self._status

    def stack(self) -> str:
        frame = sys._current_frames().get(self._thread.ident or 0) if self._thread else None
        return "".join(traceback.format_stack(frame, limit=8)) if frame else ""

    def _run(self, train_fn: Callable[[Attempt], Outcome], attempt: Attempt) -> None:
        outcome: Outcome
        try:
            outcome = train_fn(attempt)
        except BaseException as error:
            outcome = (
                "aborted"
                if attempt.was_aborted and not isinstance(error, ForgeError)
                else describe_failure(error)
            )
            attempt.abort()  # or only our neighbours in the ring would notice
        status = replace(attempt.status(), outcome=outcome)
        try:
            attempt.close()
        except (
            Exception
        ):  # what is left of the old group could spoil the next, so let the supervisor replace us
            traceback.print_exc()
            os._exit(1)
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
    return Failure(
        summary=f"{kind}: {str(error).strip().partition(chr(10))[0]}",
        traceback="".join(traceback.format_exception(error, limit=-8)),
        time=time.time(),
        from_peer=kind.startswith("Dist") or bool(_BROKEN_CONNECTION.search(str(error))),
        final=type(error)(str(error)) if isinstance(error, ForgeError) else None,
    )
