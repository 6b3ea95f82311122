"""Whole jobs on two stand-in GPUs, through `ray job submit`."""

import os
import signal

import pytest
from mlflow import MlflowClient

from forge_ray.commands.status import status
from forge_ray.metrics.history import events, history
from forge_ray.runs import submissions
from forge_ray.storage import Folder
from tests.support.jobs import forge_ray
from tests.support.ray_head import ray_head
from tests.support.real_text import prepare_real_text
from tests.support.servers import wait_for

# TEST_LAYERS=16 is the whole model, whose checkpoint takes 13 GB.
LAYERS = os.environ.get("TEST_LAYERS", "2")


@pytest.fixture(scope="module")
def ray_cli(tmp_path_factory):
    with ray_head(tmp_path_factory.mktemp("head"), "--num-gpus=2") as ray:
        yield ray


def test_the_main_job_goes_on_after_a_killed_worker_and_logs_gpu_memory(ray_cli, tmp_path):
    settings = f"""
        data.path={prepare_real_text(tmp_path)} run.storage={tmp_path} model.n_layers={LAYERS} train.steps=150
        train.global_batch=8 optimizer.warmup_steps=10 eval.every_steps=100 eval.sequences=4
        cluster.min_workers=2 cluster.max_workers=2 cluster.check_gpus=false
    """
    submit = ["job", "submit", "--no-wait", "--submission-id=main", "jobs/llama_1b.py", *settings.split()]
    assert ray_cli(*submit).returncode == 0
    run = Folder(tmp_path / "llama-1b")

    def workers():
        now = status(run) if submissions(run) else {"state": "running", "step": 0}
        assert now["state"] == "running", ray_cli("job", "logs", "main").stdout
        return now["step"] >= 2 and len(now["workers"]) == 2 and now["workers"]

    victim, survivor = (worker["pid"] for worker in wait_for(workers, "two workers to train", 300))
    os.kill(victim, signal.SIGKILL)
    log = ray_cli("job", "logs", "--follow", "main").stdout
    assert "Job 'main' succeeded" in log, log
    assert [event["kind"] for event in events(run) if event["kind"] in ("fault", "regroup")] == [
        "fault",
        "regroup",
    ]
    assert survivor in [worker["pid"] for worker in status(run)["workers"]]
    assert [row["step"] for row in history(run, every_step=True)] == list(range(1, 151))
    client = MlflowClient(f"sqlite:///{tmp_path}/mlflow.db")
    (logged,) = client.search_runs([client.get_experiment_by_name("forge-ray").experiment_id])
    assert logged.info.status == "FINISHED"
    assert 1 < logged.data.metrics["gpu/peak_gb"] < 80
    print(log, {name: value for name, value in logged.data.metrics.items() if name.startswith("gpu/")})


def test_gpus_that_compute_wrongly_are_refused_by_name(ray_cli, tmp_path):
    settings = [f"run.storage={tmp_path}", "cluster.min_workers=2", "metrics.enable_mlflow=false"]
    result = ray_cli("job", "submit", "jobs/tiny.py", *settings)
    assert result.returncode == 1
    assert result.stdout.count("NVIDIA H100 80GB HBM3 GPU-") >= 2
    assert "a matmul gave a wrong answer" in result.stdout
    assert "cluster.check_gpus=false" in result.stdout


@pytest.mark.parametrize(
    ("variables", "cause"),
    [
        ({"NULL_OLD_DRIVER": "1"}, "needs NVIDIA's driver 580 or later"),
        ({"NULL_GPU": "Tesla V100-SXM2-16GB,7,0,15.8"}, "has no kernels for a Tesla V100"),
    ],
)
def test_a_gpu_that_this_torch_cannot_use_is_refused_before_the_run_exists(tmp_path, variables, cause):
    env = os.environ | variables | {"RAY_OVERRIDE_RESOURCES": '{"GPU": 2}'}
    result = forge_ray("train", f"run.storage={tmp_path}", env=env)
    assert result.returncode == 2, result.stderr
    assert cause in result.stderr
    assert not submissions(Folder(tmp_path / "tiny"))
