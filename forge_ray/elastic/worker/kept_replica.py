"""What a worker keeps of its replica from one attempt to the next: the model, its shard, and their group."""

import gc
import threading
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

import torch.distributed as dist

from forge_ray.checkpoint.catalog import Entry, Receipt, shard_name
from forge_ray.checkpoint.shard_file import ShardFile
from forge_ray.checkpoint.state import Shard, State
from forge_ray.elastic.status import HeldShard, Version
from forge_ray.elastic.worker.process_group import ProcessGroup

Name = tuple[int, int]  # of a replica: the attempt in which it was made, and its first rank then


class Model(Protocol):
    def state(self) -> State: ...

    def close(self) -> None: ...


class Place(NamedTuple):
    replica: Name
    shard: int
    shards: int


@dataclass
class _Shard:
    replica: Name
    state: State
    version: Version | None = None  # None while it is being written, or cannot be trusted

    @property
    def place(self) -> Place:
        return Place(self.replica, self.state.index, self.state.count)

    def describe(self) -> HeldShard | None:
        version = self.version
        return version and HeldShard(version, *self.place)


class KeptReplica:
    """Other threads may call `held`, `save`, `abort` and `collectives_entered`."""

    def __init__(self) -> None:
        self._model: Model | None = None
        self._kind: object = None
        self._shard: _Shard | None = None
        self._earlier: _Shard | None = None  # of a replica that was taken apart, until the next update
        self._group: ProcessGroup | None = None
        self._store: dist.Store | None = None
        self._server: dist.Store | None = None
        self._lock = threading.Lock()  # held to free or to copy a shard

    # Its state.

    @property
    def model(self) -> Model:
        assert self._model
        return self._model

    @property
    def state(self) -> State:
        assert self._shard
        return self._shard.state

    @property
    def has_version(self) -> bool:
        return bool(self._shard and self._shard.version)

    def held(self) -> tuple[HeldShard, ...]:
        return tuple(held for each in (self._shard, self._earlier) if each and (held := each.describe()))

    def find(self, held: HeldShard) -> State | None:
        shards = (self._shard, self._earlier)
        return next((each.state for each in shards if each and each.describe() == held), None)

    def working_place(self, kind: object) -> Place | None:
        """None unless the model is of this kind, and can go on in its group."""
        return self._shard.place if self._shard and self._kind == kind and self.has_sound_group else None

    def save(self, held: HeldShard, entry: Entry) -> Receipt:
        """Write its shard of a checkpoint, while the worker is in no group."""
        with self._lock:
            if state := self.find(held):
                (file := ShardFile(state)).capture()
            if not (state and self.find(held)):
                raise ConnectionAbortedError("the replica has moved on")
        data, receipt = file.seal()
        entry.folder.write(shard_name(held.shard), data.data)
        return receipt

    def keep_model(self, model: Model, kind: object, name: Name) -> None:
        self._model, self._kind, self._shard = model, kind, _Shard(name, model.state())

    def set_version(self, version: Version | None) -> None:
        assert self._shard
        self._shard.version = version

    def forget_earlier(self) -> None:
        self._earlier = None

    def take_apart(self, keep: HeldShard | None = None) -> None:
        """Frees the model and its group. If its shard is the one to `keep`, that moves to host memory."""
        with self._lock:
            if keep and self._shard and self._shard.describe() == keep:
                self._earlier = replace(self._shard, state=_on_host(self._shard.state))
            model, self._model, self._shard = self._model, None, None
            self.leave_group()
            if model:
                model.close()
        gc.collect()

    # Its group.

    @property
    def has_sound_group(self) -> bool:
        return bool((group := self._group) and not group.aborted.is_set())

    @property
    def has_network_error(self) -> bool:
        return bool((group := self._group) and group.has_network_error)

    def keep_group(self, group: ProcessGroup, server: dist.Store | None = None) -> None:
        """Call before joining it, so that `abort` reaches it. Its first rank has the rendezvous' `server`."""
        self._group, self._server = group, server

    def store(self) -> dist.Store:
        """For what the group's ranks must agree on."""
        assert self._group
        self._store = self._store or self._group.store("gates")
        return self._store

    def collectives_entered(self) -> int:
        return group.collectives_entered() if (group := self._group) else 0

    def abort(self) -> None:
        if group := self._group:
            group.abort()

    def leave_group(self) -> None:
        group, self._group, self._store, self._server = self._group, None, None, None
        if group:
            group.leave()


def _on_host(state: State) -> State:
    return replace(
        state, tensors={name: Shard(each.local.cpu(), each.shape) for name, each in state.tensors.items()}
    )
