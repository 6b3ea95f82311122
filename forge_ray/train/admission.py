"""Whether a job can run on a machine, and in which dtype. Needs no torch."""

from collections.abc import Callable
from functools import partial
from typing import Any

from forge_ray.config import Job
from forge_ray.config.parse import updated
from forge_ray.elastic.messages import Tier
from forge_ray.elastic.status import Machine
from forge_ray.errors import BadInput
from forge_ray.imports import without_collecting
from forge_ray.metrics.data_sheets import listed_peak
from forge_ray.train.layout import WorkerSpec, choose_layout, workers_like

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

    def tier(self, machine: Machine) -> Tier:
        """A group has one dtype. Left open, it is bf16, or float32 while the run has only GPUs without."""
        if not machine.gpu_name or self._job.train.dtype != "auto":
            return Tier()
        if machine.has_bf16:
            return BF16
        return FLOAT32._replace(why_left_out=FLOAT32.why_left_out.format(gpu=machine.gpu_name))

    def admit(self, machine: Machine, neighbours: int) -> Callable[[dict[str, Any], Any], Any]:
        """Its warm-up. `neighbours` is how many workers its node has room for."""
        return partial(_warm_up, *self.check(machine, neighbours))

    def check(self, machine: Machine, neighbours: int) -> tuple[Job, WorkerSpec]:
        """The job in this machine's dtype, if `min_workers` like it can run that: they hold the most each."""
        if machine.unseen_paths:
            raise BadInput(
                f"{machine.host} cannot see {machine.unseen_paths[0]}. All nodes must share run.storage and "
                "data.path: use a shared volume, s3:// or gs://."
            )
        machine.require_gpu_to_work()
        job, spec = _with_dtype(self._job, machine), _spec_of(machine, neighbours)
        choose_layout(job, workers_like(spec, job.cluster.min_workers))
        return job, spec


def _with_dtype(job: Job, machine: Machine) -> Job:
    if machine.lacks_bf16 and job.train.dtype == "bfloat16":
        raise BadInput(f"train.dtype: the {machine.gpu_name} on {machine.host} has no bf16. Set it to auto.")
    if machine.gpu_name and job.train.dtype == "auto":
        return updated(job, {"train.dtype": "float32" if machine.lacks_bf16 else "bfloat16"})
    return job


def _spec_of(machine: Machine, neighbours: int) -> WorkerSpec:
    if machine.gpu_name:
        device_type, memory = "cuda", machine.gpu_bytes
    else:
        device_type, memory = "cpu", int(machine.resources.get("memory", 0))
    return WorkerSpec(
        machine.node_id, device_type, memory, machine.gpu_name, machine.host, max(1, neighbours)
    )


# These two run on workers. They import there, so that the driver needs no FSDP.


def _warm_up(job: Job, spec: WorkerSpec, record: dict[str, Any], device: Any) -> Any:
    with without_collecting():
        from forge_ray.train.loop import prepare
    if spec.gpu_name and job.train.dtype == "bfloat16":
        spec = spec._replace(peak_tflops=listed_peak(spec.gpu_name))
    return prepare(job, spec, record, device)


def train_on_worker() -> None:
    """The TorchTrainer's training function."""
    from forge_ray.train.loop import train

    train()
