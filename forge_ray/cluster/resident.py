"""What a worker keeps for the life of its process."""

import torch

from forge_ray.cluster.hub import Hub
from forge_ray.config import Job
from forge_ray.data.batch import Origin
from forge_ray.data.stream import Stream
from forge_ray.elastic.worker.gpu_check import keep_nccl_log
from forge_ray.elastic.worker.process_group import open_store
from forge_ray.errors import BadInput
from forge_ray.metrics.worker.peaks import device_peak
from forge_ray.runs import Submission
from forge_ray.train.device import compute_dtype
from forge_ray.train.engine import warm_up


class Resident:
    """Building one is the warm-up: after it, joining a group is quick."""

    def __init__(self, job: Job, submission: Submission, hub: Hub, gpu_index: int | None) -> None:
        self.job, self.submission, self.hub = job, submission, hub
        self.device = torch.device("cpu" if gpu_index is None else f"cuda:{gpu_index}")
        keep_nccl_log()
        self.use_device()
        record = submission.record()
        self.stream = Stream(job, Origin(**record["origin"]))
        if self.stream.fingerprints() != record["fingerprints"]:
            raise BadInput(
                "A worker reads other data than the driver. Set data.path to a dataset that all share."
            )
        self.flops_per_token = record["flops_per_token"]
        self._store: object = None
        warm_up(job, self.device)
        if not job.metrics.peak_tflops:
            device_peak(self.device, compute_dtype(job, self.device))

    def use_device(self) -> None:
        """Both settings belong to the calling thread."""
        torch.set_num_threads(max(1, int(self.job.cluster.cpus_per_worker)))
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)

    def open_store(self, host: str) -> tuple[str, int]:
        self._store = store = open_store(host)
        return host, store.port
