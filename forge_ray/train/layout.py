"""How a job is laid out on its workers: shards, micro-batches, chunks of logits and compiling.

The engine and the memory estimate both ask here. Needs no torch.
"""

import itertools
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from forge_ray.config import Job
from forge_ray.models.shape import parameter_count

# Up to here, whole weights and gradients on every rank cost under 1 GiB.
SMALL_MODEL_PARAMETERS = 150_000_000
# Logits made at a time. A CPU wants them in its cache; a GPU wants large matmuls.
LOGITS_PER_CHUNK = {"cpu": 2**24, "cuda": 2**29}
MIN_TOKENS_PER_CHUNK = 256


def compiles(job: Job) -> bool:
    if job.train.compile is None:
        return job.model.preset != "tiny" or job.model.init_from is not None
    return job.train.compile


def reshards(job: Job, shard_count: int) -> bool:
    """If not, a step gathers the weights once and reduces the gradients once."""
    if job.train.reshard is None:
        return shard_count > 1 and parameter_count(job.model) > SMALL_MODEL_PARAMETERS
    return job.train.reshard


class WorkerSpec(NamedTuple):
    node: str
    device_type: str
    memory: int  # bytes for the model, its state and its activations
    gpu_name: str | None = None


class ReplicaLayout(NamedTuple):
    ranks: range  # that share one copy of the state
    reshards: bool


class Layout(NamedTuple):
    replicas: list[ReplicaLayout]
    micro_batches: list[int]  # the most rows at a time, by rank
    explanation: str


def choose_layout(job: Job, workers: Sequence[WorkerSpec]) -> Layout:
    """`workers` are by rank, with a node's side by side."""
    sizes = (
        [len(workers)] if job.train.sharding == "full" else Counter(each.node for each in workers).values()
    )
    bounds = [0, *itertools.accumulate(sizes)]
    replicas = [ReplicaLayout(range(a, b), reshards(job, b - a)) for a, b in itertools.pairwise(bounds)]
    rows = job.train.micro_batch or job.train.rows_per_rank(len(workers))
    return Layout(replicas, [rows] * len(workers), f"{len(replicas)} replica(s).")


def tokens_per_chunk(vocab_size: int, device_type: str) -> int:
    fitting = LOGITS_PER_CHUNK[device_type] // vocab_size
    return max(MIN_TOKENS_PER_CHUNK, fitting // MIN_TOKENS_PER_CHUNK * MIN_TOKENS_PER_CHUNK)


def accumulation_steps(total_rows: int, world_size: int, micro_batch: int | None) -> int:
    """Every rank runs as many micro-batches as the one with the most rows needs."""
    return -(-total_rows // (world_size * micro_batch)) if micro_batch else 1


def fewest_rows(job: Job) -> int:
    """A lower bound on the rows of a micro-batch, at any size that the group may have."""
    share = job.train.global_batch // job.most_workers
    if not (most := job.train.micro_batch):
        return share
    # The worst split is that of one row more than fits, on a rank that has one row fewer than the others.
    return min(share, max(most // 2, 1))
