"""One rank's state as the bytes of a safetensors file, in a buffer that is used again for each save.

Checkpoints and snapshots hold the same bytes. The header's metadata gives each tensor's full shape and
checksum, and the header's own checksum goes in the receipt, so every byte that is read can be verified.
"""

from mmap import PAGESIZE

import numpy as np
import orjson
import torch
from xxhash import xxh3_64_hexdigest

from forge_ray.checkpoint.catalog import Receipt
from forge_ray.checkpoint.state import State

DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "C64": torch.complex64,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_ALIGNMENT = 64
PIECE_BYTES = 64 << 20


class ShardFile:
    def __init__(self, state: State) -> None:
        self._layout = _layout(state)
        # Widest first, so that every tensor starts at a multiple of its item size.
        self._shards = dict(sorted(state.tensors.items(), key=lambda item: -item[1].local.itemsize))
        self._spans: dict[str, tuple[int, int]] = {}
        end = 0
        for name, shard in self._shards.items():
            self._spans[name] = (end, end + shard.local.nbytes)
            end += shard.local.nbytes
        self._header_bytes = len(self._header([xxh3_64_hexdigest(b"")] * len(self._spans)))
        size = self._header_bytes + end
        padded = np.empty(size + 2 * PAGESIZE, np.uint8)
        # Whole pages that hold nothing else, since memory is pinned by the page.
        self._data = padded[-padded.ctypes.data % PAGESIZE :][:size]

    @property
    def pieces(self) -> list[np.ndarray]:
        """The buffer, in parts that may be pinned one by one. No copy crosses from one to the next."""
        return np.split(self._data, range(PIECE_BYTES, len(self._data), PIECE_BYTES))

    def rebind(self, state: State) -> bool:
        """Capture these tensors from now on. False if they need another buffer."""
        if fits := _layout(state) == self._layout:
            self._shards = {name: state.tensors[name] for name in self._shards}
        return fits

    @torch.no_grad()
    def capture(self) -> None:
        """Copy the live state. This is the only part of a save that an update waits for."""
        buffer = torch.from_numpy(self._data)
        for name, shard in self._shards.items():
            start, end = (self._header_bytes + offset for offset in self._spans[name])
            live = shard.local.flatten().view(torch.uint8)
            for piece in range(start - start % PIECE_BYTES, end, PIECE_BYTES):
                first, last = max(start, piece), min(end, piece + PIECE_BYTES)
                buffer[first:last].copy_(live[first - start : last - start], non_blocking=True)
        for gpu in {shard.local.device for shard in self._shards.values() if shard.local.is_cuda}:
            torch.cuda.current_stream(gpu).synchronize()

    def seal(self) -> tuple[np.ndarray, Receipt]:
        """The captured file, valid until the next capture."""
        data = self._data
        body = data[self._header_bytes :].data
        header = self._header([xxh3_64_hexdigest(body[start:end]) for start, end in self._spans.values()])
        data[: len(header)] = np.frombuffer(header, np.uint8)
        return data, Receipt(len(data), len(header), xxh3_64_hexdigest(header))

    def _header(self, checksums: list[str]) -> bytes:
        entries: dict[str, object] = {
            name: {
                "dtype": _DTYPE_NAMES[shard.local.dtype],
                "shape": list(shard.local.shape),
                "data_offsets": self._spans[name],
            }
            for name, shard in self._shards.items()
        }
        entries["__metadata__"] = {
            name: orjson.dumps({"full_shape": list(shard.shape), "xxh3": checksum}).decode()
            for (name, shard), checksum in zip(self._shards.items(), checksums, strict=True)
        }
        text = orjson.dumps(entries)
        text += b" " * (-(len(text) + 8) % _ALIGNMENT)
        return len(text).to_bytes(8, "little") + text


def _layout(state: State) -> dict[str, tuple]:
    return {name: (each.local.dtype, each.local.shape, each.shape) for name, each in state.tensors.items()}
