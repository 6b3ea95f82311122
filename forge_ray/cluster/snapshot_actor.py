"""One actor on each node holds snapshot shards, so that they outlive the workers that made them.

It does no training, so it also answers for its node.
"""

from __future__ import annotations

import contextlib
import itertools
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import psutil
import ray
from ray.exceptions import RayError

from forge_ray.checkpoint.catalog import Damaged, Entry, Receipt, Source, shard_name
from forge_ray.checkpoint.snapshot_store import Generation, Snapshot, SnapshotStore
from forge_ray.cluster.nodes import Address, knock, on_node, own_id
from forge_ray.elastic.messages import NodeHeard
from forge_ray.runs import Submission

if TYPE_CHECKING:
    import numpy as np

TRANSFER_START_SECONDS = 10.0
SLOWEST_BYTES_PER_SECOND = 20e6


def _transfer_seconds(size: int) -> float:
    return TRANSFER_START_SECONDS + size / SLOWEST_BYTES_PER_SECOND


class SnapshotActor(SnapshotStore):
    def __init__(self) -> None:
        super().__init__()
        self._node, self._fenced = own_id(), 0
        self._order = itertools.count(time.time_ns())

    def heartbeat(self, wait: float, pids: list[int], fence: int) -> tuple[int, NodeHeard]:
        """Numbered, because answers can overtake each other."""
        time.sleep(wait)
        self._fenced = fenced = max(self._fenced, fence)
        stopped = frozenset(filter(_is_stopped, pids))
        return next(self._order), NodeHeard(self._node, self.inventory(fenced), fenced, stopped)

    def probe(self, addresses: Mapping[str, Address]) -> frozenset[str]:
        return frozenset(node for node, answer in knock(addresses).items() if answer == "none")

    def fetch(self, generation: Generation, index: int, boxed: list[ray.ObjectRef], receipt: Receipt) -> None:
        # The array pins this node's copy in the object store, also after its owner has died.
        self.put(generation, index, ray.get(boxed[0], timeout=_transfer_seconds(receipt.bytes)), receipt)

    def write(self, generation: Generation, index: int, receipt: Receipt, entry: Entry) -> None:
        entry.folder.write(shard_name(index), self.read(generation, index, 0, receipt.bytes).data)


def _is_stopped(pid: int) -> bool:
    with contextlib.suppress(psutil.Error):
        return psutil.Process(pid).status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
    return False


_ACTOR = ray.remote(num_cpus=0, max_restarts=-1, max_concurrency=64, enable_task_events=False)(SnapshotActor)


def start_snapshot_actor(node_id: str) -> Any:
    return _ACTOR.options(**on_node(node_id)).remote()


@dataclass(frozen=True)
class SnapshotActors:
    """The way to every node's store, for workers and for the driver."""

    actors: dict[str, Any]
    room: dict[str, float]  # bytes

    def source(self, snapshot: Snapshot, own_node: str) -> Source:
        silent: set[str] = set()

        def read(index: int, offset: int, length: int) -> np.ndarray:
            for node in sorted(set(snapshot.holders[index]) - silent, key=lambda node: node != own_node):
                try:
                    call = self.actors[node].read.remote(snapshot.generation, index, offset, length)
                    return ray.get(call, timeout=_transfer_seconds(length))
                except RayError:
                    silent.add(node)
            raise Damaged(f"no node that holds shard {index} answers")

        return Source(snapshot.receipts, read)

    def clear(self, node: str, attempt: int) -> None:
        """Free what earlier attempts have left there. Does not wait."""
        self.actors[node].make_room.remote(Generation(attempt, 0, 0), None)

    def replicator(self, index: int, is_aborted: Callable[[], bool]) -> Callable[..., bool]:
        return partial(self._replicate, index, is_aborted)

    def save(self, snapshot: Snapshot, submission: Submission) -> None:
        """Make a checkpoint of a snapshot, with no worker."""
        generation = snapshot.generation
        entry = Entry.new(submission, generation.attempt, generation.step)
        writes = [
            self.actors[holders[0]].write.remote(generation, index, snapshot.receipts[index], entry)
            for index, holders in enumerate(snapshot.holders)
        ]
        ray.get(writes, timeout=_transfer_seconds(sum(receipt.bytes for receipt in snapshot.receipts)))
        entry.commit(submission, snapshot.receipts)

    def _replicate(
        self,
        index: int,
        is_aborted: Callable[[], bool],
        nodes: list[str],
        new: Generation,
        complete: Generation | None,
        data: np.ndarray,
        receipt: Receipt,
    ) -> bool:
        deadline = time.monotonic() + _transfer_seconds(receipt.bytes)
        actors = [self.actors[node] for node in nodes]

        def all_done(calls: list[ray.ObjectRef]) -> bool:
            while ray.wait(calls, num_returns=len(calls), timeout=0.1)[1]:
                if is_aborted() or time.monotonic() > deadline:
                    return False
            ray.get(calls)
            return True

        try:
            if not all_done([actor.make_room.remote(new, complete) for actor in actors]):
                return False
            boxed = [ray.put(data)]
            return all_done([actor.fetch.remote(new, index, boxed, receipt) for actor in actors])
        except RayError:
            return False
