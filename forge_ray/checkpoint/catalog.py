"""A run's durable checkpoints: which there are, and how one is committed. Needs no torch."""

from __future__ import annotations

import re
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import orjson

from forge_ray.errors import BadInput, ForgeError
from forge_ray.runs import Submission
from forge_ray.storage import Folder

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
DAMAGED = "damaged.json"
UNJOURNALED = "unjournaled.json"
_NAME = re.compile(r"step-(\d+)_(.+)")


class Damaged(ForgeError):
    """Saved state with a missing, truncated or altered file."""


class Receipt(NamedTuple):
    """What a reader needs in order to trust a shard."""

    bytes: int
    header_bytes: int
    header_xxh3: str


class LastSave(NamedTuple):
    step: int
    time: float


@dataclass(frozen=True)
class Source:
    """Saved state, wherever it lies. `read` takes a shard's index, an offset and a length."""

    receipts: Sequence[Receipt]
    read: Callable[[int, int, int], Any]


def shard_name(index: int) -> str:
    return f"shard-{index:05d}.safetensors"


@dataclass(frozen=True)
class Entry:
    """One save's folder. No two saves share one, so a retry never mixes with what a kill left behind."""

    run: Folder
    step: int
    writer: str  # sorts by age: the submission's id and the attempt

    @classmethod
    def new(cls, submission: Submission, attempt: int, step: int) -> Entry:
        return cls(submission.run, step, f"{submission.id}-{attempt:05d}")

    @property
    def folder(self) -> Folder:
        return self.run / "checkpoints" / f"step-{self.step:09d}_{self.writer}"

    @cached_property
    def bytes(self) -> int:
        return sum(self.folder.sizes().values())

    def is_usable(self) -> bool:
        return self.folder.exists(MANIFEST) and not self.folder.exists(DAMAGED)

    def source(self) -> Source:
        try:
            manifest = orjson.loads(self.folder.read(MANIFEST))
            if manifest["format_version"] > FORMAT_VERSION:
                raise BadInput(f"{self.folder} was written by a newer forge-ray. Upgrade to open it.")
            receipts = [Receipt(*map(shard.__getitem__, Receipt._fields)) for shard in manifest["shards"]]
            if manifest["step"] != self.step or not receipts:
                raise ValueError("it describes another checkpoint")
        except (FileNotFoundError, ValueError, KeyError, TypeError) as error:
            raise Damaged(f"{MANIFEST} cannot be read: {error}") from error
        return Source(receipts, self._read)

    def commit(self, submission: Submission, receipts: Sequence[Receipt]) -> None:
        """Write the manifest, which makes the shards a checkpoint."""
        if submission.is_superseded():
            raise ForgeError(f"A newer job has taken over {self.run}.")
        shards = [{"file": shard_name(index), **each._asdict()} for index, each in enumerate(receipts)]
        self.folder.write_json(
            MANIFEST,
            {"format_version": FORMAT_VERSION, "step": self.step, "time": time.time(), "shards": shards},
        )

    def _read(self, index: int, offset: int, length: int) -> Any:
        try:
            return self.folder.read(shard_name(index), offset, length)
        except FileNotFoundError as error:
            raise Damaged(f"{shard_name(index)} is missing") from error


def entries(run: Folder) -> list[Entry]:
    """Every save by step, unfinished ones too."""
    matches = (_NAME.fullmatch(name) for name in (run / "checkpoints").names())
    return [Entry(run, int(match[1]), match[2]) for match in matches if match]


def checkpoints(run: Folder) -> list[Entry]:
    """The committed saves, oldest first."""
    return [entry for entry in entries(run) if entry.is_usable()]


def find(run: Folder, step: int | None = None) -> Entry:
    """The checkpoint at `step`, or the newest."""
    kept = checkpoints(run)
    if not kept:
        raise BadInput(f"{run} has no checkpoint. Give the folder of a run that has saved one.")
    if matching := [entry for entry in kept if step in (None, entry.step)]:
        return matching[-1]
    steps = ", ".join(str(entry.step) for entry in kept)
    raise BadInput(f"{run} has no checkpoint at step {step}. Its kept steps are {steps}.")


def copy_into(submission: Submission, original: Entry) -> None:
    """Give a fork its own copy, which nothing that happens to the parent can break."""
    copy = Entry.new(submission, 0, original.step)
    receipts = original.source().receipts
    for name in map(shard_name, range(len(receipts))):
        copy.folder.copy_from(original.folder, name)
    copy.commit(submission, receipts)
