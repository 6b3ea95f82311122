"""One rank's state as the bytes of a safetensors file, in a buffer that is used again for each save.

Checkpoints and snapshots hold the same bytes. The header's metadata gives each tensor's full shape and
checksum, and the header's own checksum goes in the receipt, so every byte that is read can be verified.
"""

import numpy as np
import orjson
import torch
from xxhash import xxh3_64_hexdigest

from forge_ray.checkpoint.catalog import Receipt
from forge_ray.checkpoint.state import State

DTYPES = {"I64": torch.int64, "F32": torch.float32, "I32": torch.int32, "BF16": torch.bfloat16}
_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_ALIGNMENT = 64


class ShardFile:
    def __init__(self, state: State) -> None:
        # Widest first, so that every tensor starts at a multiple of its item size.
        self._shards = dict(sorted(state.tensors.items(), key=lambda item: -item[1].local.itemsize))
        self._spans: dict[str, tuple[int, int]] = {}
        end = 0
        for name, shard in self._shards.items():
            self._spans[name] = (end, end + shard.local.nbytes)
            end += shard.local.nbytes
        self._header_bytes = len(self._header([xxh3_64_hexdigest(b"")] * len(self._spans)))
        self._on_gpu = any(shard.local.is_cuda for shard in self._shards.values())
        self._buffer = torch.empty(self._header_bytes + end, dtype=torch.uint8, pin_memory=self._on_gpu)
        body = self._buffer[self._header_bytes :]
        self._copies = [
            body[slice(*self._spans[name])].view(shard.local.dtype).view(shard.local.shape)
            for name, shard in self._shards.items()
        ]

    @torch.no_grad()
    def capture(self) -> None:
        """Copy the live state. This is the only part of a save that an update waits for."""
        for copy, shard in zip(self._copies, self._shards.values(), strict=True):
            copy.copy_(shard.local, non_blocking=True)
        if self._on_gpu:
            torch.cuda.current_stream().synchronize()

    def seal(self) -> tuple[np.ndarray, Receipt]:
        """The captured file, valid until the next capture."""
        data = self._buffer.numpy()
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
