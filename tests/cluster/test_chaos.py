"""Twenty faults on five nodes leave no trace in the losses. One replica spans them, so it takes snapshots."""

import os
import random
import signal
import time
from collections import namedtuple
from pathlib import Path

import psutil
import pytest

from forge_ray.runs import latest_submission
from tests.support.cluster import LocalCluster
from tests.support.jobs import forge_ray, start_job
from tests.support.reference import undisturbed_losses

NODES = 5
SETTINGS = [
    "train.sharding=full",
    "train.dtype=float32",
    "optimizer.lr=3e-4",
    "train.steps=1000000",
    "checkpoint.every_steps=25",
    "data.seq_len=32",
    "model.block=tests/support/unhurried.py:UnhurriedBlock",
]
Usage = namedtuple("Usage", "memory threads files")


class Chaos:
    """Each fault returns once the run trains again. One worker is spared, to be watched for leaks."""

    def __init__(self, cluster, job, seed):
        self.cluster, self.job, self.draw = cluster, job, random.Random(seed)
        self.workers = job.training_on(NODES)
        self.spared = self.workers[-1]
        self.seats, self.usage = [], []
        self.dead = []
        self.settle(NODES)

    def settle(self, count):
        self.workers = self.job.training_on(count, without=self.dead)
        rank = [worker["pid"] for worker in self.workers].index(self.spared["pid"])
        self.seats.append((count, rank))
        process = psutil.Process(self.spared["pid"])
        self.usage.append(Usage(process.memory_full_info().uss, process.num_threads(), process.num_fds()))

    def victims(self, count=1):
        # Ranks go by age. Losing only young nodes would make the run distrust newcomers, and wait.
        elders = [each for each in self.workers if each["pid"] != self.spared["pid"]][:2]
        chosen = self.draw.sample(elders, count)
        self.dead += [each["pid"] for each in chosen]
        return chosen

    def kill_worker(self):
        os.kill(self.victims()[0]["pid"], signal.SIGKILL)
        self.settle(len(self.cluster.nodes))

    def kill_rank_zero(self):
        self.dead.append(self.workers[0]["pid"])
        self.cluster.kill_node(self.workers[0]["node_id"])
        self.settle(len(self.cluster.nodes))

    def kill_node(self, count=1):
        self.cluster.kill_node(*(each["node_id"] for each in self.victims(count)))
        self.settle(len(self.cluster.nodes))

    def kill_two_nodes(self):
        self.kill_node(2)

    def drain_node(self):
        node_id, before = self.victims()[0]["node_id"], len(self.job.events("regroup"))
        self.cluster.drain_node(node_id)
        self.settle(len(self.cluster.nodes) - 1)
        self.cluster.kill_node(node_id)
        assert [event["steps_redone"] for event in self.job.events("regroup")[before:]] == [0]

    def join(self):
        before = len(self.job.events("regroup"))
        self.cluster.add_node()
        self.settle(len(self.cluster.nodes))
        assert {event["steps_redone"] for event in self.job.events("regroup")[before:]} == {0}

    def kill_during_a_save(self):
        folder, victim = Path(self.job.run.uri) / "checkpoints", self.victims()[0]
        known = set(folder.iterdir())
        while not set(folder.iterdir()) - known:
            assert self.job.process.poll() is None
            time.sleep(0.001)
        self.cluster.kill_node(victim["node_id"])
        self.settle(len(self.cluster.nodes))

    def kill_during_a_rendezvous(self):
        """A frozen snapshot actor holds the next group back until one of its members has been frozen too."""
        first, second = self.victims(2)
        snapshot_actor = self.cluster.processes("ray::SnapshotActor", self.spared["node_id"])[0]
        spared = psutil.Process(self.spared["pid"])
        snapshot_actor.suspend()
        self.cluster.kill_node(first["node_id"])
        time.sleep(2.5)  # past the survivors' leaving, and short of the wait for a silent store
        os.kill(second["pid"], signal.SIGSTOP)
        snapshot_actor.resume()
        time.sleep(1)
        assert spared.is_running()
        self.cluster.kill_node(second["node_id"])
        self.settle(len(self.cluster.nodes))


@pytest.mark.timeout(900)
def test_twenty_faults_change_no_loss_and_leak_nothing(tmp_path):
    with LocalCluster(NODES) as cluster, start_job(tmp_path, *SETTINGS, env=cluster.env) as job:
        chaos = Chaos(cluster, job, seed=1)
        chaos.kill_rank_zero()
        chaos.join()  # five again, with every survivor one rank lower
        chaos.kill_during_a_save()
        chaos.join()
        for _ in range(6):
            chaos.draw.choice([chaos.kill_worker, chaos.kill_node, chaos.drain_node])()
            if len(cluster.nodes) < NODES:
                chaos.join()
        chaos.kill_during_a_rendezvous()
        chaos.kill_two_nodes()
        chaos.join()  # one, two, one
        chaos.kill_node()
        assert forge_ray("stop", job.run).returncode == 0
        job.ends()

    losses = job.losses()
    assert list(losses) == list(range(1, job.saved_steps()[-1] + 1))
    assert losses == pytest.approx(
        undisturbed_losses(latest_submission(job.run).job(), len(losses)), abs=1e-5
    )
    assert chaos.seats[:3] == [(5, 4), (4, 3), (5, 3)]
    # Like with like: rank 0 also hosts the rendezvous.
    alike = [usage for seat, usage in zip(chaos.seats, chaos.usage, strict=True) if seat == (NODES, 0)]
    first, *_, last = alike
    assert last.memory < first.memory + 20 * 2**20
    assert last.threads <= first.threads + 3
    assert last.files <= first.files + 8
