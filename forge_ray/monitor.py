"""Metrics and profiling for a training loop of your own. See docs/own-loop.md."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from forge_ray.cluster.own_loop import watch as watch
    from forge_ray.cluster.tracker import MetricsTracker as MetricsTracker
    from forge_ray.metrics.mfu import compute_mfu as compute_mfu
    from forge_ray.metrics.trackers.base import Opened as Opened
    from forge_ray.metrics.trackers.base import Tracker as Tracker
    from forge_ray.profiling.memory import DeviceMemoryMonitor as DeviceMemoryMonitor
    from forge_ray.profiling.memory import get_memory_stats as get_memory_stats
    from forge_ray.profiling.memory import save_allocator_snapshot as save_allocator_snapshot
    from forge_ray.profiling.timer import CUDATimer as CUDATimer
    from forge_ray.profiling.traces import build_profiler as build_profiler

# Imported on first use: a tracker class needs neither torch nor Ray, and a timer needs no Ray.
_HOMES = {
    "watch": "cluster.own_loop",
    "MetricsTracker": "cluster.tracker",
    "compute_mfu": "metrics.mfu",
    "Opened": "metrics.trackers.base",
    "Tracker": "metrics.trackers.base",
    "DeviceMemoryMonitor": "profiling.memory",
    "get_memory_stats": "profiling.memory",
    "save_allocator_snapshot": "profiling.memory",
    "CUDATimer": "profiling.timer",
    "build_profiler": "profiling.traces",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"forge_ray.{_HOMES[name]}"), name)
