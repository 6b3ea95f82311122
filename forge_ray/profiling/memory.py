"""A device's memory: now, at its peak over an interval, and block by block."""

import json
import time

import psutil
import torch

from forge_ray.storage import Folder

GIB = 2**30


def default_device() -> torch.device:
    return (
        torch.device("cuda", torch.cuda.current_device())
        if torch.cuda.is_available()
        else torch.device("cpu")
    )


def get_memory_stats(device: torch.device | None = None) -> dict[str, float]:
    """By metric name. A CPU has only host/rss_gb. Does not wait for the device."""
    device = device or default_device()
    host = psutil.Process().memory_info()
    # Shared pages, such as libraries and Ray's object store, would count once for every rank on the node.
    stats = {"host/rss_gb": (host.rss - getattr(host, "shared", 0)) / GIB}
    if device.type != "cuda":
        return stats
    allocator = torch.cuda.memory_stats(device)
    total = torch.cuda.get_device_properties(device).total_memory
    readings = {
        "gpu/allocated_gb": ("allocated_bytes.all.current", GIB),
        "gpu/peak_gb": ("allocated_bytes.all.peak", GIB),
        "gpu/reserved_gb": ("reserved_bytes.all.current", GIB),
        "gpu/mem_utilization": ("reserved_bytes.all.current", total),
        "gpu/max_active_gb": ("active_bytes.all.peak", GIB),
        "gpu/max_active_share": ("active_bytes.all.peak", total),
        "gpu/max_reserved_gb": ("reserved_bytes.all.peak", GIB),
        "gpu/max_reserved_share": ("reserved_bytes.all.peak", total),
        "gpu/num_alloc_retries": ("num_alloc_retries", 1),
        "gpu/num_ooms": ("num_ooms", 1),
    }
    return stats | {name: allocator[key] / unit for name, (key, unit) in readings.items() if key in allocator}


class DeviceMemoryMonitor:
    """Peaks by interval. It resets torch's peak counters, so use one monitor per device."""

    def __init__(self, device: torch.device | None = None) -> None:
        self._device = device or default_device()
        self._peak_gb = 0.0

    def read(self) -> dict[str, float]:
        """`get_memory_stats`, with gpu/max_* since the last read and gpu/peak_gb over all reads."""
        stats = get_memory_stats(self._device)
        if "gpu/peak_gb" in stats:
            stats["gpu/peak_gb"] = self._peak_gb = max(self._peak_gb, stats["gpu/peak_gb"])
            torch.cuda.reset_peak_memory_stats(self._device)
        return stats


def save_allocator_snapshot(run: Folder, rank: int) -> str | None:
    """Where every block of the CUDA allocator was written. None without CUDA, or if that failed."""
    return write_allocator_snapshot(run, rank, take_allocator_snapshot())


def take_allocator_snapshot() -> bytes | None:
    """Neither this nor the write raises, since they run while another error is being handled."""
    try:
        snapshot = torch.cuda.memory._snapshot() if torch.cuda.is_initialized() else None
    except RuntimeError:
        return None
    return None if snapshot is None else json.dumps(snapshot, default=str).encode()


def write_allocator_snapshot(run: Folder, rank: int, snapshot: bytes | None) -> str | None:
    if snapshot is None:
        return None
    name = f"memory-rank{rank}-{time.strftime('%Y%m%dT%H%M%SZ', time.gmtime())}.json"
    try:
        (run / "profiles").write(name, snapshot)
    except OSError:
        return None
    return f"{run}/profiles/{name}"
