"""Copies the state to host memory: at once, or beside the next step, which only reads it until its update."""

import threading
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import torch

from forge_ray.checkpoint.shard_file import ShardFile
from forge_ray.checkpoint.state import State

# Pinning holds a lock of the driver's. Between pieces, training gets it to launch its kernels.
PIN_PAUSE_SECONDS = 0.005


class Copier:
    def __init__(self, device: torch.device | None = None, *, overlaps: bool | None = None) -> None:
        """By default only a GPU overlaps, since its copy engine takes nothing from the step."""
        self._stream = torch.cuda.Stream(device) if device and device.type == "cuda" else None
        self._overlaps = self._stream is not None if overlaps is None else overlaps
        self._thread = ThreadPoolExecutor(1, "copy", initializer=self._use_own_stream)
        self._latest: Future[None] | None = None
        self._pinning: list[Future[None]] = []
        self._pinned: dict[ShardFile, list[np.ndarray]] = {}
        self._closed = threading.Event()

    @property
    def is_ready(self) -> bool:
        """Until then, a copy would first have to wait for its buffer."""
        return all(each.done() for each in self._pinning)

    def file_for(self, state: State, earlier: ShardFile | None = None) -> ShardFile:
        """The earlier file, if the state still fits it.

        On a GPU a new one's buffer is pinned. That takes seconds, so it is done on the side.
        """
        if earlier and earlier.rebind(state):
            return earlier
        file = ShardFile(state)
        if self._stream:
            if earlier:
                self._thread.submit(self._unpin, earlier)
            self._pinning.append(self._thread.submit(self._pin, file))
        return file

    def capture(self, file: ShardFile) -> Future[None]:
        """Call between steps. The state must not change until the future is done."""
        if self._stream:
            self._stream.wait_stream(torch.cuda.current_stream(self._stream.device))
        if self._overlaps:
            self._latest = self._thread.submit(self._capture, file)
            return self._latest
        self._capture(file)
        done: Future[None] = Future()
        done.set_result(None)
        return done

    def take_unfinished(self) -> Future[None] | None:
        """What the next update has to wait for. Copies end in order, so the latest stands for all."""
        latest, self._latest = self._latest, None
        return latest

    def close(self) -> None:
        """Afterwards nothing reads the state."""
        self._closed.set()
        self._thread.shutdown()
        for file in list(self._pinned):
            self._unpin(file)

    def _use_own_stream(self) -> None:
        if self._stream:
            torch.cuda.set_stream(self._stream)

    def _pin(self, file: ShardFile) -> None:
        # Not through torch's allocator, which rounds up to a power of two and never gives memory back.
        for piece in file.pieces:
            if self._closed.wait(PIN_PAUSE_SECONDS):
                return
            if int(torch.cuda.cudart().cudaHostRegister(piece.ctypes.data, piece.nbytes, 0)):
                return  # the host allows no more, so the rest is copied more slowly
            self._pinned.setdefault(file, []).append(piece)

    def _unpin(self, file: ShardFile) -> None:
        for piece in self._pinned.pop(file, []):
            torch.cuda.cudart().cudaHostUnregister(piece.ctypes.data)

    def _capture(self, file: ShardFile) -> None:
        for pinning in self._pinning:
            pinning.result()
        if self._closed.is_set():
            raise ConnectionAbortedError("the group was left before a copy")
        file.capture()
