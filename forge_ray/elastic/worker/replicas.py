"""Copies of the state on several nodes, which outlive a regroup.

A replica is a few neighbouring ranks that share one copy. They have a process group of their own, which a
fault elsewhere leaves alone. Only the links between replicas belong to the attempt.
"""

from __future__ import annotations

import contextlib
import gc
import threading
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple, Protocol

import torch
import torch.distributed as dist

from forge_ray.checkpoint.catalog import Entry, Receipt, shard_name
from forge_ray.checkpoint.shard_file import ShardFile
from forge_ray.checkpoint.state import Shard, State, shard_rows
from forge_ray.elastic.status import HeldShard, Version
from forge_ray.elastic.worker.control import Control
from forge_ray.elastic.worker.gpu_check import check_gpus
from forge_ray.elastic.worker.peer_copy import copy_state
from forge_ray.elastic.worker.process_group import LinkError, Links, ProcessGroup, open_store

if TYPE_CHECKING:
    from forge_ray.elastic.worker.attempt import Attempt

Name = tuple[int, int]  # of a replica: the attempt in which it was made, and its first rank then


class Model(Protocol):
    def state(self) -> State: ...

    def close(self) -> None: ...


@dataclass
class _Shard:
    replica: Name
    state: State
    version: Version | None = None  # None while it is being written, or cannot be trusted

    def describe(self) -> HeldShard | None:
        version = self.version
        return version and HeldShard(version, self.replica, self.state.index, self.state.count)


class KeptReplica:
    """What a worker keeps of its replica from one attempt to the next."""

    def __init__(self) -> None:
        self.model: Model | None = None
        self.kind: object = None
        self.shard: _Shard | None = None
        self.earlier: _Shard | None = None  # of a replica that was taken apart, until its state is safe
        self.group: ProcessGroup | None = None  # None once it is broken
        self.store: dist.Store | None = None
        self.server: object = None
        self.lock = threading.Lock()  # held to free or to copy a shard

    @property
    def has_network_error(self) -> bool:
        return bool(self.group and self.group.has_network_error)

    def held(self) -> tuple[HeldShard, ...]:
        return tuple(held for each in (self.shard, self.earlier) if each and (held := each.describe()))

    def find(self, held: HeldShard) -> State | None:
        return next(
            (each.state for each in (self.shard, self.earlier) if each and each.describe() == held), None
        )

    def save(self, held: HeldShard, entry: Entry) -> Receipt:
        """Write its shard of a checkpoint, while the worker is in no group."""
        with self.lock:
            if state := self.find(held):
                (file := ShardFile(state)).capture()
            if not self.find(held):
                raise ConnectionAbortedError("the replica has moved on")
        data, receipt = file.seal()
        entry.folder.write(shard_name(held.shard), data.data)
        return receipt

    def leave_group(self) -> None:
        group, self.group, self.store, self.server = self.group, None, None, None
        if group:
            group.leave()

    def take_apart(self, keep: Version | None) -> None:
        """Frees the model. A shard of version `keep` moves to host memory first."""
        with self.lock:
            if (shard := self.shard) and keep and shard.version == keep:
                tensors = {
                    name: Shard(each.local.cpu(), each.shape) for name, each in shard.state.tensors.items()
                }
                self.earlier = replace(shard, state=replace(shard.state, tensors=tensors))
            model, self.model, self.shard = self.model, None, None
            del shard
            self.leave_group()
            if model:
                model.close()
        gc.collect()


class _Offer(NamedTuple):
    held: list[HeldShard]
    intact: tuple[Name, int, int] | None  # its working replica, with its index and the number of shards


