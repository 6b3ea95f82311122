"""How a job is laid out on its workers: shards, micro-batches, chunks of logits and compiling.

The engine and the memory estimate both ask here. Needs no torch.
"""

from collections import Counter
from collections.abc import Sequence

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


def shard_count(job: Job, world_size: int, node_ids: Sequence[str]) -> int:
    """Ranks that share one copy of the state. Replicas must be alike, so unequal nodes shard fully."""
    node_sizes = set(Counter(node_ids).values()) if job.train.sharding == "hybrid" else set()
    return node_sizes.pop() if len(node_sizes) == 1 else world_size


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
