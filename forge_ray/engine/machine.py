"""Whether a job can run on a machine, and with which micro-batch. Needs no torch."""

from dataclasses import dataclass, field

from forge_ray.config import Job
from forge_ray.engine.fit import USABLE_SHARE, choose_micro_batch, device_bytes
from forge_ray.errors import BadInput
from forge_ray.model.shape import parameter_count

GIB = 2**30
# A weight and two optimizer moments, in float32.
STATE_BYTES_PER_PARAMETER = 12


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

    @property
    def device(self) -> str:
        """What a fault is counted against."""
        return self.gpu_uuid or self.node_id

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
    """The job with `train.micro_batch` set. It must fit at `min_workers`, where a rank holds the most."""
    if machine.unseen_paths:
        raise BadInput(
            f"{machine.host} cannot see {machine.unseen_paths[0]}. All nodes must share run.storage and "
            "data.path: use a shared volume, s3:// or gs://."
        )
    kind = "cuda" if machine.gpu_name else "cpu"
    workers = job.cluster.min_workers
    have = machine.gpu_bytes or host_bytes / ranks_per_node

    def beside_the_model(world_size: int) -> int:
        return 0 if machine.gpu_name else staging_bytes(job, world_size)

    def need(world_size: int, micro_batch: int) -> int:
        tensors = device_bytes(job, world_size, micro_batch, kind, ranks_per_node)
        return int(tensors / USABLE_SHARE) + beside_the_model(world_size)

    smallest = min(job.train.micro_batch or 1, -(-job.train.global_batch // workers))
    if need(workers, smallest) > have:
        enough = next((n for n in range(workers, 1025) if need(n, smallest) <= have), None)
        fixes = [f"cluster.min_workers={enough}"] if enough else []
        fixes += ["a lower train.micro_batch"] if smallest > 1 else []
        fixes += [] if job.train.activation_checkpointing else ["train.activation_checkpointing=true"]
        fixes += ["a shorter data.seq_len"]
        raise BadInput(
            f"The model does not fit: at cluster.min_workers={workers} a worker needs "
            f"{need(workers, smallest) / GIB:.1f} GiB and has {have / GIB:.1f} GiB "
            f"({machine.gpu_name or 'host memory'} on {machine.host}). "
            f"Try {', '.join(fixes)} or a smaller model."
        )
    micro_batch = choose_micro_batch(
        job, workers, kind, int(have - beside_the_model(workers)), ranks_per_node
    )
    return job.model_copy(update={"train": job.train.model_copy(update={"micro_batch": micro_batch})})
