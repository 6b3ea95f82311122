"""Says what a job would do, with no cluster and without writing anything."""

from collections.abc import Iterator

from forge_ray.commands.plan import Plan
from forge_ray.config.parse import to_toml
from forge_ray.metrics.lines import size
from forge_ray.models.shape import flops_per_token, parameter_count
from forge_ray.train.admission import staging_bytes, state_bytes
from forge_ray.train.memory import device_bytes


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
    for workers in sorted({job.cluster.min_workers, job.most_workers}):
        micro_batch = min(job.train.micro_batch or 1, job.train.rows_per_rank(workers))
        snapshots = job.checkpoint.snapshots * 2 * min(2, workers) * state_bytes(job) // workers
        on_gpu, buffers = device_bytes(job, workers, micro_batch, "cuda"), staging_bytes(job, workers)
        yield (
            f"estimated memory at {workers} worker(s): {size(on_gpu)} per GPU at micro-batch {micro_batch}; "
            f"on the host, for each GPU, {size(buffers)} of buffers and {size(snapshots)} of object store"
        )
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
