"""Choosing what is held out: the start of the shuffled order, with every copy of each document there."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import takewhile
from typing import Any

import numpy as np
import xxhash

from forge_ray.data.prepare.spill import Documents, Portion
from forge_ray.data.prepare.work import Work
from forge_ray.data.prepare.workers import Workers

SPARE_CANDIDATES = 1000  # documents, for when those before them do not fit
SHORTEST_TAIL = 100  # tokens


@dataclass(frozen=True)
class Tail:
    """The end of a document, held out because too few whole ones fit."""

    digest: int
    tokens: int
    portion: int


@dataclass(frozen=True)
class Choice:
    digests: dict[int, list[int]]  # of the documents held out from each portion
    tail: Tail | None = None

    def of(self, portion: int) -> tuple[list[int], Tail | None]:
        return self.digests.get(
            portion, []
        ), self.tail if self.tail and self.tail.portion == portion else None


def digests_of(documents: Documents) -> np.ndarray:
    data, stops = documents.tokens.data, np.cumsum(documents.lengths).tolist()
    each = (xxhash.xxh3_64_intdigest(data[a:b]) for a, b in zip([0, *stops], stops, strict=False))
    return np.fromiter(each, np.uint64, len(stops))


def choose_held_out(
    work: Work, portions: Callable[[], Iterator[Portion]], budget: int, workers: Workers
) -> Choice:
    if not budget:
        return Choice({})
    early = (
        partial(_first_documents, work, portion, 2 * budget - portion.start)
        for portion in takewhile(lambda portion: portion.start < 2 * budget, portions())
    )
    lengths = {digest: length for found in workers.in_order(early) for digest, length in found["documents"]}
    candidates = np.array(list(lengths), np.uint64)
    counted = workers.in_order(partial(_count_copies, work, portion, candidates) for portion in portions())
    copies = dict.fromkeys(lengths, 0)
    for found in counted:
        for digest, count in found["copies"]:
            copies[digest] += count

    chosen, room = set(), budget
    for digest, length in lengths.items():
        if length * copies[digest] <= room:
            chosen.add(digest)
            room -= length * copies[digest]
        elif copies[digest] == 1 and room <= budget // 2:
            break  # going on would favour short documents
    present = [[digest for digest, _ in found["copies"]] for found in counted]
    tail = None
    if room > budget // 2 and room >= SHORTEST_TAIL and not work.recipe.packed:
        lone = next((digest for digest in lengths if copies[digest] == 1 and digest not in chosen), None)
        if lone is not None:
            portion = next(place for place, digests in enumerate(present) if lone in digests)
            tail = Tail(lone, min(room, lengths[lone] // 2), portion)
    return Choice(dict(enumerate([each for each in digests if each in chosen] for digests in present)), tail)


def _first_documents(work: Work, portion: Portion, tokens: int) -> dict[str, Any]:
    def do(_: str) -> dict[str, Any]:
        documents = portion.read(work.scratch, work.dtype)
        count = int(np.searchsorted(np.cumsum(documents.lengths), tokens)) + SPARE_CANDIDATES
        first = documents.where(np.arange(len(documents.keys)) < count)
        return {"documents": list(zip(digests_of(first).tolist(), first.lengths.tolist(), strict=True))}

    return work.once([portion, "first", tokens], do)


def _count_copies(work: Work, portion: Portion, candidates: np.ndarray) -> dict[str, Any]:
    def do(_: str) -> dict[str, Any]:
        digests = digests_of(portion.read(work.scratch, work.dtype))
        found, counts = np.unique(digests[np.isin(digests, candidates)], return_counts=True)
        return {"copies": list(zip(found.tolist(), counts.tolist(), strict=True))}

    return work.once([portion, "copies", xxhash.xxh3_128_hexdigest(candidates.data)], do)
