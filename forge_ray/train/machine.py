"""Whether a job can run on a machine, and with which micro-batch. Needs no torch."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, field

from forge_ray.config import Job
from forge_ray.config.parse import Settings, to_assignment, updated
from forge_ray.errors import BadInput
from forge_ray.models.shape import parameter_count
from forge_ray.train.memory import USABLE_SHARE, choose_micro_batch, device_bytes

GIB = 2**30
AMPERE, HOPPER = 8, 9
MOST_WORKERS_ADVISED = 1024
# A weight and two optimizer moments, in float32.
STATE_BYTES_PER_PARAMETER = 12
# What lets a GPU worker leave a broken group at once and live on.
CUDA_ENVIRONMENT = {
    # Torch's watchdog would end the process at a peer's error,
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
    # and first sleep for a minute, for a dump, with a lock that every collective needs.
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
    "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "1",
    # NCCL makes all its links while it connects, which can be left, and none inside a step.
    "NCCL_RUNTIME_CONNECT": "0",
}


@dataclass(frozen=True)
class Machine:
    node_id: str
    host: str
    address: str
    pid: int
    unseen_paths: list[str] = field(default_factory=list)
    gpu_name: str | None = None
    gpu_uuid: str | None = None
    gpu_bytes: int = 0
    gpu_generation: int = AMPERE  # the major number of its compute capability
    gpu_problem: str | None = None  # why torch cannot use the GPU

    @property
    def device(self) -> str:
        """What a fault is counted against."""
        return self.gpu_uuid or self.node_id

    @property
    def workspace_bytes(self) -> int:
        """What torch gives cuBLAS, for the forward and for the backward pass."""
        return 2 * (32 if self.gpu_generation >= HOPPER else 8) * 2**20

    @property
    def lacks_bf16(self) -> bool:
        return self.gpu_generation < AMPERE

    @property
    def has_bf16(self) -> bool:
        return self.gpu_name is not None and not self.lacks_bf16

    def is_named_in(self, names: list[str]) -> bool:
        return self.node_is_named_in(names) or self.gpu_uuid in names

    def node_is_named_in(self, names: list[str]) -> bool:
        return (
            self.host in names
            or self.address in names
            or any(len(name) >= 8 and self.node_id.startswith(name) for name in names)
        )

    def __str__(self) -> str:
        parts = [f"node {self.node_id[:8]}", self.gpu_uuid, f"pid {self.pid}"]
        return f"{self.host} ({', '.join(filter(None, parts))})"


def state_bytes(job: Job) -> int:
    return STATE_BYTES_PER_PARAMETER * parameter_count(job.model)


def staging_bytes(job: Job, world_size: int) -> int:
    """A worker's host buffers: one for checkpoints, one for snapshots."""
    return (1 + job.checkpoint.snapshots) * state_bytes(job) // world_size


def fitted(job: Job, machine: Machine, host_bytes: float, ranks_per_node: int) -> Job:
    """The job with its micro-batch and a GPU's dtype. A rank holds the most at `min_workers`."""
    if machine.unseen_paths:
        raise BadInput(
            f"{machine.host} cannot see {machine.unseen_paths[0]}. All nodes must share run.storage and "
            "data.path: use a shared volume, s3:// or gs://."
        )
    if machine.gpu_problem:
        raise BadInput(f"{machine.host} cannot use its GPU. {machine.gpu_problem}")
    if machine.lacks_bf16 and job.train.dtype == "bfloat16":
        raise BadInput(f"train.dtype: the {machine.gpu_name} on {machine.host} has no bf16. Set it to auto.")
    if machine.gpu_name and job.train.dtype == "auto":
        job = updated(job, {"train.dtype": "float32" if machine.lacks_bf16 else "bfloat16"})
    kind = "cuda" if machine.gpu_name else "cpu"
    have = machine.gpu_bytes or host_bytes / ranks_per_node

    def beside_the_model(job: Job) -> int:
        return machine.workspace_bytes if machine.gpu_name else staging_bytes(job, job.cluster.min_workers)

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
