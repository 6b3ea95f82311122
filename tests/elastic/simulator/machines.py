"""Hosts, their processes and the network between them."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from forge_ray.checkpoint.snapshot_store import Generation, SnapshotStore
from forge_ray.elastic.status import HeldShard, Status

NEVER = math.inf


@dataclass(eq=False)
class Host:
    id: str
    devices: list = field(default_factory=list)
    store: "Store | None" = None
    is_watched: bool = False
    is_off: bool = False
    refuses: bool = False  # off, but for its kernel
    pauses: int = 0
    is_cut: bool = False  # from the head
    is_given_up: bool = False  # by Ray, for good
    is_draining: bool = False
    deadline: float = 0  # of its drain
    is_avoided: bool = False
    dark_since: float | None = None
    tier: int = 0

    @property
    def runs(self):
        return not (self.is_off or self.pauses)

    @property
    def workers(self):
        return [device.worker for device in self.devices if device.worker]


@dataclass(eq=False)
class Device:
    name: str  # as the controller knows it: on CPUs, the host's
    host: Host
    worker: "Process | None" = None
    flaw: str | None = None  # "crashes" or "slow"


class Actor:
    def __init__(self, host):
        self.host = host
        self.is_dead = self.is_frozen = False
        self.awake_at = 0  # its connection to the head, after a cut
        self.mail = []  # on its way: when it was sent, whether it can be lost, and the call

    @property
    def runs(self):
        return not (self.is_dead or self.is_frozen) and self.host.runs

    def is_heard(self, now):
        return self.host.dark_since is None and now >= self.awake_at and not (self.is_dead or self.is_frozen)


class Store(Actor):
    def __init__(self, host):
        super().__init__(host)
        self.shards, self.fenced, self.inventory = SnapshotStore(), 0, {}
        self.last_heard, self.told = -NEVER, {}

    def take(self, generation, complete, indices, receipt):
        self.shards.make_room(generation, complete)
        for index in indices:
            self.shards.put(generation, index, None, receipt)
        self.inventory = self.shards.inventory(self.fenced)
        return generation.attempt > self.fenced

    def clear(self, attempt):
        self.shards.make_room(Generation(attempt, 0, 0), None)
        self.inventory = self.shards.inventory(self.fenced)

    def fence(self, attempt):
        self.fenced = max(self.fenced, attempt)
        self.inventory = self.shards.inventory(self.fenced)


class Process(Actor):
    def __init__(self, number, device):
        super().__init__(device.host)
        self.id, self.device = number, device
        self.status = Status()  # while it is in no group
        self.run = None
        self.has_arrived = self.is_warming = self.is_hung = self.is_slow = self.is_released = False
        self.place = self.version = (
            None  # of its shard: the replica's name, its index, and how many there are
        )
        self.earlier = None  # a shard of a replica that was taken apart
        self.held, self.is_intact = (), False  # whether its replica's own group works
        self.last_heard = self.frozen_since = -NEVER

    def hold(self, version):
        self.version = version
        self.held = tuple(filter(None, [version and HeldShard(version, *self.place), self.earlier]))


class Cut(NamedTuple):
    one: frozenset
    other: frozenset
    is_one_way: bool = False  # only `one` fails to connect, but no conversation works


class Network:
    def __init__(self):
        self.cuts = []

    def cannot_dial(self, host):
        return [cut.other for cut in self.cuts if host in cut.one] + [
            cut.one for cut in self.cuts if host in cut.other and not cut.is_one_way
        ]

    def can_talk(self, one, other):
        return not any((one in a and other in b) or (one in b and other in a) for a, b, _ in self.cuts)

    def splits(self, hosts):
        return any(not (a.isdisjoint(hosts) or b.isdisjoint(hosts)) for a, b, _ in self.cuts)

    def largest_set(self, weights):
        """The weight of the heaviest set of hosts that can all talk. It leaves out a side of each cut."""
        sets = [set(weights)]
        for a, b, _ in self.cuts:
            sets = [hosts - side for hosts in sets for side in (a, b)]
        return max(sum(weights[host] for host in hosts) for hosts in sets)
