"""Reads saved state into any number of shards, verifying every byte that it uses."""

import math
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import orjson
import torch
from xxhash import xxh3_64_hexdigest

from forge_ray.checkpoint.catalog import Damaged, Source, shard_name
from forge_ray.checkpoint.shard_file import DTYPES
from forge_ray.checkpoint.state import Shard, State, shard_rows
from forge_ray.errors import BadInput

# Neighbouring tensors are fetched together, up to this size, because remote reads are slow to start.
REQUEST_BYTES = 32 << 20
THREADS = 4


class Piece(NamedTuple):
    """One shard's rows of a tensor, and where they lie in its file."""

    shard: int
    start: int
    end: int
    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    full_shape: tuple[int, ...]
    xxh3: str


class Target(NamedTuple):
    """Where to put some rows of a saved tensor, or all of it if `rows` is None."""

    local: torch.Tensor
    shape: tuple[int, ...]
    rows: range | None


class Reader:
    def __init__(self, source: Source) -> None:
        self._source = source
        self._count = len(source.receipts)
        self._headers: dict[int, dict[str, Piece]] = {}
        self._measured: set[int] = set()

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: piece.full_shape for name, piece in self._header(0).items()}

    def load_weights(self, weights: Mapping[str, torch.Tensor]) -> None:
        """Fill whole parameters of any dtype, given by their names in the network."""
        tensors = {f"model/{name}": Shard(each, tuple(each.shape)) for name, each in weights.items()}
        self.load(State(tensors, index=0, count=1))

    def load(self, state: State) -> None:
        """Fill the state's tensors. Other saved tensors are not read."""
        saved = self.shapes
        for name, shard in state.tensors.items():
            if saved.get(name) != tuple(shard.shape):
                raise BadInput(
                    f"The saved state does not fit this model: {name} is {saved.get(name, 'absent')} "
                    f"there and {tuple(shard.shape)} here."
                )
        targets = {}
        for name, shard in state.tensors.items():
            rows = shard_rows(shard.shape[0], state.index, state.count) if shard.shape else None
            targets[name] = Target(shard.local, tuple(shard.shape), rows)
        self.fill(targets)

    def fill(self, targets: Mapping[str, Target]) -> None:
        pieces = sorted(
            piece for name, each in targets.items() for piece in self._pieces(name, each.shape, each.rows)
        )
        with ThreadPoolExecutor(THREADS) as pool:
            list(pool.map(lambda request: self._fill(request, targets), _requests(pieces)))

    def vouch(self, name: str, shape: tuple[int, ...], rows: range | None) -> torch.dtype:
        """The saved dtype. Ask before allocating: it makes sure that the files do hold that many bytes."""
        for index in {piece.shard for piece in self._pieces(name, shape, rows)} - self._measured:
            self._read(index, self._source.receipts[index].bytes - 1, 1)
            self._measured.add(index)
        return self._header(0)[name].dtype

    def _pieces(self, name: str, shape: tuple[int, ...], rows: range | None) -> list[Piece]:
        first = self._header(0).get(name)
        if not first or first.full_shape not in (shape, (1, *shape)):
            raise Damaged(f"{shard_name(0)} lacks {name} of shape {shape}")
        if not math.prod(shape) or (rows is not None and not rows):
            return []
        if not shape or first.full_shape != shape:  # whole in shard 0, as a scalar or as a single row
            return [first._replace(shape=shape, full_shape=shape)]
        rows, chunk = rows or range(shape[0]), len(shard_rows(shape[0], 0, self._count))
        return [self._header(index)[name] for index in range(rows[0] // chunk, rows[-1] // chunk + 1)]

    @torch.no_grad()
    def _fill(self, pieces: list[Piece], targets: Mapping[str, Target]) -> None:
        index, start = pieces[0].shard, pieces[0].start
        data = self._read(index, start, pieces[-1].end - start)
        for piece in pieces:
            raw = data[piece.start - start : piece.end - start]
            if xxh3_64_hexdigest(raw.data) != piece.xxh3:
                raise Damaged(f"{shard_name(index)} was altered: {piece.name} fails its checksum")
            saved = torch.from_dlpack(raw).view(piece.dtype).view(piece.shape)
            target, shape, rows = targets[piece.name]
            if shape:
                have, want = shard_rows(shape[0], index, self._count).start, rows or range(shape[0])
                first, last = max(have, want.start), min(have + len(saved), want.stop)
                saved = saved[first - have : last - have]
                target = target[first - want.start : last - want.start]
            target.copy_(saved)

    def _header(self, index: int) -> dict[str, Piece]:
        if index not in self._headers:
            receipt = self._source.receipts[index]
            if not _are_counts(receipt.bytes, receipt.header_bytes):
                raise Damaged(f"the manifest gives no size for {shard_name(index)}")
            raw = self._read(index, 0, receipt.header_bytes).tobytes()
            if xxh3_64_hexdigest(raw) != receipt.header_xxh3:
                raise Damaged(f"{shard_name(index)} was altered: its header fails its checksum")
            try:
                pieces = _parse_header(index, raw, receipt.bytes)
            except (ValueError, LookupError, TypeError, AttributeError) as error:
                raise Damaged(f"{shard_name(index)} has a header that cannot be read: {error!r}") from None
            if index and _spread(pieces) != _spread(self._header(0)):
                raise Damaged(f"{shard_name(index)} has other tensors than {shard_name(0)}")
            # Shards are cut by their count, so a manifest that lost a line must not pass for whole.
            for piece in pieces.values():
                if piece.shape and piece.shape[0] != len(shard_rows(piece.full_shape[0], index, self._count)):
                    raise Damaged(f"{shard_name(index)} is not one of {self._count} shards")
            self._headers[index] = pieces
        return self._headers[index]

    def _read(self, index: int, offset: int, length: int) -> np.ndarray:
        data = np.frombuffer(self._source.read(index, offset, length), np.uint8)
        if len(data) != length:
            raise Damaged(f"{shard_name(index)} is truncated")
        return data


def _parse_header(index: int, raw: bytes, file_bytes: int) -> dict[str, Piece]:
    entries = orjson.loads(raw[8:])
    pieces = {}
    for name, text in entries.pop("__metadata__").items():
        entry, extra = entries[name], orjson.loads(text)
        start, end = (len(raw) + offset for offset in entry["data_offsets"])
        shape, full_shape = tuple(entry["shape"]), tuple(extra["full_shape"])
        dtype = DTYPES[entry["dtype"]]
        if not (
            _are_counts(*entry["data_offsets"], *shape, *full_shape)
            and (len(shape), shape[1:]) == (len(full_shape), full_shape[1:])
            and math.prod(size or 1 for size in full_shape) < 2**63
            and start + math.prod(shape) * dtype.itemsize == end <= file_bytes
        ):
            raise ValueError(f"the shape of {name} does not fit its bytes")
        pieces[name] = Piece(index, start, end, name, dtype, shape, full_shape, extra["xxh3"])
    if sum(piece.end - piece.start for piece in pieces.values()) > file_bytes:
        raise ValueError("its tensors overlap")
    return pieces


def _spread(pieces: dict[str, Piece]) -> dict[str, tuple[int, ...]]:
    """What all shards must agree on. A single row lies in shard 0 alone, so the others have no say in it."""
    return {name: piece.full_shape for name, piece in pieces.items() if piece.full_shape[:1] != (1,)}


def _are_counts(*values: object) -> bool:
    return all(type(value) is int and 0 <= value < 2**63 for value in values)


def _requests(pieces: list[Piece]) -> Iterator[list[Piece]]:
    request: list[Piece] = []
    for piece in pieces:
        if request and (
            (piece.shard, piece.start) != (request[-1].shard, request[-1].end)
            or piece.end - request[0].start > REQUEST_BYTES
        ):
            yield request
            request = []
        request.append(piece)
    if request:
        yield request
