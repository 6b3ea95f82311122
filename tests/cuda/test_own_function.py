"""A user's training function on two stand-in GPUs."""

import math
import os
import signal
import sys

from forge_ray.storage import Folder
from tests.support.jobs import RunningJob
from tests.support.servers import CHECKOUT, running

PROGRAM = """
import os, runpy, sys
from pathlib import Path
import ray.train.torch
import torch
import forge_ray
from forge_ray.config import Cluster, Metrics

job, storage = sys.argv[1:]

def train(config):
    torch._C._set_cudnn_enabled(False)  # it has no stand-in
    Path(storage, f"device-{os.getpid()}").write_text(str(ray.train.torch.get_device()))
    runpy.run_path(job)["train"](config)

forge_ray.ElasticTrainer(
    train,
    train_loop_config={"steps": 10**6},
    scaling_config=ray.train.ScalingConfig(num_workers=2, use_gpu=True),
    run_config=ray.train.RunConfig(name="own", storage_path=storage),
    cluster=Cluster(check_gpus=False),
    metrics=Metrics(enable_mlflow=False),
).fit()
"""


def test_each_worker_has_its_own_gpu_and_steps_restores_after_a_killed_worker(tmp_path):
    command = [sys.executable, "-c", PROGRAM, str(CHECKOUT / "jobs/own_vision.py"), str(tmp_path)]
    # With no address, Ray would look for the cluster that another test started last.
    env = os.environ | {"RAY_ADDRESS": "local", "RAY_OVERRIDE_RESOURCES": '{"GPU": 2}'}
    log = tmp_path / "log"

    def devices(workers):
        return {(tmp_path / f"device-{worker['pid']}").read_text() for worker in workers}

    def has_a_snapshot():
        """The two ages are equal until then."""
        ages = job.status()["metrics"]
        return ages.get("cluster/checkpoint_age_sec", 0) > ages.get("cluster/snapshot_age_sec", math.inf) + 1

    with running(command, log, env=env, cwd=CHECKOUT) as process:
        job = RunningJob(process, Folder(tmp_path / "own"), log)
        victim, survivor = workers = job.training_on(2, steps=20)
        assert devices(workers) == {"cuda:0", "cuda:1"}
        job.until(has_a_snapshot, "a complete snapshot")
        os.kill(victim["pid"], signal.SIGKILL)
        workers = job.training_on(2, without=[victim["pid"]])
        assert survivor["pid"] in [worker["pid"] for worker in workers]
        assert devices(workers) == {"cuda:0", "cuda:1"}
        (regroup,) = job.events("regroup")
        assert regroup["source"] == "snapshot"
