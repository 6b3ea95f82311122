"""Faults that need the controller's judgement, on a real cluster of three one-worker nodes."""

import os
import signal
import sys
import textwrap

import pytest

from forge_ray.runs import latest_submission
from tests.support.cluster import LocalCluster
from tests.support.jobs import forge_ray, start_job
from tests.support.reference import undisturbed_losses
from tests.support.servers import wait_for

ENDLESS = ["train.steps=1000000", "train.dtype=float32", "optimizer.lr=3e-4", "optimizer.decay_share=0"]

# A user's block that misbehaves on the nodes for which the test leaves a file.
JOB_FILE = """
    import os
    import time
    from pathlib import Path

    import ray
    import torch
    import torch.distributed as dist

    from forge_ray import main
    from forge_ray.config import Job, Model


    class Moody(torch.nn.Module):
        def __init__(self, sizes):
            super().__init__()
            self.embed = torch.nn.Embedding(sizes.vocab_size, 16)
            self.blocks = torch.nn.ModuleList([torch.nn.Linear(16, 16)])
            self.head = torch.nn.Linear(16, sizes.vocab_size)

        def forward(self, tokens):
            time.sleep(0.02)
            if dist.is_initialized() and dist.get_backend() == "gloo":
                order = Path({orders!r}) / ray.get_runtime_context().get_node_id()
                mood = order.read_text() if order.exists() else ""
                if mood == "raise":
                    raise ValueError("the real cause")
                if mood == "crash":
                    os._exit(1)
                if mood == "hang":
                    order.unlink()
                    time.sleep(3600)
            return self.head(self.blocks[0](self.embed(tokens)))


    def recipe():
        return Job(model=Model(module=Moody))


    main(recipe)
"""


@pytest.fixture
def moody(tmp_path):
    """The command of a job, and the folder of its orders."""
    orders = tmp_path / "orders"
    orders.mkdir()
    (tmp_path / "job.py").write_text(textwrap.dedent(JOB_FILE).format(orders=str(orders)))
    return [sys.executable, tmp_path / "job.py"], orders


def no_actors_are_left(cluster):
    titles = ("ray::TrainWorker", "ray::SnapshotActor", "ray::MetricsHub", "ray::ElasticController")
    return wait_for(lambda: not any(cluster.processes(title) for title in titles), "the actors to go")


def test_a_cluster_that_scales_up_with_gpus_is_not_used_for_its_cpus(tmp_path):
    """The node only claims a GPU, so the worker that is given it cannot start."""
    with LocalCluster() as cluster, start_job(tmp_path, "cluster.max_workers=1", env=cluster.env) as job:
        job.until(lambda: "Run " in job.log, "the submission")
        cluster.add_node(num_gpus=1, env_vars={"CUDA_VISIBLE_DEVICES": "GPU-absent"})
        job.ends(code=2)
    assert "cannot use its GPU" in job.log
    assert "CUDA" in job.log


def test_frozen_ranks_are_named_and_a_run_below_its_minimum_waits_with_its_state(three_nodes, tmp_path):
    with start_job(tmp_path, *ENDLESS, "cluster.min_workers=2", env=three_nodes.env) as job:
        first, second, third = job.training_on(3)
        os.kill(second["pid"], signal.SIGSTOP)
        job.training_on(2, without=[second["pid"]])
        (fault,) = job.events("fault")
        assert "Rank 1 on" in fault["message"]
        assert "was frozen" in fault["message"]
        assert job.events("regroup")[0]["source"] == "replica"
        job.training_on(3, without=[second["pid"]])

        earlier = len(job.events("waiting"))  # a slow start has one too
        three_nodes.freeze_node(third["node_id"])
        three_nodes.kill_node(second["node_id"])
        waiting = job.until(lambda: job.events("waiting")[earlier:], "it says what it waits for")[-1]
        assert "1 of 2 (cluster.min_workers)" in waiting["message"]
        three_nodes.kill_node(third["node_id"])
        three_nodes.add_node()
        survivor, _ = job.training_on(2, without=[second["pid"], third["pid"]])
        assert survivor["pid"] == first["pid"]

        job.process.send_signal(signal.SIGINT)
        job.ends(code=1)
    assert job.state() == "stopped"
    losses = job.losses()
    assert list(losses) == list(range(1, job.saved_steps()[-1] + 1))
    assert losses == pytest.approx(
        undisturbed_losses(latest_submission(job.run).job(), len(losses)), abs=1e-5
    )
    assert no_actors_are_left(three_nodes)


