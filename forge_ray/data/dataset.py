"""A prepared dataset, with each split as one long run of tokens."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Protocol

import numpy as np

from forge_ray.data.manifest import TOKENIZER, Shards, read_manifest
from forge_ray.data.shard import Span, join, read_shard, token_dtype
from forge_ray.data.vocabulary import TokenizerInfo
from forge_ray.storage import Folder

SCAN_TOKENS = 2**22


class Split(Protocol):
    tokens: int
    documents: int
    sequences: list[list[int]] | None  # see Shards

    def read(self, start: int, stop: int) -> Span: ...


@dataclass(frozen=True)
class Dataset:
    name: str
    fingerprint: str  # of the contents
    tokenizer: TokenizerInfo
    train: Split
    held_out: Split
    folder: Folder | None = None  # None: the built-in corpus
    packed: bool = False  # imported sequences, each of which may hold several documents


class StoredSplit:
    def __init__(self, folder: Folder, shards: Shards, vocab_size: int) -> None:
        self._folder = folder
        self._dtype = token_dtype(vocab_size)
        self._checksums = shards.checksums
        self._starts = np.cumsum([0, *shards.tokens])
        self.tokens = int(self._starts[-1])
        self.documents = sum(shards.documents)
        self.sequences = shards.sequences

    def read(self, start: int, stop: int) -> Span:
        parts = []
        while start < stop:
            index = int(np.searchsorted(self._starts, start, side="right")) - 1
            base, end = int(self._starts[index]), min(stop, int(self._starts[index + 1]))
            checksum = self._checksums[index]
            parts.append(read_shard(self._folder, self._dtype, checksum, start - base, end - base))
            start = end
        return parts[0] if len(parts) == 1 else join(parts)


def open_dataset(folder: Folder) -> Dataset:
    manifest = read_manifest(folder)
    return Dataset(
        name=folder.uri.rsplit("/", 1)[-1],
        fingerprint=manifest.fingerprint,
        tokenizer=TokenizerInfo(**manifest.tokenizer.model_dump(), read_json=partial(folder.read, TOKENIZER)),
        train=StoredSplit(folder, manifest.splits.train, manifest.tokenizer.vocab_size),
        held_out=StoredSplit(folder, manifest.splits.held_out, manifest.tokenizer.vocab_size),
        folder=folder,
        packed=manifest.packed,
    )


def documents(*splits: Split) -> Iterator[np.ndarray]:
    """Each document's ids, in stored order. The training split's last may end in the held-out one."""
    begun: list[np.ndarray] = []
    for split in splits:
        for start in range(0, split.tokens, SCAN_TOKENS):
            span = split.read(start, min(split.tokens, start + SCAN_TOKENS))
            *whole, rest = np.split(span.tokens, np.flatnonzero(span.ends) + 1)
            for part in whole:
                yield np.concatenate([*begun, part]) if begun else part
                begun = []
            begun.append(rest)
    if any(map(len, begun)):
        yield np.concatenate(begun)
