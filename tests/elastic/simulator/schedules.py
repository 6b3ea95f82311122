"""What a seed stands for: a cluster, a job, and the faults that strike them."""

import random
from dataclasses import dataclass
from typing import NamedTuple

# How often each is drawn. faults.py has a function for each.
FAULTS = {
    "crash": 8,
    "crash_together": 2,
    "freeze": 5,
    "freeze_all": 3,
    "hang": 3,
    "kill_node": 5,
    "vanish": 6,
    "pause": 6,
    "kill_store": 3,
    "freeze_store": 1,
    "drain": 6,
    "join": 7,
    "partition": 6,
    "one_way_link": 5,
    "cut_from_head": 6,
    "head_blip": 7,
    "flicker": 4,
    "storage_outage": 6,
    "kill_train_controller": 2,
    "bad_device": 3,
    "slow_device": 0.3,
    "stop": 1.5,
    "bug": 1,
    "drain_head": 0.5,
}
# The share of schedules, and their fewest and most nodes.
SIZES = [(0.78, 1, 4), (0.2, 5, 10), (0.02, 11, 40)]
LARGEST = 1024


class Fault(NamedTuple):
    delay: float  # after the one before
    kind: str
    seconds: float | None = None  # that it lasts, if that is not left to chance


@dataclass(frozen=True)
class Schedule:
    seed: int
    nodes: int
    per_node: int
    min_workers: int
    max_workers: int
    faults: tuple[Fault, ...]
    on_head: int = 0  # workers
    has_gpus: bool = True
    function: str = "trainer"  # or a user's: with "steps", or "plain"
    step_seconds: float = 0.5
    snapshot_seconds: float = 3
    checkpoint_seconds: float = 60
    stretch_seconds: float = 0  # for which rank 0 of a user's function works alone, once
    slow_leavers: float = 0  # their share
    peers_notice: bool = True  # that a rank has closed its connections
    asks_for_all: bool = True
    replica_nodes: int = 0  # that a replica of our trainer spans. With 0 there are only snapshots.
    ray_bears: float = 30  # seconds of silence, at least

    @property
    def workers(self):
        return self.nodes * self.per_node + self.on_head

    def has_only(self, *kinds):
        return all(fault.kind in kinds for fault in self.faults)


def draw(seed):
    rng = random.Random(seed)
    per_node = rng.choice([1, 1, 1, 1, 2, 2, 2, 3, 4, rng.randint(5, 8)])
    _, fewest, most = rng.choices(SIZES, [share for share, *_ in SIZES])[0]
    nodes, on_head = rng.randint(fewest, most), rng.choice([0, 0, 0, 1])
    step_seconds = rng.choices([0.05, 0.3, 1, 4, 15, 60], [25, 30, 27, 12, 4, 2])[0]
    kinds = rng.choices(list(FAULTS), list(FAULTS.values()), k=rng.choice([1, 2, 3, 4, 5, 6]))
    if rng.random() < 0.25:
        kinds = kinds[:1] * len(kinds)
    if seed % 50 == 49:
        per_node = rng.choice([1, 2, 4, 8, 8, 8])
        nodes, on_head = (LARGEST if seed % 100 == 99 else LARGEST // 4) // per_node, 0
        step_seconds, kinds = min(step_seconds, 4), [kind for kind in kinds[:3] if kind != "slow_device"]
    total = nodes * per_node + on_head
    max_workers = rng.choice(
        [total, total + per_node, 10_000, max(1, total - per_node), rng.randint(1, total)]
    )
    most = min(total, max_workers)
    function = rng.choices(["trainer", "steps", "plain"], [7, 2, 1])[0]
    return Schedule(
        seed,
        nodes,
        per_node,
        min_workers=rng.choice([1, rng.randint(1, most), max(1, most // 2), most]),
        max_workers=max_workers,
        faults=tuple(Fault(rng.uniform(0, rng.choice([1, 6, 15, 30])), kind) for kind in kinds),
        on_head=on_head,
        has_gpus=rng.random() < 0.7,
        function=function,
        step_seconds=step_seconds,
        snapshot_seconds=rng.choice([2, 5, 12]) if total < 100 else 12,
        checkpoint_seconds=rng.choice([5, 15]) if function == "plain" else rng.choice([20, 60, 600]),
        stretch_seconds=rng.choice([0, 30, 90]) if function != "trainer" and total < 100 else 0,
        slow_leavers=rng.choice([0, 0, 0, 0.3]),
        peers_notice=rng.random() < 0.7,
        asks_for_all=max_workers < 10_000 or total > 40,
        replica_nodes=rng.choices([0, 1, 2], [15, 70, 15])[0] if function == "trainer" else 0,
        ray_bears=rng.choice([30, 60]),
    )


def scenario(nodes, per_node, min_workers, max_workers, *faults, **rest):
    """A schedule made by hand. Each fault is the fields of a `Fault`."""
    return Schedule(
        0, nodes, per_node, min_workers, max_workers, tuple(Fault(*each) for each in faults), **rest
    )