def test_a_stuck_rank_shows_its_stack_and_a_bug_ends_the_run_with_its_first_cause(
    three_nodes, tmp_path, moody
):
    command, orders = moody
    with start_job(tmp_path, *ENDLESS, env=three_nodes.env, command=command) as job:
        stuck = job.training_on(3)[1]
        (orders / stuck["node_id"]).write_text("hang")
        job.training_on(3, without=[stuck["pid"]])
        (fault,) = job.events("fault")
        assert fault["ranks"] == [1]
        assert "made no progress" in fault["message"]
        assert "in forward" in fault["message"]

        for node_id in three_nodes.nodes:
            (orders / node_id).write_text("raise")
        job.ends(code=1)
    assert "Trying once without" in job.log
    assert "ValueError: the real cause" in job.log.partition("error: ")[2]
    assert "Connection" not in job.log
    assert job.state() == "failed"
    assert job.saved_steps(), "what was only in memory must be saved"


def test_a_node_that_kills_its_worker_at_every_join_is_left_out(three_nodes, tmp_path, moody):
    command, orders = moody
    bad = next(iter(three_nodes.nodes))
    (orders / bad).write_text("crash")
    with start_job(tmp_path, *ENDLESS, env=three_nodes.env, command=command) as job:
        job.until(lambda: job.events("excluded"), "the node is left out")
        job.training_on(2, steps=50)
        job.process.terminate()
        job.ends(code=1)
    assert [fault["nodes"] for fault in job.events("fault")] == [[bad]] * 3
    assert no_actors_are_left(three_nodes)

    steps = f"train.steps={job.status()['step'] + 300}"
    with start_job(tmp_path, *ENDLESS, steps, env=three_nodes.env, command=command) as again:
        again.ends()
    assert len(again.events("fault")) == 3
    assert again.state() == "finished"


def test_two_jobs_with_room_for_one_and_a_half_both_finish(three_nodes, tmp_path):
    settings = ["cluster.min_workers=2", "cluster.max_workers=2", "train.steps=20"]
    with (
        start_job(tmp_path, *settings, env=three_nodes.env, name="one") as one,
        start_job(tmp_path, *settings, env=three_nodes.env, name="two") as two,
    ):
        one.ends()
        two.ends()
    assert one.saved_steps() == two.saved_steps() == [20]


def test_draining_the_only_node_saves_durably_and_an_impossible_wait_has_a_deadline(three_nodes, tmp_path):
    kept, *others = three_nodes.nodes
    exclude = f"cluster.exclude={','.join(others)}"
    with start_job(tmp_path, *ENDLESS, exclude, "cluster.wait_seconds=45", env=three_nodes.env) as job:
        assert [worker["node_id"] for worker in job.training_on(1)] == [kept]
        second = forge_ray("train", f"run.storage={tmp_path}", "run.name=run", *ENDLESS, env=three_nodes.env)
        assert (second.returncode, "Another job is running" in second.stderr) == (2, True)
        three_nodes.drain_node(kept)
        job.until(job.saved_steps, "the save")
        three_nodes.kill_node(kept)
        job.ends(code=1)
    assert job.saved_steps() == [max(job.losses())]
    assert "with 0 of 1 workers" in job.log
    assert "Each needs 1 CPU" in job.log


def test_a_drain_of_the_head_saves_and_asks_for_another_submission(shared_cluster, tmp_path):
    """Last, since the head does not come back."""
    shared_cluster.resize(1)
    with start_job(tmp_path, *ENDLESS, env=shared_cluster.env) as job:
        job.training_on(1)
        shared_cluster.drain_node(shared_cluster.head_id, seconds=120)
        job.ends(code=1)
    assert job.state() == "interrupted"
    assert job.saved_steps() == [max(job.losses())]
