"""The later passes: sort all documents by key, a shard's worth at a time.

A range of keys that is too large for memory is spilled again into finer ranges, so each pass takes
BUCKETS times as much data as the one before, with reads that never get smaller.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from forge_ray.data.prepare.progress import Progress
from forge_ray.data.prepare.spill import (
    BUCKETS,
    Segment,
    Spill,
    bucket_keys,
    in_key_order,
    read_segments,
    write_spill,
)
from forge_ray.data.prepare.work import Work
from forge_ray.data.prepare.workers import Task, Workers
from forge_ray.data.shard import span_of, write_shard

SHARD_TOKENS = 2**24


@dataclass(frozen=True)
class Pile:
    """The same neighbouring buckets of several spill files."""

    spills: list[Spill]
    buckets: slice
    keys: range
    documents: int
    tokens: int

    @property
    def is_too_large(self) -> bool:
        return self.tokens > SHARD_TOKENS and self.documents > 1 and len(self.keys) >= BUCKETS

    def segments(self, dtype: str) -> Iterator[Segment]:
        segments = (spill.segment(self.buckets, dtype) for spill in self.spills)
        return (segment for segment in segments if any(segment.documents))


def piles_of(spills: list[Spill], keys: range) -> list[Pile]:
    """In key order, each as near to a shard's size as whole buckets allow."""
    documents, tokens = np.zeros((2, BUCKETS), np.int64)
    for spill in spills:
        documents += spill.documents
        tokens += spill.tokens
    piles, first = [], 0
    for stop in range(1, BUCKETS + 1):
        if stop == BUCKETS or tokens[first : stop + 1].sum() > SHARD_TOKENS:
            buckets, first = slice(first, stop), stop
            span = range(bucket_keys(keys, buckets.start).start, bucket_keys(keys, stop).start)
            piles.append(
                Pile(spills, buckets, span, int(documents[buckets].sum()), int(tokens[buckets].sum()))
            )
    return [pile for pile in piles if pile.tokens]


def shuffle(
    work: Work, piles: list[Pile], held_out: int, total: int, workers: Workers, say: Callable[[str], None]
) -> dict[str, dict[str, list]]:
    """The manifest's splits: the documents that end within `held_out` tokens, then within `total`."""
    while any(pile.is_too_large for _, pile in _placed(piles, total)):
        piles = _divide(work, [pile for _, pile in _placed(piles, total)], workers, say)
    placed = list(_placed(piles, total))
    progress = Progress("Shuffling", sum(pile.tokens for _, pile in placed), say)
    tasks = (
        partial(_write_shards, work, list(pile.segments(work.dtype)), held_out - start, total - start)
        for start, pile in placed
    )
    receipts = {}
    for index, receipt in workers.run(tasks):
        receipts[index] = receipt
        progress.advance(placed[index][1].tokens, placed[index][1].tokens)
    ordered = [receipts[index] for index in sorted(receipts)]
    return {
        split: {
            column: [receipt[split][column] for receipt in ordered if split in receipt]
            for column in ("tokens", "documents", "checksums")
        }
        for split in ("train", "held_out")
    }


def _placed(piles: list[Pile], total: int) -> Iterator[tuple[int, Pile]]:
    """The piles that begin within `total` tokens, each with the tokens before it."""
    start = 0
    for pile in piles:
        if start < total:
            yield start, pile
        start += pile.tokens


def _divide(work: Work, piles: list[Pile], workers: Workers, say: Callable[[str], None]) -> list[Pile]:
    large = {place: pile for place, pile in enumerate(piles) if pile.is_too_large}
    owners: list[int] = []  # each task's pile

    def tasks() -> Iterator[Task]:
        for place, pile in large.items():
            for segments in _fitting(pile.segments(work.dtype)):
                owners.append(place)
                yield partial(_spill_again, work, segments, pile.keys)

    progress = Progress("Dividing", sum(pile.tokens for pile in large.values()), say)
    done = {}
    for index, receipt in workers.run(tasks()):
        done[index] = Spill.from_json(receipt)
        progress.advance(sum(receipt["tokens"]), sum(receipt["tokens"]))
    spills: dict[int, list[Spill]] = {place: [] for place in large}
    for index, place in enumerate(owners):
        spills[place].append(done[index])
    return [
        finer
        for place, pile in enumerate(piles)
        for finer in (piles_of(spills[place], pile.keys) if place in large else [pile])
    ]


def _fitting(segments: Iterator[Segment]) -> Iterator[list[Segment]]:
    group: list[Segment] = []
    tokens = 0
    for segment in segments:
        if group and tokens + sum(segment.tokens) > SHARD_TOKENS:
            yield group
            group, tokens = [], 0
        group.append(segment)
        tokens += sum(segment.tokens)
    yield group


def _spill_again(work: Work, segments: list[Segment], keys: range) -> dict[str, Any]:
    def do(name: str) -> dict[str, Any]:
        parts = read_segments(work.scratch, segments, work.dtype)
        return write_spill(work.scratch, f"{name}.spill", parts, keys)

    return work.once([[list(segment) for segment in segments], "again", keys.start, keys.stop], do)


def _write_shards(work: Work, segments: list[Segment], held_out: int, total: int) -> dict[str, Any]:
    def do(_: str) -> dict[str, Any]:
        documents = in_key_order(read_segments(work.scratch, segments, work.dtype))
        ends = np.cumsum(documents.lengths)
        middle, last = np.searchsorted(ends, [held_out, total], side="right").tolist()
        receipt = {}
        for split, first, stop in (("held_out", 0, middle), ("train", middle, last)):
            if first < stop:
                lengths = documents.lengths[first:stop]
                tokens = documents.tokens[ends[first] - lengths[0] : ends[stop - 1]]
                checksum = write_shard(work.output, span_of(tokens, lengths))
                receipt[split] = {"tokens": len(tokens), "documents": len(lengths), "checksums": checksum}
        return receipt

    return work.once([[list(segment) for segment in segments], held_out, total], do)
