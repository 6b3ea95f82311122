"""How much memory a rank needs, worked out without torch, and the micro-batch that follows."""

from bisect import bisect_left

from forge_ray.config import Job
from forge_ray.models.args import model_args
from forge_ray.models.kernels import has_flash_attention
from forge_ray.models.shape import parameter_count
from forge_ray.train import layout

# The rest is left to fragmentation, the CUDA context and NCCL's buffers.
USABLE_SHARE = 0.85
# A CPU gains nothing from more, and its memory is shared with everything else on the node.
MAX_CPU_TOKENS = 4096


def device_bytes(
    job: Job, world_size: int, micro_batch: int, device_type: str, ranks_per_node: int | None = None
) -> int:
    """The peak of one rank's tensors. Hybrid sharding needs `ranks_per_node`, and assumes 1 without it."""
    args, total = model_args(job.model), parameter_count(job.model)
    shards = min(world_size, ranks_per_node or 1) if job.train.sharding == "hybrid" else world_size
    # Left open, a CPU may have no bf16. A GPU without it is given float32 before it is asked about.
    width = 2 if job.train.dtype == "bfloat16" or (job.train.dtype, device_type) == ("auto", "cuda") else 4
    root = min(total, args.vocab_size * args.dim * (1 if args.tie_embeddings else 2))
    block = (total - root) // args.n_layers
    reshards = layout.reshards(job, shards)
    accumulates = job.train.rows_per_rank(world_size) > micro_batch

    moments = 8 * total if job.optimizer.name == "adamw" else 4 * (total + root)
    state = (4 * total + moments) // shards
    gradients = 4 * total // (shards if reshards or not accumulates else 1)
    gathered = (4 if job.model.module else width) * (root + (2 * block if reshards else total - root))

    tokens = micro_batch * job.data.seq_len
    has_flash = has_flash_attention(device_type, width == 2, args.head_dim)
    per_block = tokens * _block_bytes_per_token(
        job, width, repeats_keys=device_type == "cuda" and not has_flash
    )
    if job.train.activation_checkpointing:
        saved, recomputed = args.n_layers * tokens * args.dim * width, per_block
    else:
        saved, recomputed = args.n_layers * per_block, 0
    if job.data.mask_documents and (job.model.block or not has_flash):
        saved += tokens * job.data.seq_len * width
    chunk = tokens if job.model.module else min(tokens, layout.tokens_per_chunk(args.vocab_size, device_type))
    # Besides a logit: its gradient, or the float32 values on the way there.
    beside_logit = 8 if job.model.module else width if layout.compiles(job) else 13
    logits = chunk * args.vocab_size * (width + beside_logit)
    head_gradient = args.vocab_size * args.dim * width

    before_backward = state + gathered + saved + head_gradient + (gradients if accumulates else 0)
    in_loss = before_backward + logits + tokens * args.dim * (8 + 2 * width)
    in_last_block = before_backward + recomputed + max(per_block // 2, block * (width + 4) - per_block)
    # The embeddings' gradient comes last, when all others exist. Tied halves are summed, then it is reduced.
    finished = state + gradients - (0 if accumulates else 4 * root // shards)
    in_embedding = finished + width * root * (4 if args.tie_embeddings else 2)
    in_reduction = finished + 4 * root + max(width * root, 4 * root // shards)
    return max(in_loss, in_last_block, in_embedding, in_reduction)


def choose_micro_batch(
    job: Job, world_size: int, device_type: str, available_bytes: int, ranks_per_node: int | None = None
) -> int:
    """The largest that fits, evened out over the step. 1 if none fits: the caller compares and refuses."""
    if job.train.micro_batch:
        return job.train.micro_batch
    rows = job.train.rows_per_rank(world_size)
    most = rows if device_type == "cuda" else min(rows, max(1, MAX_CPU_TOKENS // job.data.seq_len))

    def is_too_large(size: int) -> bool:
        return (
            device_bytes(job, world_size, size, device_type, ranks_per_node) > USABLE_SHARE * available_bytes
        )

    # All rows at once are tried apart, since they need no room for summed gradients.
    largest = max(1, bisect_left(range(1, most), True, key=is_too_large)) if is_too_large(most) else most
    return -(-rows // -(-rows // largest))


def _block_bytes_per_token(job: Job, width: int, *, repeats_keys: bool) -> int:
    """What a block keeps for its backward pass."""
    args = model_args(job.model)
    queries, keys = args.n_heads * args.head_dim, args.n_kv_heads * args.head_dim
    attention = 2 * queries + 2 * (queries if repeats_keys else keys)
    normed = 2 * args.dim + (queries + keys) * args.qk_norm
    used = args.top_k if args.n_experts else 1
    routed = 2 * used * args.dim if args.n_experts else 0
    values = 2 * args.dim + normed + attention + routed + 3 * used * args.ffn_dim
    if layout.compiles(job):
        return width * values
    # Eager code also keeps the gate's activation, and float32 copies inside each norm.
    return width * (values + used * args.ffn_dim) + (8 - width) * normed
