"""Models other than the plain Llama keep their losses through a real fault."""

import sys

import pytest

from forge_ray.runs import latest_submission
from tests.support.jobs import FORGE_RAY, forge_ray, start_job
from tests.support.reference import undisturbed_losses

EXACT = ["train.steps=1000000", "train.dtype=float32", "train.compile=false", "optimizer.lr=3e-4"]
SMALL_EXPERTS = "dim=32 n_layers=2 n_heads=2 n_kv_heads=1 head_dim=16 ffn_dim=32 n_experts=4"


def through_the_loss_of_a_node(cluster, storage, recipe, *settings):
    cluster.resize(2)
    with start_job(storage, *EXACT, *settings, env=cluster.env, command=[sys.executable, recipe]) as job:
        cluster.kill_node(job.training_on(2)[0]["node_id"])
        job.until(lambda: job.events("regroup") and job.status()["step"] > 30, "30 steps")
        assert forge_ray("stop", job.run).returncode == 0
        job.ends()
    assert job.events("regroup")[0]["source"] == "replica"
    return job


def test_experts_with_muon_and_overlapped_copies(shared_cluster, tmp_path):
    sizes = [f"model.{each}" for each in SMALL_EXPERTS.split()]
    settings = ["data.seq_len=32", "checkpoint.overlap=true", *sizes]
    job = through_the_loss_of_a_node(shared_cluster, tmp_path, "jobs/moe_small.py", *settings)
    # How long the job ran depends on the machine, and routing amplifies rounding with every step.
    last = job.events("regroup")[0]["step"] + 30
    losses = {step: loss for step, loss in job.losses().items() if step <= last}
    assert losses == pytest.approx(
        undisturbed_losses(latest_submission(job.run).job(), len(losses)), abs=1e-4
    )
    assert 0 < job.status()["metrics"]["moe/aux_loss"] < 10


def test_your_own_block_whose_config_toml_alone_gives_the_same_losses(shared_cluster, tmp_path):
    job = through_the_loss_of_a_node(shared_cluster, tmp_path, "jobs/own_model.py")
    losses = job.losses()
    length = [f"train.steps={len(losses)}", "optimizer.decay_share=0"]
    command = [*FORGE_RAY, "train", f"{job.run}/config.toml", "--trust-code"]
    with start_job(tmp_path, *length, env=shared_cluster.env, command=command, name="again") as again:
        again.ends()
    assert again.losses() == pytest.approx(losses, abs=1e-5)
