"""The hub's latest numbers as Ray metrics, for Prometheus."""

import math
import re
import time
from typing import Any

from ray.util.metrics import Gauge

from forge_ray.metrics.lines import BUILT_IN

# Names that users choose would make a new series each, so only these groups are exported.
GROUPS = ("train/", "smoothed/", "time/", "gpu/", "host/", "cluster/", "moe/")
EVALUATION = ("eval/loss", "eval/perplexity")
MOST_OWN_NAMES = 100  # in those groups
PER_RANK = (
    "compute_sec",
    "data_loading_sec",
    "host/rss_gb",
    "gpu/max_reserved_share",
    "gpu/utilization",
    "gpu/temperature_c",
)


class Gauges:
    """Ray drops a series that is no longer set, which clears departed ranks and ended runs."""

    def __init__(self, run_name: str, checkpoint_interval: float) -> None:
        self._run_name, self._checkpoint_interval = run_name, checkpoint_interval
        self._own_names: set[str] = set()
        self._began = time.time()
        self._last_spike: float | None = None
        self._gauges: dict[str, Gauge] = {}

    def publish(self, summary: dict[str, Any]) -> None:
        self._set("step", summary["step"])
        self._set("seconds_since_step", time.time() - max(summary["step_time"] or 0, self._began))
        self._set("checkpoint_interval_sec", self._checkpoint_interval)
        if spikes := [event["time"] for event in summary["events"] if event["kind"] == "spike"]:
            self._last_spike = max(spikes)
        if self._last_spike:
            self._set("seconds_since_spike", time.time() - self._last_spike)
        for name, value in summary["metrics"].items():
            if name in EVALUATION or (name.startswith(GROUPS) and self._admit(name)):
                self._set(name, value)
        for worker in summary["workers"]:
            for name in PER_RANK:
                self._set(f"rank/{name}", worker.get(name), rank=str(worker["rank"]), host=worker["host"])

    def _admit(self, name: str) -> bool:
        if BUILT_IN.fullmatch(name):
            return True
        if len(self._own_names) < MOST_OWN_NAMES:
            self._own_names.add(name)
        return name in self._own_names

    def _set(self, name: str, value: float | None, **tags: str) -> None:
        if value is None or not math.isfinite(value):
            return
        tags["run"] = self._run_name
        if name not in self._gauges:
            self._gauges[name] = Gauge("forge_" + re.sub(r"[^a-zA-Z0-9]", "_", name), name, tuple(tags))
        self._gauges[name].set(value, tags)
