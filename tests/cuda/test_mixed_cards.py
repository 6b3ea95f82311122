"""A GPU without bf16 trains in float32, but never takes the others with it."""

import pytest

from benchmarks.cards import CARDS
from tests.support.cluster import LocalCluster
from tests.support.jobs import start_job

ENDLESS = ["train.steps=100000000", "cluster.max_workers=2", "cluster.check_gpus=false"]


def test_a_run_moves_from_a_t4_to_an_h100_and_the_next_never_uses_the_t4(tmp_path):
    def add_node(card):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("NULL_GPU", CARDS[card])
            return cluster.add_node(num_gpus=1)

    def ends_up_on_the_h100_alone(job):
        (left_out,) = job.until(lambda: job.events("excluded"), "the T4 is left out")
        assert "Tesla T4 has no bf16" in left_out["message"]
        job.until(lambda: [worker["node_id"] for worker in job.training_on(1)] == [h100], "the H100 trains")

    with LocalCluster() as cluster:
        t4 = add_node("T4")
        with start_job(tmp_path, *ENDLESS, env=cluster.env, name="first") as job:
            assert job.training_on(1)[0]["node_id"] == t4
            h100 = add_node("H100")
            ends_up_on_the_h100_alone(job)
            assert not job.events("fault")
        with start_job(tmp_path, *ENDLESS, env=cluster.env, name="second") as job:
            ends_up_on_the_h100_alone(job)
            assert not job.events("regroup")