class Replicas:
    """The replicas of one attempt, as one rank sees them. Making it brings all to the newest state."""

    def __init__(
        self, attempt: Attempt, layout: Sequence[range], build: Callable[[], Model], kind: object
    ) -> None:
        """A model that was built for another `kind` is not kept."""
        self._attempt, self._given, self._kept = attempt, attempt.assignment, attempt.context.replica
        self.layout, self.is_lone = layout, len(layout) == 1
        self.own = next(ranks for ranks in layout if self._given.rank in ranks)
        self._is_fragile = False  # if so, any abort takes the replica's own group with it
        self._is_broken = False
        self._gate: Control | None = None
        self._sections = self._collectives_before = 0
        attempt.use_replicas(self)
        attempt.cleanup.callback(self._close)

        version = self._given.replica
        if self._kept.kind != kind:
            self._kept.leave_group()
        self._kept.kind = kind
        offers = self._gather_offers()
        kept = [ranks for ranks in layout if _is_kept(ranks, offers) and not self._given.check_gpus]
        current = [
            ranks for ranks in kept if all(_has(offers[rank], version, offers[rank].intact) for rank in ranks)
        ]
        self.is_current = self.own in current  # so this rank's model is as the last attempt left it
        self._is_fragile = self.is_lone or self.own not in kept
        if self.own not in kept:
            self._kept.take_apart(keep=None if current else version)
        if self._given.check_gpus:
            self._check_gpus()
        if len(kept) < len(layout):
            self._make_group(is_needed=self.own not in kept, build=build)
        assert self._kept.model
        assert self._kept.store
        self.model = self._kept.model
        if not self.is_lone:
            self._gate = Control(
                dist.PrefixStore(f"gate/{self._given.attempt}", self._kept.store), len(self.own)
            )
            self._is_fragile = False
        is_behind = version and len(current) < len(layout)
        self.links: Links | None = attempt.group.links() if is_behind or not self.is_lone else None
        if version and is_behind:
            self._catch_up(version, current, offers)
        elif not version:
            self._set_version(None)
        self.restored_step = version and version.step

    def hold(self, step: int) -> None:
        """Every replica has loaded this step by itself."""
        if not self.is_lone and self.restored_step is None:
            self._set_version(Version(self._given.attempt, step))

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """For work with the replica's collectives. All its ranks enter, or none, so none waits for ever."""
        self._next_section()
        if not all(self._meet(not self._attempt.group.aborted.is_set())):
            raise ConnectionAbortedError("a rank of this replica has left the group")
        with self._breaking_on_error():
            yield
        self._next_section()

    def commit(self, confirm: Callable[[], None]) -> None:
        """Returns if every rank of every replica has the step's true sums. Call once this one has them.

        An aborted collective can leave finite garbage, which only the rank that aborted knows of.
        """
        self._attempt.group.check()
        self._next_section()
        try:
            confirm()
        except Exception:
            if not any(self._meet(False)):  # another rank may have heard the answer before the abort
                raise
        else:
            self._meet(True)

    @contextlib.contextmanager
    def updating(self, step: int) -> Iterator[None]:
        """A lone replica commits nothing, so from its first update only snapshots can be trusted."""
        self._set_version(None)
        with self._breaking_on_error():
            yield
        if not self.is_lone:
            self._set_version(Version(self._given.attempt, step))
        self._kept.earlier = None

    def checkpoint_share(self, state: State) -> tuple[State, bool]:
        """This rank's shard of a checkpoint, and whether it is its turn to write that."""
        alike = [ranks for ranks in self.layout if len(ranks) == len(self.layout[0])]
        if self.own not in alike:
            return replace(state, index=0, count=len(alike) if len(alike[0]) == 1 else len(alike[0])), False
        turn = alike.index(self.own)
        if state.count > 1:
            return state, state.index % len(alike) == turn
        tensors = {}
        for name, (local, shape) in (
            (name, (each.local, each.shape)) for name, each in state.tensors.items()
        ):
            rows = shard_rows(shape[0], turn, len(alike)) if shape else None
            tensors[name] = Shard(local if rows is None else local[rows.start : rows.stop], shape)
        return State(tensors, turn, len(alike)), True

    def position(self) -> int:
        """In a hang, the others wait for the rank with the lowest. From any thread."""
        return (self._sections << 32) + max(0, self._collectives() - self._collectives_before)

    def abort(self, lost: Collection[int]) -> None:
        """From any thread. The replica goes on to the end of its step, unless one of its ranks is lost."""
        spans_nodes = len({self._given.node_by_rank[rank] for rank in self.own}) > 1
        # With nobody lost the cause may be a broken link, and that may lie within this replica.
        if self._is_fragile or any(rank in self.own for rank in lost) or (spans_nodes and not lost):
            self._is_broken = True
            if group := self._kept.group:
                group.abort()

    # Making them.

    def _gather_offers(self) -> dict[int, _Offer]:
        mine = self._kept
        shard = mine.shard if mine.group and not mine.group.aborted.is_set() else None
        intact = shard and (shard.replica, shard.state.index, shard.state.count)
        held = [(tuple(each.version), *each[1:]) for each in mine.held()]
        offers = {}
        for rank, shards, working in self._attempt.control.gather((self._given.rank, held, intact)):
            described = [
                HeldShard(Version(*version), tuple(name), *place) for version, name, *place in shards
            ]
            offers[rank] = _Offer(described, working and (tuple(working[0]), *working[1:]))
        return offers

    def _check_gpus(self) -> None:
        attempt, given = self._attempt, self._given
        self._kept.group = group = ProcessGroup(attempt.context.device, given.store_address, name="check")
        attempt.group.check()
        attempt.event(
            "notice", check_gpus(group, group.join(given.rank, given.world_size), attempt.context.device)
        )
        attempt.control.barrier()
        self._kept.leave_group()

    def _make_group(self, *, is_needed: bool, build: Callable[[], Model]) -> None:
        """Called on all ranks, of which those in a new replica then build their model."""
        attempt, mine, own = self._attempt, self._kept, self.own
        index, address = self._given.rank - own.start, None
        if is_needed and index == 0 and len(own) > 1:
            mine.server = server = open_store(attempt.context.address)
            address = (own.start, attempt.context.address, server.port)
        addresses = {each[0]: (each[1], each[2]) for each in attempt.control.gather(address) if each}
        if is_needed:
            mine.group = group = ProcessGroup(
                attempt.context.device, addresses.get(own.start), name="replica"
            )
            attempt.group.check()  # an abort may have come before there was a group to abort
            group.join(index, len(own))
            group.connect()
            mine.store = group.store("gates")
            with self._breaking_on_error():
                mine.model = model = build()
            mine.shard = _Shard((self._given.attempt, own.start), model.state())

    def _catch_up(self, version: Version, current: list[range], offers: dict[int, _Offer]) -> None:
        """Copies from the replicas that are up to date, or else from the pieces of one that was."""
        mine, rank = self._kept, self._given.rank
        assert self.links
        assert mine.shard
        sources: Sequence[Sequence[int]] = current
        given = mine.shard.state if self.own in current else None
        if not current:
            pieces: defaultdict[tuple[Name, int], dict[int, tuple[int, HeldShard]]] = defaultdict(dict)
            for holder, offer in sorted(offers.items()):
                for held in (each for each in offer.held if each.version == version):
                    pieces[held.replica, held.shards][held.shard] = (holder, held)
            complete = next((each for (_, count), each in pieces.items() if len(each) == count), None)
            if not complete:
                raise ConnectionAbortedError("no complete replica is left")
            sources = [[complete[index][0] for index in range(len(complete))]]
            given = next((mine.find(held) for holder, held in complete.values() if holder == rank), None)
        targets = [ranks for ranks in self.layout if ranks not in current]
        if self.own in targets and given is not mine.shard.state:
            self._set_version(None)
        copy_state(self.links, sources, given, targets, mine.shard.state)
        self._attempt.group.check()
        self._attempt.control.barrier()
        self._set_version(version)

    # Stepping and leaving.

    def _meet(self, value: bool) -> list[bool]:
        if not self._gate or len(self.own) == 1:
            return [value]
        with self._breaking_on_error():
            return self._gate.gather(value)

    @contextlib.contextmanager
    def _breaking_on_error(self) -> Iterator[None]:
        try:
            yield
            if not self._kept.group or self._kept.group.aborted.is_set():
                raise ConnectionAbortedError("the replica's own group was left")
        except LinkError:
            raise
        except BaseException:
            self._is_broken = True
            raise

    def _set_version(self, version: Version | None) -> None:
        assert self._kept.shard
        self._kept.shard.version = version

    def _next_section(self) -> None:
        self._collectives_before = self._collectives()
        self._sections += 1

    def _collectives(self) -> int:
        return group.collectives_entered() if (group := self._kept.group) else 0

    def _close(self) -> None:
        mine = self._kept
        self.__dict__.pop("model", None)
        self.links = None
        if self._gate and len(self.own) > 1:
            with contextlib.suppress(Exception):
                self._gate.post(False)  # for a rank that is on its way to the next section
        self._gate = None
        if self._is_broken:
            if mine.group:
                mine.group.abort()
            mine.leave_group()
        if not (mine.shard and mine.shard.version):
            mine.take_apart(keep=None)
        if self._attempt.context.device.type == "cuda":
            torch.cuda.empty_cache()


def _is_kept(ranks: range, offers: dict[int, _Offer]) -> bool:
    first = offers[ranks.start].intact
    return first is not None and all(
        offers[rank].intact == (first[0], index, len(ranks)) for index, rank in enumerate(ranks)
    )


def _has(offer: _Offer, version: Version | None, intact: tuple[Name, int, int] | None) -> bool:
    return bool(version and intact and HeldShard(version, *intact) in offer.held)
