"""How a job is laid out on its workers: replicas, micro-batches, and what a step then costs.

The run, the fit check and the dry run all ask `choose_layout`. Needs no torch.
"""

import itertools
from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence
from functools import cache, partial
from typing import NamedTuple

from forge_ray.config import Job
from forge_ray.config.parse import Settings, to_assignment, updated
from forge_ray.errors import BadInput
from forge_ray.metrics.lines import size
from forge_ray.models.shape import flops_per_token, is_custom, parameter_count
from forge_ray.train import memory
from forge_ray.train.memory import GIB, USABLE_SHARE, compiles, reshards, tokens_per_chunk

__all__ = [
    "Layout",
    "ReplicaLayout",
    "WorkerSpec",
    "accumulation_steps",
    "choose_layout",
    "compiles",
    "micro_batches_for",
    "reshards",
    "tokens_per_chunk",
    "warm_up_rows",
    "with_recomputation_settled",
    "workers_like",
]

ASSUMED_GBIT = 25
ASSUMED_MFU = 0.4
RECOMPUTED_WORK = 4 / 3  # a second forward pass
# A CPU gains nothing from more, and its memory is shared with everything else on the node.
MAX_CPU_TOKENS = 4096
MOST_WORKERS_ADVISED = 1024


class WorkerSpec(NamedTuple):
    node: str
    device_type: str
    memory: (
        int  # bytes for the model, its state and its activations: a GPU's own, or what a node's CPUs share
    )
    gpu_name: str | None = None
    host: str | None = None
    node_slots: int = 1  # the workers that its node has room for
    peak_tflops: float | None = None


class ReplicaLayout(NamedTuple):
    ranks: range  # that share one copy of the state
    reshards: bool


class Layout(NamedTuple):
    replicas: list[ReplicaLayout]
    micro_batches: list[int]  # the most rows at a time, by rank
    explanation: str
    device_bytes: int = 0  # the peak of tensors on the fullest device
    sent_bytes: int = 0  # in a step, by the node that sends the most
    network_seconds: float = 0
    compute_seconds: float | None = None  # None: a device's peak is unknown

    @property
    def step_seconds(self) -> float | None:
        return None if self.compute_seconds is None else self.compute_seconds + self.network_seconds


def choose_layout(
    job: Job, workers: Sequence[WorkerSpec], gbit: float = ASSUMED_GBIT, mfu: float = ASSUMED_MFU
) -> Layout:
    """The least traffic that memory allows. `workers` are by rank, with a node's side by side."""
    group = _Group(with_recomputation_settled(job, workers), workers)
    if not group.fits():
        raise BadInput(_refusal(group))
    fewest_nodes = group.layout(group.replicas(gathers_once=False), gbit, mfu)
    if not group.gathers_often(fewest_nodes.replicas):
        return fewest_nodes
    larger = group.replicas(gathers_once=True)
    if group.gathers_often(larger):
        return fewest_nodes
    return min(fewest_nodes, group.layout(larger, gbit, mfu), key=lambda each: each.sent_bytes)


def micro_batches_for(
    job: Job, workers: Sequence[WorkerSpec], replicas: list[ReplicaLayout], counts: Sequence[int]
) -> list[int] | None:
    """By rank, where the ranks take these numbers of rows. None if that does not fit."""
    group, sizes = _Group(job, workers), []
    for replica in replicas:
        rows = max(counts[rank] for rank in replica.ranks)
        sizes += (own := group.micro_batches(replica, len(replicas), rows))
        if not group.holds(replica, len(replicas), own, rows):
            return None
    return sizes


def with_recomputation_settled(job: Job, workers: Sequence[WorkerSpec]) -> Job:
    """Left open, it is on if `min_workers` of any kind need it. So a resize alone compiles nothing anew."""
    if job.train.activation_checkpointing is not None:
        return job
    off, on = (updated(job, {"train.activation_checkpointing": each}) for each in (False, True))
    for kind in {(each.device_type, each.memory, each.node_slots): each for each in workers}.values():
        fewest = workers_like(kind, job.cluster.min_workers)
        if not _Group(off, fewest).fits() and (_Group(on, fewest).fits() or not _Group(off, workers).fits()):
            return on
    return off


