"""Whether a job can run on a machine, and with which micro-batch. Needs no torch."""

from bisect import bisect_left
from collections.abc import Callable
from functools import partial
from typing import Any

from forge_ray.config import Job
from forge_ray.config.parse import Settings, to_assignment, updated
from forge_ray.elastic.messages import Tier
from forge_ray.elastic.status import HOPPER, Machine
from forge_ray.errors import BadInput
from forge_ray.imports import without_collecting
from forge_ray.models.shape import parameter_count
from forge_ray.runs import Submission
from forge_ray.train.layout import WorkerSpec
from forge_ray.train.memory import USABLE_SHARE, choose_micro_batch, device_bytes

GIB = 2**30
MOST_WORKERS_ADVISED = 1024
# A weight and two optimizer moments, in float32.
STATE_BYTES_PER_PARAMETER = 12
FLOAT32 = Tier(
    0,
    why_left_out="a {gpu} has no bf16, and would hold the other GPUs to float32. "
    "To use all of them, start a run with train.dtype=float32.",
)
BF16 = Tier(
    1,
    why_idle="GPUs with bf16 stay idle until there are cluster.min_workers of them. "
    "To use them together with the older ones, start a run with train.dtype=float32.",
)


class Admission:
    """Fits the job to each worker as it arrives."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._fitted: dict[int, Job] = {}  # by tier

    def tier(self, machine: Machine) -> Tier:
        """A group has one dtype. Left open, it is bf16, or float32 while the run has only GPUs without."""
        if not machine.gpu_name or self._job.train.dtype != "auto":
            return Tier()
        if machine.has_bf16:
            return BF16
        return FLOAT32._replace(why_left_out=FLOAT32.why_left_out.format(gpu=machine.gpu_name))

    def admit(self, machine: Machine, neighbours: int) -> Callable[[Submission, Any], Any]:
        """Its warm-up. The first of a tier fixes the micro-batch, so that no later group compiles again."""
        level = self.tier(machine).level
        self._fitted[level] = self.check(machine, neighbours, self._fitted.get(level))
        spec = WorkerSpec(machine.node_id, "cuda" if machine.gpu_name else "cpu", 0, machine.gpu_name)
        return partial(_warm_up, self._fitted[level], spec)

    def check(self, machine: Machine, neighbours: int, job: Job | None = None) -> Job:
        """`neighbours` is how many workers its node has room for."""
        ranks_per_node = max(1, min(self._job.cluster.min_workers, neighbours))
        return fitted(job or self._job, machine, machine.resources.get("memory", 0), ranks_per_node)


# These two run on workers. They import there, so that the driver needs no FSDP.


def _warm_up(job: Job, spec: WorkerSpec, submission: Submission, device: Any) -> Any:
    with without_collecting():
        from forge_ray.train.loop import prepare
    return prepare(job, spec, submission, device)


def train_on_worker() -> None:
    """The TorchTrainer's training function."""
    from forge_ray.train.loop import train

    train()


def state_bytes(job: Job) -> int:
    return STATE_BYTES_PER_PARAMETER * parameter_count(job.model)


def staging_bytes(job: Job, world_size: int) -> int:
    """A worker's host buffers: one for checkpoints, one for snapshots."""
    return (1 + job.checkpoint.snapshots) * state_bytes(job) // world_size


def workspace_bytes(machine: Machine) -> int:
    """What torch gives cuBLAS, for the forward and for the backward pass."""
    return 2 * (32 if machine.gpu_generation >= HOPPER else 8) * 2**20


def fitted(job: Job, machine: Machine, host_bytes: float, ranks_per_node: int) -> Job:
    """The job with its micro-batch and a GPU's dtype. A rank holds the most at `min_workers`."""
    if machine.unseen_paths:
        raise BadInput(
            f"{machine.host} cannot see {machine.unseen_paths[0]}. All nodes must share run.storage and "
            "data.path: use a shared volume, s3:// or gs://."
        )
    machine.require_gpu_to_work()
    if machine.lacks_bf16 and job.train.dtype == "bfloat16":
        raise BadInput(f"train.dtype: the {machine.gpu_name} on {machine.host} has no bf16. Set it to auto.")
    if machine.gpu_name and job.train.dtype == "auto":
        job = updated(job, {"train.dtype": "float32" if machine.lacks_bf16 else "bfloat16"})
    kind = "cuda" if machine.gpu_name else "cpu"
    have = machine.gpu_bytes or host_bytes / ranks_per_node

    def beside_the_model(job: Job) -> int:
        return workspace_bytes(machine) if machine.gpu_name else staging_bytes(job, job.cluster.min_workers)

    def need(job: Job) -> int:
        workers = job.cluster.min_workers
        smallest = min(job.train.micro_batch or 1, -(-job.train.global_batch // workers))
        tensors = device_bytes(job, workers, smallest, kind, ranks_per_node)
        return int(tensors / USABLE_SHARE) + beside_the_model(job)

    if need(job) > have:
        fixes = _what_would_fit(job, lambda changed: need(changed) <= have)
        raise BadInput(
            f"The model does not fit: at cluster.min_workers={job.cluster.min_workers} a worker needs "
            f"{need(job) / GIB:.1f} GiB and has {have / GIB:.1f} GiB "
            f"({machine.gpu_name or 'host memory'} on {machine.host}). "
            + (
                f"It would fit with {', or with '.join(fixes)}."
                if fixes
                else "It needs more memory a worker."
            )
        )
    room = int(have - beside_the_model(job))
    micro_batch = choose_micro_batch(job, job.cluster.min_workers, kind, room, ranks_per_node)
    return updated(job, {"train.micro_batch": micro_batch})


def _what_would_fit(job: Job, fits: Callable[[Job], bool]) -> list[str]:
    """Ever more changes to the step, each with the fewest workers that then suffice, as settings to type."""
    changes: list[Settings] = [{}]
    if (job.train.micro_batch or 1) > 1:
        changes.append({"train.micro_batch": 1})
    if job.train.reshard is False or job.train.sharding == "hybrid":
        changes.append(changes[-1] | {"train.reshard": True, "train.sharding": "full"})
    if not job.train.activation_checkpointing:
        changes.append(changes[-1] | {"train.activation_checkpointing": True})
    changes += [
        changes[-1] | {"data.seq_len": job.data.seq_len >> halvings}
        for halvings in (1, 2, 3, 4)
        if job.data.seq_len >> halvings
    ]

    def on(workers: int) -> Settings:
        settings: Settings = {"cluster.min_workers": workers} if workers > job.cluster.min_workers else {}
        return settings | (
            {"cluster.max_workers": workers} if workers > (job.cluster.max_workers or workers) else {}
        )

    fixes: list[str] = []
    counts = range(job.cluster.min_workers, MOST_WORKERS_ADVISED + 1)
    for change in changes:
        if fixes and "data.seq_len" in change:  # which makes it another model, so it is the last resort
            break
        options = [change | on(workers) for workers in counts]
        first = bisect_left(options, True, key=lambda option: fits(updated(job, option)))
        if first < len(options):
            fixes.append(" ".join(to_assignment(*setting) for setting in options[first].items()))
            counts = counts[:first]  # a further change is worth naming only if it needs fewer
    return fixes
