"""The controller's whole interface: its settings, the events that it takes and the actions that it gives."""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from forge_ray.checkpoint.catalog import LastSave
from forge_ray.checkpoint.snapshot_store import Inventory, Snapshot
from forge_ray.elastic.status import Failure, HeldShard, Machine, Status, Version
from forge_ray.errors import ForgeError


@dataclass(frozen=True)
class Settings:
    min_workers: int
    max_workers: int
    head_node: str
    asks_for_all: bool = True  # or only for a few more workers than have come
    wait_seconds: float = 1800
    hold_seconds: float = 90  # too few workers are held this long, and then left to other jobs
    errors_allowed: float = 1  # at one point of the run
    exclude: list[str] = field(default_factory=list)
    snapshots: bool = True
    check_gpus: bool = False
    lowest_tier: int = 0
    is_first_submission: bool = True


class Tier(NamedTuple):
    """Workers of different tiers never share a group. A run takes the highest that can carry it, for good."""

    level: int = 0
    why_idle: str = ""
    why_left_out: str = ""


# Events. Workers are numbered by whoever starts them, and no number is used twice.


class WorkerArrived(NamedTuple):
    worker: int
    machine: Machine
    tier: Tier = Tier()
    refusal: ForgeError | None = None  # why the job cannot run there


class WorkerHeard(NamedTuple):
    worker: int
    status: Status


class WorkerDied(NamedTuple):
    """Also of one that never arrived."""

    worker: int
    reason: str = ""  # empty if it went with its node


class NodeHeard(NamedTuple):
    """From the node's snapshot actor."""

    node: str
    inventory: Inventory
    fenced: int  # its store takes nothing more from attempts up to this one
    stopped_pids: frozenset[int] = frozenset()


class NodeUnreachable(NamedTuple):
    """It has taken no connection from the head since then. A node that is only busy or paused takes them."""

    node: str
    since: float


class NodeDied(NamedTuple):
    node: str


class Draining(NamedTuple):
    deadlines: dict[str, float]  # by node: the Unix time at which it goes, or infinity


class LinksProbed(NamedTuple):
    probe: int
    node: str
    unreachable: frozenset[str]


class StartFailed(NamedTuple):
    """The group never got as far as its training function."""

    attempt: int
    failure: Failure


class SaveEnded(NamedTuple):
    step: int
    error: str | None = None


class StorageFenced(NamedTuple):
    attempt: int


class Straggling(NamedTuple):
    """The metrics hub's finding, every few seconds while it holds."""

    attempt: int
    rank: int
    ratio: float


class Requested(NamedTuple):
    what: Literal["stop", "regroup"]


Event = (
    WorkerArrived
    | WorkerHeard
    | WorkerDied
    | NodeHeard
    | NodeUnreachable
    | NodeDied
    | Draining
    | LinksProbed
    | StartFailed
    | SaveEnded
    | StorageFenced
    | Straggling
    | Requested
)


# Actions. A message to a worker or a node may be lost, so the controller repeats it until it sees the effect.


class RequestWorkers(NamedTuple):
    """Keep this many waiting for room. With `gang`, the first min_workers come all or nothing."""

    number: int
    gang: bool


class WarmUp(NamedTuple):
    worker: int


class ReleaseWorker(NamedTuple):
    worker: int


class WatchNode(NamedTuple):
    """Start its snapshot actor."""

    machine: Machine


class ReleaseNode(NamedTuple):
    """End its snapshot actor, with all that it holds."""

    node: str


class AvoidNode(NamedTuple):
    node: str


class StartGroup(NamedTuple):
    attempt: int
    workers: list[int]  # by rank
    snapshot: Snapshot | None  # None: the newest checkpoint
    last_save: LastSave
    check_gpus: bool
    replica: Version | None = None  # which these workers hold completely. It comes before the snapshot.


class AskToLeave(NamedTuple):
    """After the next step, with its state in a snapshot or, if `durably`, in a checkpoint."""

    worker: int
    attempt: int
    durably: bool


class Abort(NamedTuple):
    """A replica finishes its own rows of the step first, unless one of its ranks is lost or has failed."""

    worker: int
    attempt: int
    lost: frozenset[int] = frozenset()


class EndGroup(NamedTuple):
    attempt: int
    lost: dict[int, str]  # what became of these ranks
    finished: bool


class FenceStores(NamedTuple):
    attempt: int
    nodes: list[str]


class FenceStorage(NamedTuple):
    """Attempts up to this one may commit no checkpoint. Tried until it is done."""

    attempt: int


class ProbeLinks(NamedTuple):
    probe: int
    nodes: list[str]


class SaveSnapshot(NamedTuple):
    snapshot: Snapshot


class SaveReplica(NamedTuple):
    """Its workers write a checkpoint. Answered by SaveEnded."""

    shards: list[tuple[int, HeldShard]]  # each with its worker


class WriteOffences(NamedTuple):
    offences: list[dict[str, Any]]


class Log(NamedTuple):
    kind: str
    message: str
    fields: dict[str, Any]


class Finish(NamedTuple):
    ending: Literal["finished", "stopped"] | ForgeError


Action = (
    RequestWorkers
    | WarmUp
    | ReleaseWorker
    | WatchNode
    | ReleaseNode
    | AvoidNode
    | StartGroup
    | AskToLeave
    | Abort
    | EndGroup
    | FenceStores
    | FenceStorage
    | ProbeLinks
    | SaveSnapshot
    | SaveReplica
    | WriteOffences
    | Log
    | Finish
)
