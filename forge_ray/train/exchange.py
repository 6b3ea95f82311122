"""Sums the gradients of all replicas, once a step: in the compute dtype on the wire, and in float32 between.

Replicas may have different numbers of shards. So the gradients are cut into lanes: in each, one rank of every
replica holds the same rows. Every rank of a lane sums one part of it and sends that back to the others, which
costs as much as an all-reduce and leaves all with the same bits.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from forge_ray.checkpoint.state import shard_rows
from forge_ray.elastic.worker.process_group import Links

# A lane is summed in rounds of at most this size, which bounds the memory that it needs on the side.
ROUND_BYTES = 32 << 20
# Parts are made of rows of this length, for a norm whose float32 sums stay short.
ROW = 256


@dataclass
class _Lane:
    ranks: list[int]  # one of each replica
    pieces: list[tuple[str, int, int]] = field(default_factory=list)  # elements of this rank's flat shards

    @property
    def length(self) -> int:
        return sum(stop - start for _, start, stop in self.pieces)


class Exchange:
    def __init__(
        self,
        links: Links,
        replicas: Sequence[range],
        shapes: Mapping[str, tuple[int, ...]],
        dtype: torch.dtype,
    ) -> None:
        self.links, self._dtype = links, dtype
        self._lanes = _lanes(links.rank, replicas, shapes)
        self._sums: list[Tensor] = []

    def sum(self, gradients: Mapping[str, Tensor]) -> Tensor:
        """Leaves `gradients` as they are, for the next group if this one breaks.

        Returns this rank's share of the sum's squared norm.
        """
        device = next(iter(gradients.values())).device
        self._sums, squares = [], torch.zeros((), dtype=torch.float64, device=device)
        for lane in self._lanes:
            count, own = len(lane.ranks), lane.ranks.index(self.links.rank)
            rounds = math.ceil(lane.length * self._dtype.itemsize / ROUND_BYTES)
            part = ROW * math.ceil(lane.length / (rounds * count * ROW))
            flat = torch.empty(rounds * count * part, dtype=self._dtype, device=device)
            flat[lane.length :] = 0
            torch._foreach_copy_(*self._views(lane, flat, gradients))
            self._sums.append(flat)
            theirs = flat.new_empty((count, part))
            peers = [(at, rank) for at, rank in enumerate(lane.ranks) if at != own]
            for parts in flat.view(rounds, count, part):
                self.links.transfer(
                    [(rank, parts[at]) for at, rank in peers], [(rank, theirs[at]) for at, rank in peers]
                )
                total = parts[own].float()
                for at, _ in peers:
                    total += theirs[at]
                parts[own] = total
                self.links.transfer(
                    [(rank, parts[own]) for _, rank in peers], [(rank, parts[at]) for at, rank in peers]
                )
                squares += torch.linalg.vector_norm(total.view(-1, ROW), dim=1).double().square().sum()
        return squares

    def write_sums(self, gradients: Mapping[str, Tensor]) -> None:
        """Once the step is committed."""
        for lane, flat in zip(self._lanes, self._sums, strict=True):
            sums, pieces = self._views(lane, flat, gradients)
            torch._foreach_copy_(pieces, sums)
        self._sums = []

    @staticmethod
    def _views(
        lane: _Lane, flat: Tensor, gradients: Mapping[str, Tensor]
    ) -> tuple[list[Tensor], list[Tensor]]:
        pieces = [gradients[name].view(-1)[start:stop] for name, start, stop in lane.pieces]
        return list(flat[: lane.length].split([len(piece) for piece in pieces])), pieces


def _lanes(rank: int, replicas: Sequence[range], shapes: Mapping[str, tuple[int, ...]]) -> list[_Lane]:
    """This rank's, in an order that all ranks share."""
    own = next(ranks for ranks in replicas if rank in ranks)
    counts = sorted({len(ranks) for ranks in replicas})
    pieces = defaultdict(list)  # by the shard that holds them under each count
    for name, shape in shapes.items():
        rows, width = shape[0], math.prod(shape[1:])
        mine = shard_rows(rows, rank - own.start, len(own))
        if not (mine and width):
            continue
        chunks = [len(shard_rows(rows, 0, count)) for count in counts]
        cuts = {mine.start, mine.stop}.union(
            *(range(-(-mine.start // chunk) * chunk, mine.stop, chunk) for chunk in chunks)
        )
        for first, last in itertools.pairwise(sorted(cuts)):
            holders = tuple(first // chunk for chunk in chunks)
            pieces[holders].append((name, (first - mine.start) * width, (last - mine.start) * width))
    return [
        _Lane([ranks[holders[counts.index(len(ranks))]] for ranks in replicas], pieces[holders])
        for holders in sorted(pieces)
    ]
