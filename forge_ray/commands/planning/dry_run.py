"""Says what a job would do, with no cluster and without writing anything."""

from collections.abc import Iterator

from forge_ray.commands.plan import Plan
from forge_ray.config import Job
from forge_ray.config.parse import to_toml
from forge_ray.errors import BadInput
from forge_ray.metrics.lines import size
from forge_ray.models.shape import flops_per_token, parameter_count
from forge_ray.train.layout import WorkerSpec, choose_layout, workers_like
from forge_ray.train.memory import GIB, snapshot_bytes, staging_bytes, state_bytes

# With no cluster to ask, the estimates are for this card, on the two usual kinds of node.
H100 = WorkerSpec("node", "cuda", 79 * GIB, "H100", peak_tflops=989)
GPUS_PER_NODE = (1, 8)
MOST_WORKERS_SHOWN = 4096


def describe(plan: Plan) -> str:
    """Valid TOML: the resolved config, then the estimates as comments."""
    return to_toml(plan.job) + "\n" + "\n".join(f"# {line}" for line in _estimates(plan))


def _estimates(plan: Plan) -> Iterator[str]:
    job = plan.job
    per_step = job.train.global_batch * job.data.seq_len
    yield f"parameters: {parameter_count(job.model):,}"
    yield f"FLOPs per token: {flops_per_token(job.model, job.data.seq_len):,}"
    yield f"tokens: {per_step:,} a step, {per_step * (job.train.steps - plan.origin.step):,} in all"
    yield from plan.stream.plan()
    yield f"checkpoint: {size(state_bytes(job))}, and {job.checkpoint.keep} are kept"
    for count in sorted(
        {min(each, MOST_WORKERS_SHOWN) for each in (job.cluster.min_workers, job.most_workers)}
    ):
        for per_node in sorted({min(each, count) for each in GPUS_PER_NODE}):
            yield f"at {count} worker(s), on nodes with {per_node} H100 of 80 GB:"
            workers = workers_like(H100._replace(node_slots=per_node), count)
            yield from (f"  {line}" for line in _layout_on(job, workers))
    if plan.earlier and plan.earlier.state() == "running":
        yield f"{plan.run} is running, so this job would be refused"
    elif plan.is_finished:
        yield f"{plan.run} is finished, so this job would do nothing"
    elif plan.resume_step is not None:
        yield f"would resume {plan.run} from step {plan.resume_step}"
    else:
        yield f"would start {plan.run}" + (
            f" as a fork from step {plan.origin.step}" if plan.fork_source else ""
        )


def _layout_on(job: Job, workers: list[WorkerSpec]) -> Iterator[str]:
    if job.train.dtype == "float32":  # the peak is that of bf16
        workers = [each._replace(peak_tflops=None) for each in workers]
    try:
        layout = choose_layout(job, workers)
    except BadInput as refusal:
        yield str(refusal)
        return
    shards, replicas = min(len(each.ranks) for each in layout.replicas), len(layout.replicas)
    buffers = max(staging_bytes(job, len(each.ranks), replicas) for each in layout.replicas)
    snapshots = snapshot_bytes(job, shards, replicas, len({each.node for each in workers}))
    yield layout.explanation
    yield (
        f"estimated memory: {size(layout.device_bytes)} per GPU; on the host, for each GPU, "
        f"{size(buffers)} of buffers and {size(snapshots) if snapshots else 'none'} of the object store"
    )
