"""A shard file: fixed-size pages, so that one ranged read brings tokens, boundaries and checksums."""

from collections.abc import Iterable
from functools import cache
from typing import NamedTuple

import numpy as np
import xxhash

from forge_ray.errors import ForgeError
from forge_ray.storage import Folder

PAGE_TOKENS = 2048
SHARDS = "shards"


class Span(NamedTuple):
    """Consecutive tokens."""

    tokens: np.ndarray
    ends: np.ndarray  # bool: this token is the last of its document

    def cut(self, start: int, stop: int) -> "Span":
        return Span(self.tokens[start:stop], self.ends[start:stop])


def join(spans: Iterable[Span]) -> Span:
    tokens, ends = zip(*spans, strict=True)
    return Span(np.concatenate(tokens), np.concatenate(ends))


def span_of(tokens: np.ndarray, lengths: np.ndarray) -> Span:
    """Documents of these lengths, none of them empty."""
    ends = np.zeros(len(tokens), bool)
    ends[np.cumsum(lengths) - 1] = True
    return Span(tokens, ends)


def token_dtype(vocab_size: int) -> str:
    return "<u2" if vocab_size <= 2**16 else "<u4"


def shard_name(checksum: str) -> str:
    """Named by content, so that no retry or stale task can put other tokens under a name in use."""
    return f"{SHARDS}/{checksum}.bin"


def write_shard(folder: Folder, span: Span) -> str:
    """Returns the shard's checksum."""
    packed = np.packbits(span.ends)
    digest = xxhash.xxh3_64(span.tokens.data)
    digest.update(packed.data)
    pages = np.zeros(-(-len(span.tokens) // PAGE_TOKENS), _page(span.tokens.dtype.str))
    for field, values in (("tokens", span.tokens), ("ends", packed)):
        width = pages[field].shape[1]
        whole, rest = divmod(len(values), width)
        pages[field][:whole] = values[: whole * width].reshape(whole, width)
        pages[field][whole:, :rest] = values[whole * width :]
    pages["checksum"] = _page_checksums(pages, digest.hexdigest(), 0)
    folder.write(shard_name(digest.hexdigest()), pages.view(np.uint8).data)
    return digest.hexdigest()


def read_shard(folder: Folder, dtype: str, checksum: str, start: int, stop: int) -> Span:
    name, page = shard_name(checksum), _page(dtype)
    first = start // PAGE_TOKENS
    size = (-(-stop // PAGE_TOKENS) - first) * page.itemsize
    try:
        data = folder.read(name, first * page.itemsize, size)
    except FileNotFoundError:
        raise ForgeError(f"{folder / name} is missing. Restore it, or prepare the dataset again.") from None
    pages = np.frombuffer(data, page, len(data) // page.itemsize)
    if len(data) != size or pages["checksum"].tolist() != _page_checksums(pages, checksum, first):
        raise ForgeError(
            f"{folder / name} does not match its checksum. Restore it, or prepare the dataset again."
        )
    span = Span(pages["tokens"].flatten(), np.unpackbits(pages["ends"]).view(bool))
    return span.cut(start - first * PAGE_TOKENS, stop - first * PAGE_TOKENS)


@cache
def _page(dtype: str) -> np.dtype:
    return np.dtype([("tokens", dtype, PAGE_TOKENS), ("ends", "u1", PAGE_TOKENS // 8), ("checksum", "<u8")])


def _page_checksums(pages: np.ndarray, shard_checksum: str, first: int) -> list[int]:
    # Seeded by shard and place, so that a sound page from another file or offset fails too.
    seed = int(shard_checksum, 16)
    rows = pages.view(np.uint8).reshape(len(pages), pages.itemsize)[:, :-8]
    return [xxhash.xxh3_64_intdigest(row.data, seed ^ number) for number, row in enumerate(rows, first)]
