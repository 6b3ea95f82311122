"""Whole jobs on a real GPU. Needs Ray, and starts its own clusters.

python -m benchmarks.gpu_job main     # the main job through `ray job submit`, with snapshots and a checkpoint
python -m benchmarks.gpu_job fault    # two workers, of which one is killed; one GPU is enough
"""

import os
import signal
import statistics
import sys
import tempfile
from pathlib import Path

import torch

from forge_ray.metrics.history import history
from forge_ray.storage import Folder
from tests.support.cluster import LocalCluster
from tests.support.jobs import start_job
from tests.support.ray_head import ray_head

NO_TRACKERS = ["metrics.enable_mlflow=false", "metrics.enable_wandb=false"]


def main(folder, more):
    settings = "model.vocab_size=128256 train.global_batch=64 train.steps=24 metrics.log_interval=1"
    with ray_head(folder, f"--num-gpus={torch.cuda.device_count()}") as ray:
        job = ["jobs/llama_1b.py", *settings.split(), "cluster.max_workers=1", *NO_TRACKERS, *more]
        result = ray("job", "submit", *job, f"run.storage={folder}")
    print(result.stdout, result.stderr)
    rows = list(history(Folder(folder / "llama-1b-trial")))[3:]
    for name in ("train/tokens_per_sec", "train/mfu", "gpu/peak_gb", "gpu/used_gb", "gpu/power_w"):
        if values := [row[name] for row in rows if name in row]:
            print(f"{name}: median {statistics.median(values):,.3f}, least {min(values):,.3f}")


def fault(folder, more):
    settings = "model.preset=llama-34m data.seq_len=512 train.steps=100000 cluster.max_workers=2"
    with LocalCluster() as cluster:
        for index in range(2):
            # NCCL lets workers share a GPU only if it takes them for two hosts.
            os.environ["NCCL_HOSTID"] = f"host-{index}"
            os.environ["CUDA_VISIBLE_DEVICES"] = str(index % torch.cuda.device_count())
            cluster.add_node(num_gpus=1)
        with start_job(folder, *settings.split(), "train.micro_batch=4", *more, env=cluster.env) as job:
            try:
                victim = job.training_on(2, steps=20)[0]["pid"]
                os.kill(victim, signal.SIGKILL)
                job.training_on(2, without=[victim], steps=10)
            finally:
                print(job.log)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        {"main": main, "fault": fault}[sys.argv[1]](Path(scratch), sys.argv[2:])
