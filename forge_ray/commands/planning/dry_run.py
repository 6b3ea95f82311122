"""Says what a job would do, with no cluster and without writing anything."""

from collections.abc import Iterator

from forge_ray.commands.plan import Plan
from forge_ray.commands.planning.forecast import Forecast
from forge_ray.commands.planning.hardware import Hardware
from forge_ray.config import Job
from forge_ray.config.parse import to_toml, updated
from forge_ray.errors import BadInput
from forge_ray.metrics.lines import size
from forge_ray.models.shape import flops_per_token, parameter_count
from forge_ray.train.memory import state_bytes

MOST_WORKERS_SHOWN = 1024


def describe(plan: Plan, hardware: Hardware | None = None) -> str:
    """Valid TOML: the resolved config, then the estimates as comments."""
    lines = [*_estimates(plan, hardware or Hardware()), *_outcome(plan)]
    return to_toml(plan.job) + "\n" + "\n".join(f"# {line}" for line in lines)


def _estimates(plan: Plan, hardware: Hardware) -> Iterator[str]:
    job = plan.real_job or plan.job
    if plan.real_job:
        yield f"These figures are for the real job, with a vocabulary of {job.model.vocab_size:,} tokens."
    per_step = job.train.global_batch * job.data.seq_len
    yield f"parameters: {parameter_count(job.model):,}"
    yield f"FLOPs per token: {flops_per_token(job.model, job.data.seq_len):,}"
    yield f"tokens: {per_step:,} a step, {per_step * (job.train.steps - plan.origin.step):,} in all"
    if not plan.real_job:
        yield from plan.stream.plan()
    yield f"checkpoint: {size(state_bytes(job))}, and {job.checkpoint.keep} are kept"
    yield from _forecasts(job, hardware, 0 if plan.real_job else min(plan.first_step, job.train.steps))


def _forecasts(job: Job, hardware: Hardware, first_step: int) -> Iterator[str]:
    if not hardware.card.has_bf16:
        if job.train.dtype == "bfloat16":
            raise BadInput(f"train.dtype: the {hardware.gpu} has no bf16. Set it to auto.")
        job = updated(job, {"train.dtype": "float32"})
    yield (
        f"The plan assumes the {hardware.gpu} with {hardware.card.gib} GiB, at {hardware.mfu:.0%} MFU, "
        f"and {hardware.gbit:g} Gbit/s between nodes."
    )
    counts = {min(each, MOST_WORKERS_SHOWN) for each in (job.cluster.min_workers, job.most_workers)}
    for count in sorted(counts):
        for per_node in hardware.node_sizes(count):
            yield f"at {count} worker(s), {per_node} to a node:"
            yield from (f"  {line}" for line in Forecast(job, hardware, count, per_node, first_step).lines())


def _outcome(plan: Plan) -> Iterator[str]:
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
