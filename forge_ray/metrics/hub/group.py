"""The current worker group: who is in it, and what their devices last measured."""

import statistics
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from forge_ray.metrics.reports import Batch, StepReport, Worker

# Any other name gives the worst rank.
REDUCTIONS: dict[str, Callable[[Sequence[float]], float]] = {
    "gpu/num_alloc_retries": sum,
    "gpu/num_ooms": sum,
    "gpu/energy_kwh": sum,
    "gpu/throttled": sum,
    "gpu/utilization": statistics.fmean,
    "gpu/power_w": statistics.fmean,
}
WITH_MEAN_AND_MIN = ("gpu/allocated_gb", "gpu/peak_gb", "gpu/reserved_gb", "host/rss_gb")
# Highest values since the last logged step. The rest are readings of the moment.
INTERVAL_PEAKS = (
    "gpu/max_active_gb",
    "gpu/max_active_share",
    "gpu/max_reserved_gb",
    "gpu/max_reserved_share",
    "gpu/throttled",
)


class Group:
    def __init__(self) -> None:
        self.workers: dict[int, Worker] = {}
        self._samples: dict[int, dict[str, float]] = {}
        self._peaks: dict[int, dict[str, float]] = {}
        self._last_steps: dict[int, StepReport] = {}

    def add(self, batch: Batch) -> None:
        rank = batch.worker.rank
        self.workers[rank] = batch.worker
        if batch.sample:
            self._samples[rank] = batch.sample
            peaks = self._peaks.setdefault(rank, {})
            for name in INTERVAL_PEAKS:
                if name in batch.sample:
                    peaks[name] = max(peaks.get(name, 0), batch.sample[name])
        last = self._last_steps.get(rank)
        newest = next((each for each in reversed(batch.steps) if each.is_step and not each.origin), None)
        if newest and (last is None or newest.number > last.number):
            self._last_steps[rank] = newest

    @property
    def anyone(self) -> Worker:
        return next(iter(self.workers.values()))

    @property
    def is_complete(self) -> bool:
        return len(self.workers) == self.anyone.world_size

    def peak_tflops(self) -> float | None:
        peaks = [worker.peak_tflops for worker in self.workers.values()]
        return sum(peaks) if self.is_complete and all(peaks) else None

    def take_metrics(self) -> dict[str, float]:
        """Memory and device metrics over all ranks. Starts a new interval for the peaks."""
        values: dict[str, list[float]] = {}
        for rank, sample in self._samples.items():
            for name, value in (sample | self._peaks.pop(rank, {})).items():
                values.setdefault(name, []).append(value)
        metrics = {name: REDUCTIONS.get(name, max)(each) for name, each in values.items()}
        for name in values.keys() & WITH_MEAN_AND_MIN:
            metrics[f"{name}_mean"] = statistics.fmean(values[name])
            metrics[f"{name}_min"] = min(values[name])
        return metrics

    def table(self) -> list[dict[str, Any]]:
        rows = []
        for rank, worker in sorted(self.workers.items()):
            row: dict[str, Any] = {"rank": rank, "pid": worker.pid, "node_id": worker.node_id}
            row |= {"host": worker.host, "device": worker.device, **self._samples.get(rank, {})}
            if last := self._last_steps.get(rank):
                row |= {"step": last.step, "tokens": last.tokens, "loss": last.loss}
                row |= {"compute_sec": last.compute_sec, "data_loading_sec": last.data_loading_sec}
            rows.append({name: value for name, value in row.items() if value is not None})
        return rows

    def devices(self) -> str:
        kinds = Counter((worker.device, worker.peak_source) for worker in self.workers.values())
        listed = ", ".join(f"{count} x {device}" for (device, _), count in kinds.items())
        sources = ", ".join(sorted({source for _, source in kinds}))
        if not (peak := self.peak_tflops()):
            return listed
        return f"{listed}; peak {peak:{',.0f' if peak >= 100 else '.3g'}} TFLOP/s in all ({sources})"
