"""How much memory a rank needs, on its device and on the host. Needs no torch."""

import math

from forge_ray.config import Job
from forge_ray.models.args import model_args
from forge_ray.models.kernels import has_flash_attention
from forge_ray.models.shape import parameter_count

GIB = 2**30
# The rest is left to fragmentation, the CUDA context and NCCL's buffers.
USABLE_SHARE = 0.85
# A weight and two optimizer moments, in float32.
STATE_BYTES_PER_PARAMETER = 12
EXCHANGE_SCRATCH_BYTES = 64 * 2**20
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
    """The default within a node. If not, a step gathers the weights once and reduces the gradients once."""
    if job.train.reshard is None:
        return shard_count > 1 and parameter_count(job.model) > SMALL_MODEL_PARAMETERS
    return job.train.reshard


def tokens_per_chunk(vocab_size: int, device_type: str) -> int:
    fitting = LOGITS_PER_CHUNK[device_type] // vocab_size
    return max(MIN_TOKENS_PER_CHUNK, fitting // MIN_TOKENS_PER_CHUNK * MIN_TOKENS_PER_CHUNK)


def compute_width(job: Job, device_type: str) -> int:
    """Left open, a CPU may have no bf16. A GPU without it is given float32 before it is asked about."""
    return 2 if job.train.dtype == "bfloat16" or (job.train.dtype, device_type) == ("auto", "cuda") else 4


def state_bytes(job: Job) -> int:
    return STATE_BYTES_PER_PARAMETER * parameter_count(job.model)


def staging_bytes(job: Job, shard_count: int, replica_count: int = 1) -> int:
    """A worker's host buffers: one for its part of a checkpoint and, in a lone replica, one for snapshots."""
    if replica_count == 1:
        return (1 + job.checkpoint.snapshots) * state_bytes(job) // shard_count
    return state_bytes(job) // (shard_count if shard_count > 1 else replica_count)


def snapshot_bytes(job: Job, shard_count: int, replica_count: int, node_count: int) -> int:
    """Object store for each worker: the last two snapshots of its shard, and of one on another node."""
    if replica_count > 1 or not job.checkpoint.snapshots:
        return 0
    return 2 * min(2, node_count) * state_bytes(job) // shard_count


def device_bytes(
    job: Job,
    shards: int,
    micro_batch: int,
    device_type: str,
    *,
    resharding: bool | None = None,
    accumulates: bool | None = None,
    exchanges: bool = False,
) -> int:
    """The peak of one rank's tensors in a replica of `shards` ranks: by default, a lone one on one node."""
    args, total = model_args(job.model), parameter_count(job.model)
    width = compute_width(job, device_type)
    root = min(total, args.vocab_size * args.dim * (1 if args.tie_embeddings else 2))
    block = (total - root) // args.n_layers
    if resharding is None:
        resharding = reshards(job, shards)
    if accumulates is None:
        accumulates = job.train.rows_per_rank(shards) > micro_batch

    moments = 8 * total if job.optimizer.name == "adamw" else 4 * (total + root)
    state = (4 * total + moments) // shards
    gradients = 4 * total // (shards if resharding or not accumulates else 1)
    gathered = (4 if job.model.module else width) * (root + (2 * block if resharding else total - root))

    tokens = micro_batch * job.data.seq_len // job.train.context_parallel
    has_flash = has_flash_attention(device_type, width == 2, args.head_dim)
    per_block = tokens * _block_bytes_per_token(
        job, width, repeats_keys=device_type == "cuda" and not has_flash
    )
    if job.train.activation_checkpointing:
        saved, recomputed = args.n_layers * tokens * args.dim * width, per_block
    else:
        saved, recomputed = args.n_layers * per_block, 0
    if job.data.mask_documents and (job.model.block or not has_flash):
        saved += micro_batch * job.data.seq_len**2 * width
    chunk = tokens if job.model.module else min(tokens, tokens_per_chunk(args.vocab_size, device_type))
    # Besides a logit: its gradient, or the float32 values on the way there.
    beside_logit = 8 if job.model.module else width if compiles(job) else 13
    logits = chunk * args.vocab_size * (width + beside_logit)
    head_gradient = args.vocab_size * args.dim * width

    before_backward = state + gathered + saved + head_gradient + (gradients if accumulates else 0)
    in_loss = before_backward + logits + tokens * args.dim * (8 + 2 * width)
    in_last_block = before_backward + recomputed + max(per_block // 2, block * (width + 4) - per_block)
    # The embeddings' gradient comes last, when all others exist. Tied halves are summed, then it is reduced.
    finished = state + gradients - (0 if accumulates else 4 * root // shards)
    in_embedding = finished + width * root * (4 if args.tie_embeddings else 2)
    in_reduction = finished + 4 * root + max(width * root, 4 * root // shards)
    in_exchange = state + (4 + width) * total // shards + EXCHANGE_SCRATCH_BYTES if exchanges else 0
    return max(in_loss, in_last_block, in_embedding, in_reduction, in_exchange)


def swapped_bytes_per_token(job: Job, width: int) -> int:
    """What a rank of a team hands over in all blocks, in the forward and the backward pass."""
    args = model_args(job.model)
    return 2 * args.n_layers * width * 2 * (args.n_heads * args.head_dim + _team_keys(job))


def _team_keys(job: Job) -> int:
    """Key heads are repeated until each rank of a team gets a whole number of them."""
    args = model_args(job.model)
    return math.lcm(args.n_kv_heads, job.train.context_parallel) * args.head_dim


def _block_bytes_per_token(job: Job, width: int, *, repeats_keys: bool) -> int:
    """What a block keeps for its backward pass."""
    args = model_args(job.model)
    queries, keys = args.n_heads * args.head_dim, args.n_kv_heads * args.head_dim
    attention = 2 * queries + 2 * (queries if repeats_keys else _team_keys(job))
    if job.train.context_parallel > 1:  # the output, both before and after it is swapped back
        attention += queries
    normed = 2 * args.dim + (queries + keys) * args.qk_norm
    used = args.top_k if args.n_experts else 1
    routed = 2 * used * args.dim if args.n_experts else 0
    values = 2 * args.dim + normed + attention + routed + 3 * used * args.ffn_dim
    if compiles(job):
        return width * values
    # Eager code also keeps the gate's activation, and float32 copies inside each norm.
    return width * (values + used * args.ffn_dim) + (8 - width) * normed
