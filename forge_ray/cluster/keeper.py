"""One actor per node holds snapshot shards, so that they outlive the workers that made them."""

import threading
import time
from collections.abc import Collection
from typing import Any

import numpy as np
import ray
from ray.exceptions import RayError

from forge_ray.checkpoint.catalog import Damaged, Entry, Receipt, Source, shard_name
from forge_ray.checkpoint.snapshot_store import (
    Generation,
    Inventory,
    SnapshotStore,
    Snapshot,
    newest_complete,
)
from forge_ray.cluster.nodes import on_node
from forge_ray.runs import Submission

# The rest of the object store is left for shards on their way to a loading worker.
STORE_SHARE = 0.85
ANSWER_SECONDS = 5.0
BRIEF_SECONDS = 0.5
SLOWEST_BYTES_PER_SECOND = 20e6


def _transfer_seconds(size: int) -> float:
    return 2 * ANSWER_SECONDS + size / SLOWEST_BYTES_PER_SECOND


class SnapshotKeeper(SnapshotStore):
    def fetch(self, generation: Generation, index: int, boxed: list[ray.ObjectRef], receipt: Receipt) -> None:
        # The array pins this node's copy in the object store, also after its owner has died.
        self.put(generation, index, ray.get(boxed[0], timeout=_transfer_seconds(receipt.bytes)), receipt)

    def write(self, generation: Generation, index: int, receipt: Receipt, entry: Entry) -> None:
        entry.folder.write(shard_name(index), self.read(generation, index, 0, receipt.bytes).data)

    def ping(self) -> None:
        pass


_KEEPER = ray.remote(num_cpus=0, max_restarts=-1, max_concurrency=64, enable_task_events=False)(
    SnapshotKeeper
)


class Keepers:
    """The supervisor's side."""

    def __init__(self) -> None:
        self.actors: dict[str, Any] = {}
        self.room: dict[str, float] = {}
        self._started: dict[str, ray.ObjectRef] = {}

    def ensure(self, node_id: str, object_store_bytes: float) -> None:
        if node_id not in self.actors:
            self.actors[node_id] = actor = _KEEPER.options(**on_node(node_id)).remote()
            self.room[node_id] = STORE_SHARE * object_store_bytes
            self._started[node_id] = actor.ping.remote()

    def has_started(self, node_id: str) -> bool:
        return bool(ray.wait([self._started[node_id]], timeout=0)[0])

    def retain(self, node_ids: Collection[str]) -> None:
        """A keeper keeps the autoscaler from removing its node, so it goes once it is not needed."""
        for node_id in self.actors.keys() - set(node_ids):
            ray.kill(self.actors.pop(node_id))
            del self.room[node_id], self._started[node_id]

    def survey(self, ended_attempt: int, healthy_nodes: set[str]) -> tuple[Snapshot | None, set[str]]:
        """The newest whole snapshot, and the nodes that answered."""
        asked = {actor.inventory.remote(ended_attempt): node for node, actor in self.actors.items()}
        inventories: dict[str, Inventory] = {}
        began = time.monotonic()
        while asked and (waited := time.monotonic() - began) < ANSWER_SECONDS:
            if (
                waited > BRIEF_SECONDS
                and healthy_nodes.isdisjoint(asked.values())
                and newest_complete(inventories)
            ):
                break
            for answer in ray.wait(list(asked), timeout=0.05)[0]:
                node = asked.pop(answer)
                try:
                    inventories[node] = ray.get(answer)
                except RayError:
                    continue
        return newest_complete(inventories), set(inventories)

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


def deposit(
    keepers: list[Any],
    index: int,
    aborted: threading.Event,
    new: Generation,
    whole: Generation | None,
    data: np.ndarray,
    receipt: Receipt,
) -> bool:
    """A worker's side: true once all `keepers` hold its shard."""
    deadline = time.monotonic() + _transfer_seconds(receipt.bytes)

    def all_done(calls: list[ray.ObjectRef]) -> bool:
        while ray.wait(calls, num_returns=len(calls), timeout=0.1)[1]:
            if aborted.is_set() or time.monotonic() > deadline:
                return False
        ray.get(calls)
        return True

    try:
        if not all_done([keeper.make_room.remote(new, whole) for keeper in keepers]):
            return False
        boxed = [ray.put(data)]
        return all_done([keeper.fetch.remote(new, index, boxed, receipt) for keeper in keepers])
    except RayError:
        return False


def source(snapshot: Snapshot, keepers: dict[str, Any], own_node: str) -> Source:
    silent: set[str] = set()

    def read(index: int, offset: int, length: int) -> np.ndarray:
        for node in sorted(set(snapshot.holders[index]) - silent, key=lambda node: node != own_node):
            try:
                call = keepers[node].read.remote(snapshot.generation, index, offset, length)
                return ray.get(call, timeout=_transfer_seconds(length))
            except RayError:
                silent.add(node)
        raise Damaged(f"no node that holds shard {index} answers")

    return Source(snapshot.receipts, read)
