"""A run's folder: its submissions, the lease that admits one at a time, and the run's state."""

from __future__ import annotations

import contextlib
import secrets
import shlex
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import orjson

from forge_ray.errors import BadInput
from forge_ray.storage import Folder

if TYPE_CHECKING:
    from forge_ray.config import Job

FORMAT_VERSION = 1
RENEW_SECONDS = 2.0
LEASE_SECONDS = 12.0
# Clocks may differ by any amount, so even a lease this old is watched, but only for a few renewals.
LONG_DEAD_SECONDS = 300.0
LONG_DEAD_RENEWALS = 2.5
LEASE_BYTES = 200

Ending = Literal["finished", "stopped", "interrupted", "failed"]
State = Literal["running"] | Ending


@dataclass(frozen=True)
class Submission:
    """One start of a run. Ids sort by age, and the highest owns the run."""

    run: Folder
    id: str

    @property
    def number(self) -> int:
        return int(self.id.partition("-")[0])

    @property
    def folder(self) -> Folder:
        return self.run / "submissions" / self.id

    def record(self) -> dict[str, Any]:
        """What the submission wrote when it began: format_version, time, config and more."""
        record = self.folder.read_json("submission.json")
        if record["format_version"] > FORMAT_VERSION:
            raise BadInput(f"{self.run} was written by a newer forge-ray. Upgrade to open it.")
        return record

    def job(self) -> Job:
        """The resolved config."""
        from forge_ray.config import Job  # not at the top: each node's snapshot actor would load pydantic

        return Job.model_validate(self.record()["config"])

    def ending(self) -> dict[str, Any] | None:
        """state, time and reason, once the submission has ended in good order."""
        return self.folder.read_json("end.json")

    def lease(self) -> dict[str, Any]:
        """time, and error while the job's storage takes no new file."""
        with contextlib.suppress(ValueError):  # a power cut may leave it empty
            if lease := self.folder.read_json("lease.json"):
                return lease
        return {"time": self.record()["time"]}

    def last_renewal(self) -> float:
        return self.lease()["time"]

    def state(self) -> State:
        if ending := self.ending():
            return ending["state"]
        return "running" if time.time() - self.last_renewal() < LEASE_SECONDS else "interrupted"

    def is_superseded(self) -> bool:
        folder = self.run / "submissions"
        return any(name > self.id and folder.exists(f"{name}/submission.json") for name in folder.names())

    def fence(self, attempt: int) -> None:
        """Groups up to this attempt have been replaced, though they may not know it."""
        self.folder.write_json("fence.json", {"attempt": attempt})

    def is_fenced(self, attempt: int) -> bool:
        return attempt <= (self.folder.read_json("fence.json") or {"attempt": 0})["attempt"]

    def request_stop(self) -> None:
        self.folder.write_json("stop.json", {"time": time.time()})

    def stop_requested(self) -> bool:
        return self.folder.read_json("stop.json") is not None  # one request, where `exists` takes several

    def end(self, state: Ending, reason: str = "") -> None:
        self.folder.write_json("end.json", {"state": state, "time": time.time(), "reason": reason})

    @contextlib.contextmanager
    def renewing(self) -> Iterator[None]:
        done = threading.Event()

        def renew() -> None:
            while not done.wait(RENEW_SECONDS):
                self._renew()

        self._renew()
        threading.Thread(target=renew, name="lease", daemon=True).start()
        try:
            yield
        finally:
            done.set()

    def _renew(self) -> None:
        """Never raises, because a storage outage must not end the run."""
        try:
            self.folder.write("lease.json", _lease_bytes(), sync=False)
        except OSError as error:
            if self.folder.is_local:  # a full disk has no room for a new file, but lets one be overwritten
                with contextlib.suppress(OSError), Path(self.folder.path("lease.json")).open("r+b") as file:
                    file.write(_lease_bytes(error=str(error.strerror)[:80]))


def _lease_bytes(**fields: str) -> bytes:
    return orjson.dumps({"time": time.time(), **fields}).ljust(LEASE_BYTES)


def submissions(run: Folder) -> list[Submission]:
    """Oldest first."""
    found = [Submission(run, name) for name in (run / "submissions").names()]
    return [each for each in found if each.folder.exists("submission.json")]


def latest_submission(run: Folder) -> Submission:
    if found := submissions(run):
        return found[-1]
    raise BadInput(f"There is no run at {run}. Give the run's folder: <run.storage>/<run.name>.")


def refuse_own_loop(submission: Submission | None, action: str, advice: str = "") -> None:
    """For what needs forge-ray's own model and data. By default it advises how to get at the weights."""
    if submission and "own_loop" in submission.record():
        run = submission.run
        advice = advice or f"Load what it saved with forge_ray.load_checkpoint({run.uri!r}, model=model)."
        raise BadInput(
            f"{action} needs a run of forge-ray's own trainer, but {run} ran your own training loop. {advice}"
        )


def refuse_if_alive(run: Folder, earlier: Submission | None) -> None:
    """Watches the lease of a submission that has not ended, for up to LEASE_SECONDS."""
    if earlier and is_alive(earlier):
        raise _taken(run)


def submit(run: Folder, record: dict[str, Any]) -> Submission:
    """Take the run over, unless another job is alive under its name."""
    earlier = next(reversed(submissions(run)), None)
    refuse_if_alive(run, earlier)
    return succeed(run, earlier, record)


def succeed(run: Folder, earlier: Submission | None, record: dict[str, Any]) -> Submission:
    """Follow a submission that is known to be over, unless another job has done so meanwhile."""
    if next(reversed(submissions(run)), None) != earlier:
        raise _taken(run)
    number = earlier.number + 1 if earlier else 1
    # Storage has no lock: jobs that start together draw different ids, and the highest wins.
    submission = Submission(run, f"{number:06d}-{secrets.token_hex(3)}")
    submission.folder.write_json(
        "submission.json", {"format_version": FORMAT_VERSION, "time": time.time(), **record}
    )
    if submission.is_superseded():
        raise _taken(run)
    return submission


def _taken(run: Folder) -> BadInput:
    command = shlex.join(["forge-ray", "stop", run.uri])
    return BadInput(f"Another job is running {run}. Choose another run.name, or end it with: {command}")


def fork_command(parent: str, name: str, changes: list[str]) -> str:
    return shlex.join(["forge-ray", "train", f"run.fork_from={parent}", f"run.name={name}", *changes])


def is_alive(submission: Submission) -> bool:
    """Waits for its next renewal, its ending, or the end of its lease."""
    seen = submission.last_renewal()
    is_old = time.time() - seen > LONG_DEAD_SECONDS
    deadline = time.monotonic() + (LONG_DEAD_RENEWALS * RENEW_SECONDS if is_old else LEASE_SECONDS)
    while not submission.ending() and time.monotonic() < deadline:
        if submission.last_renewal() != seen:
            return True
        time.sleep(0.25)
    return False
