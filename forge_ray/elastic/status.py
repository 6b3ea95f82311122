"""What a worker says about itself. Needs no torch."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Literal, NamedTuple

from forge_ray.checkpoint.catalog import LastSave
from forge_ray.errors import BadInput, ForgeError

AMPERE = 8
# What lets a GPU worker leave a broken group at once and live on.
CUDA_ENVIRONMENT = {
    # In the new backend, an abort waits for the very call that a lost peer has blocked.
    "TORCH_DIST_USE_NCCL2": "0",
    # Torch's watchdog would end the process at a peer's error,
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
    # and first sleep for a minute, for a dump, with a lock that every collective needs.
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
    "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "1",
    # NCCL makes all its links while it connects, which can be left, and none inside a step.
    "NCCL_RUNTIME_CONNECT": "0",
}


@dataclass(frozen=True)
class Machine:
    node_id: str
    host: str
    address: str
    pid: int
    port: int = 0  # on which the node takes connections for as long as it lives
    resources: dict[str, float] = field(default_factory=dict)  # that the node offers to Ray
    unseen_paths: list[str] = field(default_factory=list)
    gpu_index: int | None = None
    gpu_name: str | None = None
    gpu_uuid: str | None = None
    gpu_bytes: int = 0
    gpu_generation: int = AMPERE  # the major number of its compute capability
    gpu_problem: str | None = None  # why torch cannot use the GPU

    @property
    def device(self) -> str:
        """What a fault is counted against."""
        return self.gpu_uuid or self.node_id

    @property
    def lacks_bf16(self) -> bool:
        return self.gpu_generation < AMPERE

    @property
    def has_bf16(self) -> bool:
        return self.gpu_name is not None and not self.lacks_bf16

    def require_gpu_to_work(self) -> None:
        if self.gpu_problem:
            raise BadInput(f"{self.host} cannot use its GPU. {self.gpu_problem}")

    def is_named_in(self, names: list[str]) -> bool:
        return self.node_is_named_in(names) or self.gpu_uuid in names

    def node_is_named_in(self, names: list[str]) -> bool:
        return (
            self.host in names
            or self.address in names
            or any(len(name) >= 8 and self.node_id.startswith(name) for name in names)
        )

    def __str__(self) -> str:
        parts = [f"node {self.node_id[:8]}", self.gpu_uuid, f"pid {self.pid}"]
        return f"{self.host} ({', '.join(filter(None, parts))})"


class Phase(StrEnum):
    STARTING = "starting"
    STEPPING = "stepping"
    READING = "reading data"
    EVALUATING = "evaluating"
    SAVING = "saving"
    PROFILING = "profiling"
    USER_CODE = "in the training function"  # which may do anything, for any time


@dataclass(frozen=True)
class Failure:
    summary: str
    traceback: str
    time: float
    from_peer: bool = False  # a broken connection: the cause lies elsewhere
    from_storage: bool = False
    broke_replica: bool = False  # its other ranks may wait for this one for ever
    final: ForgeError | None = None  # no other attempt would go differently


Outcome = Literal["finished", "left", "aborted"] | Failure


class Version(NamedTuple):
    """Replicas of one version are the same bit for bit."""

    attempt: int  # that committed or loaded the step
    step: int


class HeldShard(NamedTuple):
    """A worker's part of a replica. A replica is complete where all its shards have one version."""

    version: Version
    replica: tuple[int, int]  # its name
    shard: int
    shards: int


@dataclass(frozen=True)
class Status:
    is_warm: bool = False
    attempt: int = 0  # the last one that it began
    outcome: Outcome | None = None  # set once it is out of that attempt, or has failed to warm up
    step: int = 0  # the last one finished
    phase: Phase = Phase.STARTING
    changes: int = 0  # of step or phase, so far
    collectives: int = 0
    step_seconds: float = 0  # a median of recent steps
    restored: tuple[int, str] | None = (
        None  # the step, and its source: replica, snapshot, checkpoint or start
    )
    first_step_began: float | None = None  # known once that step has ended
    last_step_ended: float | None = None
    start_seconds: float = 0  # from joining to the first step's beginning
    uses_steps: bool = False  # so it can save and leave after any step
    reports_checkpoints: bool = False  # so it can leave after the next one
    has_own_snapshot: bool = False  # so the one that it began from is no longer needed
    is_saving: bool = False
    last_save: LastSave | None = None
    holders: list[list[str]] | None = None  # the nodes with a copy of each shard
    store_bytes: int = 0  # of object store that a node needs for its snapshots
    replicas: int = 0  # in its attempt. With two or more, no snapshots are taken.
    held: tuple[HeldShard, ...] = ()  # also between attempts
    stack: str = ""  # of the training thread, once that has stood still for a while
