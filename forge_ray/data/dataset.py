"""A prepared dataset: its manifest, and each split as one long run of tokens."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import numpy as np
import orjson

from forge_ray.data.shard import Span, join, read_shard, token_dtype
from forge_ray.data.vocabulary import TokenizerInfo
from forge_ray.errors import BadInput
from forge_ray.storage import Folder

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
TOKENIZER = "tokenizer.json"
UNFINISHED = "unfinished"  # prepare's working folder
SCAN_TOKENS = 2**22


class Split(Protocol):
    tokens: int
    documents: int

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
    def __init__(self, folder: Folder, split: str, manifest: dict[str, Any]) -> None:
        shards = manifest["splits"][split]
        self._folder = folder
        self._dtype = token_dtype(manifest["tokenizer"]["vocab_size"])
        self._checksums = shards["checksums"]
        self._starts = np.cumsum([0, *shards["tokens"]])
        self.tokens = int(self._starts[-1])
        self.documents = sum(shards["documents"])

    def read(self, start: int, stop: int) -> Span:
        parts = []
        while start < stop:
            index = int(np.searchsorted(self._starts, start, side="right")) - 1
            base, end = int(self._starts[index]), min(stop, int(self._starts[index + 1]))
            checksum = self._checksums[index]
            parts.append(read_shard(self._folder, self._dtype, checksum, start - base, end - base))
            start = end
        return parts[0] if len(parts) == 1 else join(parts)


def read_manifest(folder: Folder) -> dict[str, Any]:
    try:
        manifest = folder.read_json(MANIFEST)
    except orjson.JSONDecodeError:
        manifest = {}
    if manifest is None and folder.exists(UNFINISHED):
        raise BadInput(f"{folder} is unfinished. Run the same forge-ray prepare command again to finish it.")
    if manifest is None:
        raise BadInput(
            f"There is no dataset at {folder}. Make one with: "
            "forge-ray prepare INPUT... --output DIR --tokenizer NAME"
        )
    version = manifest.get("format_version") if isinstance(manifest, dict) else None
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise BadInput(f"{folder} was written by a newer forge-ray. Upgrade to open it.")
    if version != FORMAT_VERSION or "splits" not in manifest:
        raise BadInput(f"{folder / MANIFEST} is damaged, or is not from forge-ray prepare. Prepare it again.")
    return manifest


def open_dataset(folder: Folder) -> Dataset:
    manifest = read_manifest(folder)
    return Dataset(
        name=folder.uri.rsplit("/", 1)[-1],
        fingerprint=manifest["fingerprint"],
        tokenizer=TokenizerInfo(**manifest["tokenizer"], read_json=partial(folder.read, TOKENIZER)),
        train=StoredSplit(folder, "train", manifest),
        held_out=StoredSplit(folder, "held_out", manifest),
        folder=folder,
        packed=manifest["packed"],
    )


def documents(split: Split) -> Iterator[np.ndarray]:
    """Each document's ids, in stored order."""
    begun: list[np.ndarray] = []
    for start in range(0, split.tokens, SCAN_TOKENS):
        span = split.read(start, min(split.tokens, start + SCAN_TOKENS))
        *whole, rest = np.split(span.tokens, np.flatnonzero(span.ends) + 1)
        for part in whole:
            yield np.concatenate([*begun, part]) if begun else part
            begun = []
        begun.append(rest)
