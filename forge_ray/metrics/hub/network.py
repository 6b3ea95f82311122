"""What the exchange of gradients between nodes costs, and whether that bounds the run."""

import math
import statistics
from collections import Counter, deque
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from forge_ray.metrics.hub.join import Joined
from forge_ray.metrics.reports import Worker

FEWEST_STEPS = 10
BOUND_SHARE = 0.3
# Lower, so that a run near the limit does not go in and out of its alert.
NO_LONGER_BOUND_SHARE = 0.25


class Traffic(NamedTuple):
    """Of one step."""

    network_sec: float
    step_sec: float
    sent_bytes: int  # by the busiest node


class Network:
    """Its window outlives a regroup that leaves as many workers and nodes, since the traffic is the same."""

    def __init__(self, window: int) -> None:
        self.shape = (0, 0)  # workers and nodes
        self._shares: deque[float] = deque(maxlen=max(window, FEWEST_STEPS))
        self._is_bound = False

    def add(self, step: Joined, seconds: float, workers: Mapping[int, Worker]) -> Traffic | None:
        """None where a rank's report is missing, or no replicas exchanged gradients between nodes."""
        if not step.is_complete:
            return None
        sent: Counter[str] = Counter()
        for rank, report in step.reports.items():
            sent[workers[rank].node_id] += report.sent_bytes or 0
        waits = [each.exchange_sec for each in step.reports.values() if each.exchange_sec is not None]
        is_measured = len(waits) == step.world_size and all(0 <= wait < math.inf for wait in waits)
        if (shape := (step.world_size, len(sent))) != self.shape or not waits:
            self.shape, self._is_bound = shape, False
            self._shares.clear()
        if not (is_measured and len(sent) > 1 and seconds > 0):
            return None
        # The rank that came last waited for nobody. The others' extra time went to stragglers.
        traffic = Traffic(min(*waits, seconds), seconds, max(sent.values()))
        self._shares.append(traffic.network_sec / seconds)
        if len(self._shares) >= FEWEST_STEPS:
            limit = NO_LONGER_BOUND_SHARE if self._is_bound else BOUND_SHARE
            self._is_bound = statistics.median(self._shares) > limit
        return traffic

    def metrics(self, interval: Sequence[Traffic]) -> dict[str, float]:
        metrics: dict[str, float] = {}
        if interval:
            network_sec, step_sec, sent_bytes = map(sum, zip(*interval, strict=True))
            metrics["time/network_sec"] = network_sec / len(interval)
            metrics["time/network_share"] = network_sec / step_sec
            metrics["cluster/sent_gb"] = sent_bytes / len(interval) / 2**30
            if network_sec:
                metrics["cluster/network_gbit_per_sec"] = 8 * sent_bytes / network_sec / 1e9
        if len(self._shares) >= FEWEST_STEPS:
            metrics["smoothed/network_share"] = statistics.median(self._shares)
            metrics["cluster/network_bound"] = float(self._is_bound)
        return metrics
