"""Training state as one rank holds it."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch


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


def shard_rows(rows: int, index: int, count: int) -> range:
    """The rows that FSDP gives a shard: equal chunks, rounded up, so the last ones may be empty."""
    chunk = -(-rows // count)
    return range(min(rows, index * chunk), min(rows, (index + 1) * chunk))


def largest_shard_bytes(state: State) -> int:
    """The same on every rank."""
    return sum(
        shard.local.itemsize * math.prod(shard.shape[1:]) * len(shard_rows(shard.shape[0], 0, state.count))
        for shard in state.tensors.values()
        if shard.shape
    )
