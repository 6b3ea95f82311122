"""The README's commands: a job file on a private cluster, and through `ray job submit`."""

import json
import os
import sys

import psutil
import pytest

from forge_ray.metrics.history import history
from forge_ray.runs import latest_submission
from forge_ray.storage import Folder
from tests.support.jobs import forge_ray, start_job
from tests.support.ray_head import is_alive, ray_head
from tests.support.real_text import prepare_real_text
from tests.support.servers import wait_for

SMALL = "model.dim=64 model.n_layers=2 model.n_heads=4 model.n_kv_heads=2 model.ffn_dim=128 data.seq_len=64"
SHORT = "train.steps=20 train.global_batch=4 optimizer.warmup_steps=2 optimizer.lr=3e-3 eval.sequences=4"


def test_a_private_cluster_listens_on_loopback_only_and_is_gone_at_exit(tmp_path):
    ours = ("RAY_ADDRESS", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "GLOO_SOCKET_IFNAME")
    env = {name: value for name, value in os.environ.items() if name not in ours}
    settings = ["cluster.min_workers=2", "train.steps=1000000", "metrics.enable_mlflow=true"]
    with start_job(tmp_path, *settings, env=env, command=[sys.executable, "jobs/tiny.py"]) as job:
        job.training_on(2, steps=40)
        family = psutil.Process(job.process.pid).children(recursive=True)
        pids = {process.pid for process in family}
        listening = [
            each for each in psutil.net_connections() if each.status == "LISTEN" and each.pid in pids
        ]
        assert {each.laddr.ip.removeprefix("::ffff:") for each in listening} == {"127.0.0.1"}, listening
        assert "stopped" in forge_ray("stop", job.run).stdout
        job.ends()
        wait_for(lambda: not any(map(is_alive, family)), "the cluster to go")
    losses = list(job.losses().values())
    assert losses[-1] < losses[0] - 1
    assert "mlflow ui --backend-store-uri" in job.log.splitlines()[-1]


@pytest.fixture(scope="module")
def ray_cli(tmp_path_factory):
    with ray_head(tmp_path_factory.mktemp("head")) as ray:
        yield ray


@pytest.fixture(scope="module")
def real_text(tmp_path_factory):
    return prepare_real_text(tmp_path_factory.mktemp("text"))


@pytest.mark.parametrize(
    "form",
    [["--working-dir", ".", "--", "python", "jobs/llama_1b.py"], ["jobs/llama_1b.py"]],
    ids=["uploaded", "in place"],
)
def test_ray_job_submit_trains_in_bf16_and_compiled(ray_cli, real_text, tmp_path, form):
    settings = f"{SMALL} {SHORT} train.dtype=bfloat16 cluster.max_workers=1".split()
    result = ray_cli("job", "submit", *form, *settings, f"data.path={real_text}", f"run.storage={tmp_path}")
    assert result.returncode == 0, result.stdout + result.stderr
    assert "succeeded" in result.stdout
    first, last = history(Folder(tmp_path / "llama-1b"))
    assert last["train/loss"] < first["train/loss"]
    assert 0 < last["smoothed/mfu"] < 1
    assert result.stdout.count("step 20/20") == 1
    assert "W&B: recorded offline" in result.stdout
    assert "forge-ray sync" in result.stdout


def test_ray_job_stop_leaves_a_resumable_run_and_no_actors(ray_cli, tmp_path):
    job = ["jobs/tiny.py", f"run.storage={tmp_path}", "train.steps=1000000", "checkpoint.every_steps=10"]
    assert ray_cli("job", "submit", "--no-wait", "--submission-id=endless", "--", *job).returncode == 0
    run = Folder(tmp_path / "tiny")
    wait_for(lambda: len((run / "checkpoints").names()) > 1, "checkpoints")
    assert ray_cli("job", "stop", "endless").returncode == 0
    assert latest_submission(run).ending()["state"] in ("stopped", "interrupted")
    assert "would resume" in forge_ray("train", f"{run}/config.toml", "--dry-run").stdout
    wait_for(
        lambda: (
            json.loads(
                ray_cli("list", "actors", "-f", "state=ALIVE", "--format=json").stdout.replace(
                    "No resource in the cluster", "[]"
                )
            )
            == []
        ),
        "no actors",
        60,
    )
