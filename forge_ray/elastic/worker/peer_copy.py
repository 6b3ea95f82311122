"""Copies the state from replicas that have it to replicas that do not, however each is sharded."""

import itertools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from forge_ray.checkpoint.state import Shard, State, shard_rows
from forge_ray.elastic.worker.process_group import Links

# Bounds what is staged on a GPU for state that lies in host memory.
BATCH_BYTES = 128 << 20


@torch.no_grad()
def copy_state(
    links: Links,
    sources: Sequence[Sequence[int]],
    given: State | None,
    targets: Sequence[Sequence[int]],
    wanted: State,
) -> None:
    """Replicas are their ranks, by shard. `given` is this rank's shard of a source, if it has one.

    The sources take turns, so that no single link carries everything.
    """
    rank, sends, receives, size = links.rank, [], [], 0
    for number, name in enumerate(sorted(wanted.tensors)):
        shard = wanted.tensors[name]
        for turn, target in enumerate(targets, number):
            source = sources[turn % len(sources)]
            if rank not in source and rank not in target:
                continue
            for sender, receiver, theirs, ours in _overlaps(shard, source, target):
                if sender == rank:
                    assert given
                    piece = _rows(given.tensors[name].local, theirs)
                    if receiver == rank:
                        _rows(shard.local, ours).copy_(piece)
                    else:
                        sends.append((receiver, piece.to(shard.local.device)))
                elif receiver == rank:
                    receives.append((sender, _rows(shard.local, ours)))
        size += shard.local.itemsize * torch.Size(shard.shape).numel()
        if size >= BATCH_BYTES:
            links.transfer(sends, receives)
            sends, receives, size = [], [], 0
    links.transfer(sends, receives)
    if shard.local.is_cuda:
        torch.cuda.current_stream().synchronize()


def _overlaps(
    shard: Shard, source: Sequence[int], target: Sequence[int]
) -> Iterator[tuple[int, int, slice | None, slice | None]]:
    """A sender, a receiver, and the rows that they have in common, as each of them counts."""
    if not shard.shape:
        yield from ((source[0], receiver, None, None) for receiver in target)
        return
    have = [shard_rows(shard.shape[0], index, len(source)) for index in range(len(source))]
    want = [shard_rows(shard.shape[0], index, len(target)) for index in range(len(target))]
    for (sender, theirs), (receiver, ours) in itertools.product(
        zip(source, have, strict=True), zip(target, want, strict=True)
    ):
        first, last = max(theirs.start, ours.start), min(theirs.stop, ours.stop)
        if first < last and 0 not in shard.shape:
            yield sender, receiver, *(slice(first - each.start, last - each.start) for each in (theirs, ours))  # type: ignore[misc]


def _rows(local: Tensor, rows: slice | None) -> Tensor:
    return local.view(1) if rows is None else local[rows]
