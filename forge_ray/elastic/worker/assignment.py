"""What a worker is told when it gets a rank. Needs no torch, since Ray Train's controller writes it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from forge_ray.checkpoint.catalog import LastSave, Source
from forge_ray.checkpoint.snapshot_store import Snapshot
from forge_ray.elastic.status import Version


class SnapshotStores(Protocol):
    @property
    def room(self) -> dict[str, float]:
        """Bytes, by node."""

    def source(self, snapshot: Snapshot, own_node: str) -> Source: ...

    def clear(self, node: str, attempt: int) -> None: ...

    def replicator(self, index: int, is_aborted: Callable[[], bool]) -> Callable[..., bool]: ...


@dataclass(frozen=True)
class RankAssignment:
    attempt: int
    node_by_rank: list[str]
    store_address: tuple[str, int]
    stores: SnapshotStores
    snapshot: Snapshot | None
    last_save: LastSave
    check_gpus: bool
    reported_step: int | None = None  # of the last checkpoint that the function itself has reported
    secret: bytes = b""  # known only to the group
    replica: Version | None = None
    rank: int = 0

    @property
    def world_size(self) -> int:
        return len(self.node_by_rank)
