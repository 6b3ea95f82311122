"""The complete copies of the run's state in memory: replicas on workers, and snapshots on nodes."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from forge_ray.checkpoint.snapshot_store import Generation, Snapshot, newest_complete
from forge_ray.elastic.liveness import Node, Worker
from forge_ray.elastic.status import HeldShard, Version


class Replica(NamedTuple):
    """While its workers train, their last words may be of different steps. The oldest counts."""

    version: Version
    shards: list[tuple[Worker, HeldShard]]

    @property
    def is_at_rest(self) -> bool:
        return all(held.version == self.version for _, held in self.shards)


Copy = Replica | Snapshot


def step_of(copy: Copy) -> int:
    return copy.version.step if isinstance(copy, Replica) else copy.generation.step


def replicas_on(workers: Iterable[Worker]) -> list[Replica]:
    by_name: defaultdict[tuple[int, int], list[tuple[Worker, HeldShard]]] = defaultdict(list)
    for worker in workers:
        for held in worker.held:
            by_name[held.replica].append((worker, held))
    return [
        Replica(min(held.version for _, held in shards), sorted(shards, key=lambda each: each[1].shard))
        for shards in by_name.values()
        if len(shards) == shards[0][1].shards
    ]


class Branch(NamedTuple):
    """The last attempt that made a step, and the step that it began from."""

    attempt: int = 0
    step: int = 0

    def includes(self, version: Version | Generation) -> bool:
        """Not what an earlier attempt made beyond the step that the run has gone back to."""
        return version.attempt >= self.attempt or version.step <= self.step

    def replicas(self, workers: Iterable[Worker]) -> list[Replica]:
        return [replica for replica in replicas_on(workers) if self.includes(replica.version)]

    def snapshot(self, nodes: Iterable[Node]) -> Snapshot | None:
        return newest_complete(
            {
                node.id: {key: receipt for key, receipt in node.inventory.items() if self.includes(key[0])}
                for node in nodes
                if node.inventory
            }
        )