def workers_like(spec: WorkerSpec, count: int) -> list[WorkerSpec]:
    """On as few nodes as have room for them."""
    nodes = [spec._replace(node=f"{spec.node}/{number}") for number in range(-(-count // spec.node_slots))]
    return [nodes[rank // spec.node_slots] for rank in range(count)]


def accumulation_steps(total_rows: int, world_size: int, micro_batch: int | None) -> int:
    """Every rank runs as many micro-batches as the one with the most rows needs."""
    return -(-total_rows // (world_size * micro_batch)) if micro_batch else 1


def warm_up_rows(job: Job, spec: WorkerSpec) -> list[int]:
    """Compiled code serves any row count except exactly 1: so a usual count, and 1 if a group may meet it."""
    if not compiles(job):
        return [1]
    fewest = job.cluster.min_workers
    group = _Group(job, workers_like(spec, fewest))
    rows, room = group.most_rows, min(group.rooms)

    def largest(room: int, shards: int, *, resharding: bool) -> int:
        return min(rows, group.largest_micro_batch(room, shards, 2, rows, resharding, accumulates=True))

    usual = largest(room, fewest, resharding=reshards(job, fewest))
    # Only a built-in model is warmed up with one layer, which leaves room for a second row.
    if not is_custom(job.model) and largest(spec.memory, job.most_workers, resharding=True) > 1:
        usual = max(usual, 2)
    sharers = min(spec.node_slots, job.most_workers) if spec.device_type == "cpu" else 1
    tightest = largest(spec.memory // sharers, sharers, resharding=False)
    return [usual, 1] if usual > 1 and fewest_rows(job, tightest) <= 1 else [usual]


def fewest_rows(job: Job, micro_batch: int | None = None) -> int:
    """A lower bound on the rows of a micro-batch, at any size that the group may have."""
    share = job.train.global_batch // job.most_workers
    most = job.train.micro_batch or micro_batch
    if not most or most >= job.train.rows_per_rank(job.cluster.min_workers):
        return share
    # The worst split is that of one row more than fits, on a rank that has one row fewer than the others.
    return min(share, max(most // 2, 1))


class _Group:
    """What a job needs of these workers, in each way that it could be laid out."""

    def __init__(self, job: Job, workers: Sequence[WorkerSpec]) -> None:
        self.job, self.workers, self.device_type = job, workers, workers[0].device_type
        counts = Counter(each.node for each in workers)
        bounds = [0, *itertools.accumulate(counts.values())]
        self.nodes = [range(*pair) for pair in itertools.pairwise(bounds)]
        self.rooms = [
            each.memory // (counts[each.node] if each.device_type == "cpu" else 1) for each in workers
        ]
        self.everyone = range(len(workers))
        self.most_rows = job.train.rows_per_rank(min(job.cluster.min_workers, len(workers)))
        self._tensor_bytes = cache(partial(memory.device_bytes, job, device_type=self.device_type))
        self._staging_bytes = cache(partial(memory.staging_bytes, job))

    def fits(self) -> bool:
        return self.shortage() is None

    def shortage(self) -> tuple[int, int] | None:
        """A rank that has too little even in the most frugal layout, and the bytes that it needs."""
        is_lone = self.job.train.sharding != "hybrid" or len(self.nodes) == 1
        for ranks in [self.everyone] if is_lone else self.nodes:
            need = min(
                self._least_bytes(len(ranks), each, is_lone) for each in self._resharding_options(ranks)
            )
            if need > self._room(ranks):
                return min(ranks, key=self.rooms.__getitem__), need
        return None

    def replicas(self, *, gathers_once: bool) -> list[ReplicaLayout]:
        """Each as small as it can be. With `gathers_once`, one that spans nodes grows until it can do so."""

        def replica_on(start: int, stop: int) -> ReplicaLayout | None:
            found = self._replica(range(start, stop), is_lone=False)
            return None if found and gathers_once and self.gathers_often([found]) else found

        replicas: list[ReplicaLayout] = []
        start = 0  # of the ranks that are in no replica yet
        for node in [] if self.job.train.sharding == "full" else self.nodes:
            # A node that can hold the state stays alone, if the replica before it can take what is left over.
            has_leftovers = replicas and start < node.start and replica_on(node.start, node.stop)
            if has_leftovers and (joined := replica_on(replicas[-1].ranks.start, node.start)):
                replicas[-1], start = joined, node.start
            if found := replica_on(start, node.stop):
                replicas.append(found)
                start = node.stop
        while replicas and start < self.everyone.stop:
            start = replicas.pop().ranks.start
            if joined := replica_on(start, self.everyone.stop):
                replicas.append(joined)
                break
        if len(replicas) > 1 or (replicas and len(self.nodes) == 1):
            return replicas
        lone = self._replica(self.everyone, is_lone=True)
        assert lone
        return [lone]

    def gathers_often(self, replicas: list[ReplicaLayout]) -> bool:
        """Whether any of them sends weights over the network for each micro-batch."""
        return any(each.reshards and self._spans_nodes(each.ranks) for each in replicas)

    def layout(self, replicas: list[ReplicaLayout], gbit: float, mfu: float) -> Layout:
        job, count = self.job, len(replicas)
        rows = job.train.rows_per_rank(len(self.workers))
        micro_batches: list[int] = []
        device_bytes = sent_bytes = 0
        for replica in replicas:
            sizes = self.micro_batches(replica, count, rows)
            micro_batches += sizes
            passes = -(-rows // min(sizes))
            peak = self._tensor_bytes(
                len(replica.ranks),
                min(max(sizes), rows),
                resharding=replica.reshards,
                accumulates=passes > 1,
                exchanges=count > 1,
            )
            device_bytes = max(device_bytes, peak)
            sent_bytes = max(sent_bytes, self._sent_bytes(replica, count, passes))
        peaks = [job.metrics.peak_tflops or each.peak_tflops or 0 for each in self.workers]
        compute_seconds = None
        if all(peaks):
            flops = rows * job.data.seq_len * flops_per_token(job.model, job.data.seq_len)
            work = RECOMPUTED_WORK if job.train.activation_checkpointing else 1
            compute_seconds = work * flops / (min(peaks) * 1e12) / mfu
        network_seconds = 8 * sent_bytes / (gbit * 1e9)
        layout = Layout(
            replicas, micro_batches, "", device_bytes, sent_bytes, network_seconds, compute_seconds
        )
        recomputing = " Activation checkpointing is on." if job.train.activation_checkpointing else ""
        costs = _costs(layout, rows, gbit, mfu)
        return layout._replace(explanation=f"{self._choice(replicas)}{recomputing} {costs}")

    def largest_micro_batch(
        self, room: int, shards: int, replica_count: int, rows: int, resharding: bool, *, accumulates: bool
    ) -> int:
        """1 if none fits. With `accumulates`, another rank of the replica needs more than one pass."""
        if self.job.train.micro_batch:
            return self.job.train.micro_batch
        most = (
            rows if self.device_type == "cuda" else min(rows, max(1, MAX_CPU_TOKENS // self.job.data.seq_len))
        )

        def is_too_large(micro_batch: int) -> bool:
            sums = accumulates or micro_batch < rows
            return self._bytes(shards, replica_count, micro_batch, resharding, sums, replica_count > 1) > room

        # All rows at once are tried apart, since they need no room for summed gradients.
        return max(1, bisect_left(range(1, most), True, key=is_too_large)) if is_too_large(most) else most

    def micro_batches(self, replica: ReplicaLayout, replica_count: int, rows: int) -> list[int]:
        """For each rank the largest that fits, evened out over the step."""
        if self.job.train.micro_batch:
            return [self.job.train.micro_batch] * len(replica.ranks)

        @cache
        def largest(room: int, accumulates: bool) -> int:
            return self.largest_micro_batch(
                room, len(replica.ranks), replica_count, rows, replica.reshards, accumulates=accumulates
            )

        accumulates = largest(self._room(replica.ranks), False) < rows
        passes = [-(-rows // largest(self.rooms[rank], accumulates)) for rank in replica.ranks]
        return [-(-rows // each) for each in passes]

    def holds(self, replica: ReplicaLayout, replica_count: int, micro_batches: list[int], rows: int) -> bool:
        step = (replica.reshards, min(micro_batches) < rows, replica_count > 1)
        return all(
            self._bytes(len(replica.ranks), replica_count, min(size, rows), *step) <= self.rooms[rank]
            for rank, size in zip(replica.ranks, micro_batches, strict=True)
        )

    def _replica(self, ranks: range, *, is_lone: bool) -> ReplicaLayout | None:
        for resharding in self._resharding_options(ranks):
            if self._least_bytes(len(ranks), resharding, is_lone) <= self._room(ranks):
                return ReplicaLayout(ranks, resharding)
        return None

    def _resharding_options(self, ranks: range) -> list[bool]:
        """The better first. Within a node, gathering is cheap, and the memory is worth more as rows."""
        if self.job.train.reshard is not None:
            return [self.job.train.reshard]
        return [True] if not self._spans_nodes(ranks) and reshards(self.job, len(ranks)) else [False, True]

    def _least_bytes(self, shards: int, resharding: bool, is_lone: bool) -> int:
        """At the worst size of the group, so that a replica stays as it is while other nodes come and go."""
        micro_batch = min(self.job.train.micro_batch or 1, self.most_rows)
        replica_count = 1 if is_lone else -(-self.job.cluster.min_workers // shards)
        accumulates = micro_batch < self.most_rows
        return self._bytes(shards, replica_count, micro_batch, resharding, accumulates, not is_lone)

    def _bytes(
        self,
        shards: int,
        replica_count: int,
        micro_batch: int,
        resharding: bool,
        accumulates: bool,
        exchanges: bool,
    ) -> int:
        tensors = self._tensor_bytes(
            shards, micro_batch, resharding=resharding, accumulates=accumulates, exchanges=exchanges
        )
        buffers = self._staging_bytes(shards, replica_count) if self.device_type == "cpu" else 0
        return int(tensors / USABLE_SHARE) + buffers

    def _room(self, ranks: range) -> int:
        """Shards are equal, so the smallest device decides."""
        return min(self.rooms[ranks.start : ranks.stop])

    def _spans_nodes(self, ranks: range) -> bool:
        return self.workers[ranks[0]].node != self.workers[ranks[-1]].node

    def _sent_bytes(self, replica: ReplicaLayout, replica_count: int, passes: int) -> int:
        """By the replica's largest node. FSDP's collectives are rings, which leave each node once."""
        shards, width = len(replica.ranks), memory.compute_width(self.job, self.device_type)
        on_node = max(Counter(self.workers[rank].node for rank in replica.ranks).values())
        per_parameter = 2 * (replica_count - 1) / replica_count * width * on_node / shards
        if on_node < shards:
            gather, reduction = 4 if self.job.model.module else width, 4
            within = passes * (2 * gather + reduction) if replica.reshards else gather + reduction
            per_parameter += within * (shards - 1) / shards
        return round(per_parameter * parameter_count(self.job.model))

    def _choice(self, replicas: list[ReplicaLayout]) -> str:
        sizes = _span([len(each.ranks) for each in replicas])
        if len(self.nodes) == 1:
            return f"One replica of {sizes} worker(s), since there is one node."
        if len(replicas) == len(self.nodes):
            return f"{len(replicas)} replicas of {sizes} worker(s), since each node can hold the state."
        if self.job.train.sharding == "full":
            reason = "train.sharding is full"
        else:
            reason = "not every node can hold the state"
        if not self.gathers_often(replicas):
            gathers = "once a step"
        elif self.job.train.reshard:
            gathers = "for each micro-batch, as train.reshard asks"
        else:
            gathers = "for each micro-batch, to save memory"
        return (
            f"{len(replicas)} replica(s) of {sizes} workers on {len(self.nodes)} nodes, since {reason}; "
            f"weights cross the network {gathers}."
        )


def _span(numbers: Sequence[int]) -> str:
    return " to ".join(map(str, sorted({min(numbers), max(numbers)})))


def _costs(layout: Layout, rows: int, gbit: float, mfu: float) -> str:
    parts = [f"Micro-batches have {_span([min(each, rows) for each in layout.micro_batches])} row(s)"]
    if layout.compute_seconds is not None:
        parts.append(f"a step should compute for {layout.compute_seconds:.3g} s at {mfu:.0%} MFU")
    if layout.sent_bytes:
        parts.append(
            f"a node sends {size(layout.sent_bytes)} a step, "
            f"which takes {layout.network_seconds:.3g} s at {gbit:g} Gbit/s"
        )
    return "; ".join(parts) + "."


def _refusal(group: _Group) -> str:
    shortage = group.shortage()
    assert shortage
    (rank, need), count = shortage, len(group.workers)
    worker = group.workers[rank]
    at = (
        f"at cluster.min_workers={count}" if count == group.job.cluster.min_workers else f"at {count} workers"
    )
    device = (worker.gpu_name or "host memory") + (f" on {worker.host}" if worker.host else "")
    fixes = _what_would_fit(group.job, list(group.workers), worker)
    return (
        f"The model does not fit: {at} a worker needs {need / GIB:.1f} GiB "
        f"and has {group.rooms[rank] / GIB:.1f} GiB ({device}). "
        + (f"It would fit with {', or with '.join(fixes)}." if fixes else "It needs more memory a worker.")
    )


def _what_would_fit(job: Job, workers: list[WorkerSpec], tightest: WorkerSpec) -> list[str]:
    """Ever more changes to the step, each with the fewest workers that then suffice, as settings to type."""
    changes: list[Settings] = [{}]
    if (job.train.micro_batch or 1) > 1:
        changes.append({"train.micro_batch": 1})
    if job.train.sharding == "hybrid":
        changes.append(changes[-1] | {"train.sharding": "auto"})
    if job.train.reshard is False:
        changes.append(changes[-1] | {"train.reshard": True})
    if not job.train.activation_checkpointing:
        changes.append(changes[-1] | {"train.activation_checkpointing": True})
    changes += [
        changes[-1] | {"data.seq_len": job.data.seq_len >> halvings}
        for halvings in (1, 2, 3, 4)
        if job.data.seq_len >> halvings
    ]
    # More workers would first fill the last node.
    last = workers[-1]
    grown = workers + [last] * (last.node_slots - sum(each.node == last.node for each in workers))
    grown += workers_like(tightest._replace(node="new"), MOST_WORKERS_ADVISED - len(grown))

    def on(count: int) -> Settings:
        settings: Settings = {"cluster.min_workers": count} if count > len(workers) else {}
        return settings | (
            {"cluster.max_workers": count} if count > (job.cluster.max_workers or count) else {}
        )

    def fits(change: Settings, count: int) -> bool:
        return _Group(updated(job, change | on(count)), grown[:count]).fits()

    fixes: list[Settings] = []
    if tightest.device_type == "cpu":  # each worker takes from its neighbours' memory
        fewer = range(len(workers) - 1, job.cluster.min_workers - 1, -1)
        first = bisect_left(fewer, True, key=partial(fits, {}))
        fixes += [{"cluster.max_workers": count} for count in fewer[first : first + 1]]
    counts = range(len(workers), max(len(workers), MOST_WORKERS_ADVISED) + 1)
    for change in changes:
        if fixes and "data.seq_len" in change:  # which makes it another model, so it is the last resort
            break
        first = bisect_left(counts, True, key=partial(fits, change))
        if first < len(counts):
            fixes.append(change | on(counts[first]))
            counts = counts[:first]  # a further change is worth naming only if it needs fewer
    return [" ".join(to_assignment(*setting) for setting in each.items()) for each in fixes]
