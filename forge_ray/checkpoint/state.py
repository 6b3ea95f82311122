"""Training state as one rank holds it."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    import torch

    from forge_ray.checkpoint.reader import Reader


@dataclass(frozen=True)
class Shard:
    """A live view of `shard_rows(shape[0], index, count)` of a tensor. Loading writes into it.

    A tensor of no dimensions is whole on every rank.
    """

    local: torch.Tensor
    shape: tuple[int, ...]


@dataclass(frozen=True)
class State:
    """Keys are `model/<parameter>` and `optimizer/...`. This rank is shard `index` of `count`."""

    tensors: dict[str, Shard]
    index: int
    count: int


class Checkpointable(Protocol):
    """What a training loop has saved and restored. Neither method may use a collective."""

    def state(self) -> State:
        """Asked for again at each save. `index` and `count` stay the same, but tensors may come and go."""

    def load(self, reader: Reader) -> None:
        """May be called again with older state, after a reader has raised `Damaged` part of the way."""


def shard_rows(rows: int, index: int, count: int) -> range:
    """The rows that FSDP gives a shard: equal chunks, rounded up, so the last ones may be empty."""
    chunk = -(-rows // count)
    return range(min(rows, index * chunk), min(rows, (index + 1) * chunk))


def largest_shard_bytes(state: State) -> int:
    return sum(
        shard.local.itemsize * math.prod(shard.shape[1:]) * len(shard_rows(shard.shape[0], 0, state.count))
        for shard in state.tensors.values()
        if shard.shape
    )
