"""Elastic language-model training on Ray and FSDP."""

from importlib import import_module
from typing import Any

__version__ = "0.1.0"

# Loaded on first use, so that importing the package costs neither torch nor Ray.
_HOMES = {
    "main": "forge_ray.cli.job_file",
    "ElasticTrainer": "forge_ray.cluster.trainer",
    "steps": "forge_ray.elastic.worker.steps",
    "load_checkpoint": "forge_ray.checkpoint.state_dicts",
    "watch": "forge_ray.cluster.metrics.watch",
    "Tracker": "forge_ray.metrics.trackers.base",
    "Opened": "forge_ray.metrics.trackers.base",
    "save_allocator_snapshot": "forge_ray.profiling.memory",
    "MetricsTracker": "forge_ray.cluster.metrics.tracker",
    "compute_mfu": "forge_ray.metrics.worker.mfu",
    "get_memory_stats": "forge_ray.profiling.memory",
    "DeviceMemoryMonitor": "forge_ray.profiling.memory",
    "build_profiler": "forge_ray.profiling.traces",
    "CUDATimer": "forge_ray.profiling.timer",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'forge_ray' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
