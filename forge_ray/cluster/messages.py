"""What the supervisor and its workers tell each other."""

from dataclasses import dataclass
from typing import Any, Literal

from forge_ray.checkpoint.catalog import LastSave
from forge_ray.checkpoint.snapshot_store import Snapshot
from forge_ray.elastic.worker.progress import Phase
from forge_ray.errors import ForgeError


@dataclass(frozen=True)
class Seat:
    """A worker's place in one attempt, which is the life of one group."""

    attempt: int
    node_by_rank: list[str]
    store_address: tuple[str, int]
    keepers: dict[str, Any]  # actors, by node id
    room: dict[str, float]  # bytes for snapshots, by node id
    snapshot: Snapshot | None
    last_save: LastSave
    checks_gpus: bool
    rank: int = 0


@dataclass(frozen=True)
class Failure:
    summary: str
    traceback: str
    time: float
    from_peer: bool = False  # a broken connection: the cause lies elsewhere
    final: ForgeError | None = None  # no other attempt would go differently


Outcome = Literal["finished", "yielded", "aborted"] | Failure


@dataclass(frozen=True)
class Status:
    is_warm: bool = False
    attempt: int = 0
    outcome: Outcome | None = None  # set once the worker has left the attempt, or has failed to warm up
    step: int = 0
    phase: Phase = Phase.STARTING
    seconds_in_phase: float = 0
    step_seconds: float = 0  # a median of recent steps
    compute_per_token: float | None = None
    collectives: int = 0
    restored: tuple[int, str] | None = None  # the step, and where its state came from
    first_step_began: float | None = None
    last_step_ended: float | None = None
    has_own_snapshot: bool = False  # so the one that it began from is no longer needed
    is_saving: bool = False
    last_save: LastSave | None = None
    holders: list[list[str]] | None = None  # the nodes with a copy of each shard
