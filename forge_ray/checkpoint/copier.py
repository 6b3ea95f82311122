"""Copies the state to host memory: at once, or beside the next step, which only reads it until its update."""

from concurrent.futures import Future, ThreadPoolExecutor

import torch

from forge_ray.checkpoint.shard_file import ShardFile


class Copier:
    def __init__(self, device: torch.device | None = None, *, overlaps: bool = False) -> None:
        self._thread = ThreadPoolExecutor(1, "copy") if overlaps else None
        self._stream = torch.cuda.Stream(device) if overlaps and device and device.type == "cuda" else None
        self._latest: Future[None] | None = None

    def capture(self, file: ShardFile) -> Future[None]:
        """Call between steps. The state must not change until the future is done."""
        if self._thread is None:
            file.capture()
            done: Future[None] = Future()
            done.set_result(None)
            return done
        if self._stream:
            self._stream.wait_stream(torch.cuda.current_stream(self._stream.device))
        self._latest = self._thread.submit(self._capture_aside, file)
        return self._latest

    def take_unfinished(self) -> Future[None] | None:
        """What the next update has to wait for. Copies end in order, so the latest stands for all."""
        latest, self._latest = self._latest, None
        return latest

    def close(self) -> None:
        if self._thread:
            self._thread.shutdown(wait=False)

    def _capture_aside(self, file: ShardFile) -> None:
        if self._stream:
            torch.cuda.set_stream(self._stream)  # for this thread only
        file.capture()
