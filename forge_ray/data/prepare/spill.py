"""Documents on their way through the shuffle: files sorted by random key, in equal ranges of keys."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from forge_ray.storage import Folder

KEYS = range(2**63 - 1)
BUCKETS = 128
PARALLEL_REQUESTS = 16


class Documents(NamedTuple):
    keys: np.ndarray  # int64
    lengths: np.ndarray  # int64
    tokens: np.ndarray

    def where(self, kept: np.ndarray) -> "Documents":
        if kept.all():
            return self
        return Documents(self.keys[kept], self.lengths[kept], self.tokens[np.repeat(kept, self.lengths)])


class Segment(NamedTuple):
    """Neighbouring buckets of one spill file."""

    file: str
    offset: int
    documents: list[int]  # in each bucket
    tokens: list[int]


@dataclass(frozen=True)
class Portion:
    """About a shard's worth of the shuffled order."""

    segments: list[Segment]
    start: int  # the tokens before it
    total: int  # documents that end past this many tokens are left out

    def read(self, folder: Folder, dtype: str) -> Documents:
        documents = in_key_order(read_segments(folder, self.segments, dtype))
        return documents.where(self.start + np.cumsum(documents.lengths) <= self.total)


@dataclass(frozen=True)
class Spill:
    """One file. Each bucket holds its keys, then its lengths, then its tokens."""

    file: str
    documents: np.ndarray  # in each bucket
    tokens: np.ndarray

    @classmethod
    def from_json(cls, value: dict[str, Any]) -> "Spill":
        return cls(value["file"], np.array(value["documents"], np.int32), np.array(value["tokens"], np.int32))

    def segment(self, buckets: slice, dtype: str) -> Segment:
        before = slice(buckets.start)
        offset = _size(int(self.documents[before].sum()), int(self.tokens[before].sum()), dtype)
        return Segment(self.file, offset, self.documents[buckets].tolist(), self.tokens[buckets].tolist())


def bucket_keys(keys: range, bucket: int) -> range:
    start, stop = (keys.start + len(keys) * edge // BUCKETS for edge in (bucket, bucket + 1))
    return range(start, stop)


def in_key_order(parts: list[Documents]) -> Documents:
    keys = np.concatenate([part.keys for part in parts])
    lengths = np.concatenate([part.lengths for part in parts])
    order = np.argsort(keys, kind="stable")
    starts = np.empty_like(lengths)
    starts[order] = np.cumsum(lengths[order]) - lengths[order]
    tokens, done = np.empty(lengths.sum(), parts[0].tokens.dtype), 0
    for part in parts:
        places, offset = starts[done : done + len(part.keys)].tolist(), 0
        for start, length in zip(places, part.lengths.tolist(), strict=True):
            tokens[start : start + length] = part.tokens[offset : offset + length]
            offset += length
        done += len(part.keys)
    return Documents(keys[order], lengths[order], tokens)


def write_spill(folder: Folder, file: str, parts: list[Documents], keys: range) -> dict[str, Any]:
    """Returns what Spill.from_json takes."""
    documents = in_key_order(parts)
    starts = [bucket_keys(keys, bucket).start for bucket in range(BUCKETS + 1)]
    edges = np.searchsorted(documents.keys, starts)
    token_edges = np.concatenate([[0], np.cumsum(documents.lengths)])[edges]
    columns = [
        np.split(column, cuts[1:-1])
        for column, cuts in zip(documents, (edges, edges, token_edges), strict=True)
    ]
    folder.write(file, b"".join(piece.data for bucket in zip(*columns, strict=True) for piece in bucket))
    return {"file": file, "documents": np.diff(edges).tolist(), "tokens": np.diff(token_edges).tolist()}


def read_segments(folder: Folder, segments: list[Segment], dtype: str) -> list[Documents]:
    def read(segment: Segment) -> list[Documents]:
        size = _size(sum(segment.documents), sum(segment.tokens), dtype)
        data, offset, parts = folder.read(segment.file, segment.offset, size), 0, []
        for documents, tokens in zip(segment.documents, segment.tokens, strict=True):
            keys, lengths = np.frombuffer(data, "<i8", 2 * documents, offset).reshape(2, documents)
            parts.append(
                Documents(keys, lengths, np.frombuffer(data, dtype, tokens, offset + 16 * documents))
            )
            offset += _size(documents, tokens, dtype)
        return parts

    with ThreadPoolExecutor(1 if folder.is_local else PARALLEL_REQUESTS) as pool:
        return [part for parts in pool.map(read, segments) for part in parts]


def _size(documents: int, tokens: int, dtype: str) -> int:
    return 16 * documents + np.dtype(dtype).itemsize * tokens
