"""What a job needs of a group of workers, in each way that it could be laid out."""

import itertools
from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence
from functools import cache, partial
from typing import NamedTuple

from forge_ray.config import Job
from forge_ray.models.shape import flops_per_token, parameter_count
from forge_ray.train import memory
from forge_ray.train.memory import USABLE_SHARE, reshards

RECOMPUTED_WORK = 4 / 3  # a second forward pass
# A CPU gains nothing from more, and its memory is shared with everything else on the node.
MAX_CPU_TOKENS = 4096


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

    def teams(self, size: int) -> list[range]:
        """The ranks of each share their rows. Those that are left over only hold their part of the state."""
        return [self.ranks[first : first + size] for first in range(0, len(self.ranks) - size + 1, size)]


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


def teams_of(replicas: list[ReplicaLayout], size: int) -> list[range]:
    return [team for each in replicas for team in each.teams(size)]


def workers_like(spec: WorkerSpec, count: int) -> list[WorkerSpec]:
    """On as few nodes as have room for them."""
    nodes = [spec._replace(node=f"{spec.node}/{number}") for number in range(-(-count // spec.node_slots))]
    return [nodes[rank // spec.node_slots] for rank in range(count)]


class Group:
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

    def rows(self, replicas: list[ReplicaLayout]) -> int:
        """The largest share of a step's rows that a team gets."""
        return -(-self.job.train.global_batch // len(teams_of(replicas, self.job.train.context_parallel)))

    def gathers_often(self, replicas: list[ReplicaLayout]) -> bool:
        """Whether any of them sends weights over the network for each micro-batch."""
        return any(each.reshards and self._spans_nodes(each.ranks) for each in replicas)

    def layout(self, replicas: list[ReplicaLayout], gbit: float, mfu: float) -> Layout:
        job, count = self.job, len(replicas)
        team_size = job.train.context_parallel
        rows = self.rows(replicas)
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
            sent_bytes = max(sent_bytes, self._sent_bytes(replica, count, passes, rows))
        peaks = [job.metrics.peak_tflops or each.peak_tflops or 0 for each in self.workers]
        compute_seconds = None
        if all(peaks):
            flops = rows * job.data.seq_len * flops_per_token(job.model, job.data.seq_len)
            work = RECOMPUTED_WORK if job.train.activation_checkpointing else 1
            compute_seconds = work * flops / (team_size * min(peaks) * 1e12) / mfu
        network_seconds = 8 * sent_bytes / (gbit * 1e9)
        return Layout(replicas, micro_batches, "", device_bytes, sent_bytes, network_seconds, compute_seconds)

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
        if len(ranks) < self.job.train.context_parallel:
            return None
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
        accumulates = micro_batch < self.most_rows or self.job.train.context_parallel > 1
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

    def _sent_bytes(self, replica: ReplicaLayout, replica_count: int, passes: int, rows: int) -> int:
        """By the replica's largest node. FSDP's collectives are rings, which leave each node once."""
        shards, width = len(replica.ranks), memory.compute_width(self.job, self.device_type)
        on_node = max(Counter(self.workers[rank].node for rank in replica.ranks).values())
        per_parameter = 2 * (replica_count - 1) / replica_count * width * on_node / shards
        if on_node < shards:
            gather, reduction = 4 if self.job.model.module else width, 4
            within = passes * (2 * gather + reduction) if replica.reshards else gather + reduction
            per_parameter += within * (shards - 1) / shards
        team_size = self.job.train.context_parallel
        tokens = on_node * rows * self.job.data.seq_len / team_size
        swapped = tokens * memory.swapped_bytes_per_token(self.job, width) * max(0, 1 - on_node / team_size)
        return round(per_parameter * parameter_count(self.job.model) + swapped)
