"""A rank's link to the hub."""

import os
import socket
import time
from functools import partial
from typing import Any

import ray
import torch

from forge_ray.cluster.metrics.hub import Hub
from forge_ray.metrics.reports import Worker
from forge_ray.metrics.worker.peaks import Peak, device_name, device_peak
from forge_ray.metrics.worker.reporter import Reporter
from forge_ray.profiling.sampler import device_sampler


class MetricsTracker(Reporter):
    """One per rank and worker group. What is left out comes from Ray Train's context."""

    def __init__(
        self,
        hub: Hub,
        *,
        flops_per_token: float = 0,
        device: torch.device | None = None,
        dtype: torch.dtype | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        attempt: int | None = None,
    ) -> None:
        if device is None or rank is None or world_size is None or attempt is None:
            device, rank, world_size, attempt = _from_ray_train(device, rank, world_size, attempt)
        dtype = dtype or (torch.bfloat16 if device.type == "cuda" else torch.float32)
        if hub.peak_tflops:
            peak = Peak(hub.peak_tflops, "metrics.peak_tflops")
        elif flops_per_token or device.type == "cuda":
            peak = device_peak(device, dtype)
        else:  # measuring takes time, and only MFU needs it
            peak = Peak(0, "")
        worker = Worker(
            attempt=attempt,
            rank=rank,
            world_size=world_size,
            pid=os.getpid(),
            node_id=ray.get_runtime_context().get_node_id(),
            host=socket.gethostname(),
            device=device_name(device),
            peak_tflops=peak.tflops,
            peak_source=peak.source,
            flops_per_token=float(flops_per_token),
        )
        self._hub = hub
        super().__init__(worker, hub.send, device_sampler(device), partial(device_peak, device, dtype))

    def event(self, kind: str, message: str, **fields: Any) -> None:
        """Each call is one line in the log, so call it on one rank."""
        self._hub.event(kind, message, **{"attempt": self._worker.attempt, **fields})

    def __enter__(self) -> "MetricsTracker":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _from_ray_train(
    device: torch.device | None, rank: int | None, world_size: int | None, attempt: int | None
) -> tuple[torch.device, int, int, int]:
    # Our own workers never come here, and are spared these imports.
    from ray.train import get_context
    from ray.train.collective import broadcast_from_rank_zero
    from ray.train.torch import get_device

    if attempt is None:  # Ray Train does not number its worker groups, but the clock rises too
        attempt = broadcast_from_rank_zero(time.time_ns() // 1_000_000)
    rank = get_context().get_world_rank() if rank is None else rank
    return device or get_device(), rank, world_size or get_context().get_world_size(), attempt
