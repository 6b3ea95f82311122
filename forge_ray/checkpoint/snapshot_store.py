"""Snapshots as the nodes hold them: what each keeps, and which one is complete. Needs no torch."""

from __future__ import annotations

import threading
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from forge_ray.checkpoint.catalog import Receipt

if TYPE_CHECKING:
    import numpy as np

# The rest of a node's object store is left for shards on their way to a loading worker.
STORE_SHARE = 0.85


class Generation(NamedTuple):
    attempt: int
    step: int
    shards: int


Inventory = dict[tuple[Generation, int], Receipt]


@dataclass(frozen=True)
class Snapshot:
    """A generation of which every shard survives somewhere."""

    generation: Generation
    receipts: list[Receipt]
    holders: list[list[str]]  # node ids, by shard


class SnapshotStore:
    """One node's shards: of the last complete generation, and of the one being written."""

    def __init__(self) -> None:
        self._shards: dict[tuple[Generation, int], tuple[np.ndarray, Receipt]] = {}
        self._first_live_attempt = 0
        self._lock = threading.Lock()

    def make_room(self, new: Generation, complete: Generation | None) -> None:
        with self._lock:
            if new.attempt >= self._first_live_attempt:
                self._shards = {
                    key: shard for key, shard in self._shards.items() if key[0] == complete or key[0] >= new
                }

    def put(self, generation: Generation, index: int, data: np.ndarray, receipt: Receipt) -> None:
        with self._lock:
            if generation.attempt >= self._first_live_attempt:
                self._shards[generation, index] = (data, receipt)

    def read(self, generation: Generation, index: int, offset: int, length: int) -> np.ndarray:
        return self._shards[generation, index][0][offset : offset + length]

    def inventory(self, ended_attempt: int) -> Inventory:
        """What is here. It stays: a late call from an attempt that has ended changes nothing."""
        with self._lock:
            self._first_live_attempt = max(self._first_live_attempt, ended_attempt + 1)
            return {key: receipt for key, (_, receipt) in self._shards.items()}


def newest_complete(inventories: Mapping[str, Inventory]) -> Snapshot | None:
    holders: dict[Generation, dict[int, list[str]]] = defaultdict(lambda: defaultdict(list))
    for node, inventory in inventories.items():
        for generation, index in inventory:
            holders[generation][index].append(node)
    complete = [generation for generation, shards in holders.items() if len(shards) == generation.shards]
    if not complete:
        return None
    newest = max(complete)
    nodes = [holders[newest][index] for index in range(newest.shards)]
    return Snapshot(newest, [inventories[held[0]][newest, index] for index, held in enumerate(nodes)], nodes)


def placement(
    node_by_rank: Sequence[str], room: Mapping[str, float], shard_bytes: int, shards: int | None = None
) -> list[list[str]]:
    """The nodes that hold each shard: its own, and the next that has room. Empty if they do not fit.

    The first ranks have a shard each, and by default all of them do.
    """
    nodes, homes = list(dict.fromkeys(node_by_rank)), node_by_rank[:shards]
    position, own = {node: at for at, node in enumerate(nodes)}, Counter(homes)
    need = 2 * shard_bytes  # two generations
    left = {node: room[node] - need * own[node] for node in nodes}
    if min(left.values()) < 0:
        return []
    holders = []
    for home in homes:
        others = (nodes[(position[home] + offset) % len(nodes)] for offset in range(1, len(nodes)))
        second = next((node for node in others if left[node] >= need), None)
        if second:
            left[second] -= need
        holders.append([home, second] if second else [home])
    return holders
