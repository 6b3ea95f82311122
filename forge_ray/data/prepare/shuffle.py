"""The later passes: sort all documents by key, a shard's worth at a time.

A range of keys that is too large for memory is spilled again into finer ranges, so each pass takes
BUCKETS times as much data as the one before, with reads that never get smaller.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np

from forge_ray.data.prepare.held_out import Tail, choose_held_out, digests_of
from forge_ray.data.prepare.progress import Progress
from forge_ray.data.prepare.spill import (
    BUCKETS,
    KEYS,
    Documents,
    Portion,
    Segment,
    Spill,
    bucket_keys,
    read_segments,
    write_spill,
)
from forge_ray.data.prepare.work import Work
from forge_ray.data.prepare.workers import Task, Workers
from forge_ray.data.shard import Span, span_of, write_shard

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
    """The manifest's splits: the documents that end within `total` tokens, `held_out` of them set aside."""
    portions = _portions(work, piles, total, workers, say)
    choice = choose_held_out(work, portions, held_out, workers)
    progress = Progress("Shuffling", total, say)
    tasks = (partial(_write, work, portion, *choice.of(place)) for place, portion in enumerate(portions()))
    receipts = {}
    for index, receipt in workers.run(tasks):
        receipts[index] = receipt
        progress.advance(receipt["tokens"], receipt["tokens"])
    ordered = [receipts[index] for index in sorted(receipts)]
    # Copies of held-out documents come from anywhere in the order, so they are gathered by a second shuffle.
    aside = piles_of([Spill.from_json(each["aside"]) for each in ordered if "aside" in each], KEYS)
    gathered = workers.in_order(
        partial(_write, work, portion, [], None) for portion in _portions(work, aside, total, workers, say)()
    )

    def shards(receipts: list[dict[str, Any]], name: str) -> list[dict[str, Any]]:
        return [each[name] for each in receipts if name in each]

    return {
        "train": _columns(shards(ordered, "shard") + shards(ordered, "head"), work),
        "held_out": _columns(shards(ordered, "tail") + shards(gathered, "shard"), work),
    }


def _columns(shards: list[dict[str, Any]], work: Work) -> dict[str, list]:
    columns = {name: [shard[name] for shard in shards] for name in ("tokens", "documents", "checksums")}
    if work.recipe.packed:
        runs = groupby((run for shard in shards for run in shard["sequences"]), lambda run: run[0])
        columns["sequences"] = [[length, sum(count for _, count in same)] for length, same in runs]
    return columns


def _portions(
    work: Work, piles: list[Pile], total: int, workers: Workers, say: Callable[[str], None]
) -> Callable[[], Iterator[Portion]]:
    """They are made as they are needed, since each lists a part of every spill file."""
    while any(pile.is_too_large for _, pile in _placed(piles, total)):
        piles = _divide(work, [pile for _, pile in _placed(piles, total)], workers, say)
    return lambda: (
        Portion(list(pile.segments(work.dtype)), start, total) for start, pile in _placed(piles, total)
    )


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

    return work.once([segments, "again", keys.start, keys.stop], do)


def _write(work: Work, portion: Portion, held_out: list[int], tail: Tail | None) -> dict[str, Any]:
    """Writes the portion as a shard, but for the documents with these digests and the one that is cut."""

    def do(name: str) -> dict[str, Any]:
        documents = portion.read(work.scratch, work.dtype)
        receipt: dict[str, Any] = {"tokens": len(documents.tokens)}
        if held_out or tail:
            digests = digests_of(documents)
            is_taken = np.isin(digests, np.array(held_out, np.uint64))
            if held_out:
                receipt["aside"] = write_spill(
                    work.scratch, f"{name}.spill", [documents.where(is_taken)], KEYS
                )
            if tail:
                receipt |= _write_cut(work, documents.where(digests == tail.digest), tail.tokens)
                is_taken |= digests == tail.digest
            documents = documents.where(~is_taken)
        if len(documents.lengths):
            shard = _write_span(work, span_of(documents.tokens, documents.lengths), len(documents.lengths))
            if work.recipe.packed:
                runs = groupby(documents.lengths.tolist())
                shard["sequences"] = [[length, len(list(same))] for length, same in runs]
            receipt["shard"] = shard
        return receipt

    return work.once([portion, held_out, tail], do)


def _write_cut(work: Work, document: Documents, tail: int) -> dict[str, Any]:
    whole, cut = span_of(document.tokens, document.lengths), len(document.tokens) - tail
    return {
        "head": _write_span(work, whole.cut(0, cut), 1),
        "tail": _write_span(work, whole.cut(cut, cut + tail), 0),
    }


def _write_span(work: Work, span: Span, documents: int) -> dict[str, Any]:
    return {"tokens": len(span.tokens), "documents": documents, "checksums": write_shard(work.output, span)}
