"""Faults of networks, hosts and storage, on real test hosts with two workers each.

Workers are slow to start, so each class takes one job through all of its faults. A test can also run alone.
The sleeps are the lengths of faults.
"""

import contextlib
import os
import random
import re
import signal
import threading
import time
from unittest import mock

import numpy as np
import pytest

from forge_ray.checkpoint.catalog import checkpoints
from forge_ray.config import Data, Job, Run
from forge_ray.data.stream import Stream
from forge_ray.metrics.history import history, timeline
from forge_ray.runs import latest_submission
from forge_ray.storage import Folder
from tests.support.datasets import dataset_of
from tests.support.hosts import BRIDGE, Network
from tests.support.jobs import FORGE_RAY, start_job
from tests.support.reference import undisturbed_losses
from tests.support.s3 import Relay, s3_server

SETTINGS = [
    "train.steps=1000000",
    "train.dtype=float32",
    "model.block=tests/support/unhurried.py:UnhurriedBlock",
    "cluster.max_workers=4",
]
BLIP_SECONDS = 12
PAUSE_SECONDS = 10
# It takes 8 to 15 s. This leaves room for a busy machine, and is less than Ray takes to notice.
MOST_SECONDS_TO_GO_ON = 25
S3_PORT = 8333


def start_on(network, folder, *settings):
    command = [*network.head.enter, *FORGE_RAY, "train"]
    return start_job(folder, *SETTINGS, *settings, env=network.env, command=command)


def trains_on(job, *hosts):
    """Waits for steps that begin after this call, on both workers of each of these hosts and no other."""
    now, node_ids = time.time(), sorted(2 * [host.node_id for host in hosts])

    def has_stepped():
        status = job.status()
        return sorted(each["node_id"] for each in status["workers"]) == node_ids and (
            (status["last_step_time"] or 0) > now
        )

    job.until(has_stepped, f"training on {[host.name for host in hosts]}")
    job.training_on(len(node_ids))


def events_since(job, began, *kinds):
    return [event for event in job.events(*kinds) if event["time"] > began]


def regroup_since(job, began, world_size):
    def regroups():
        return [each for each in events_since(job, began, "regroup") if each["world_size"] == world_size]

    return job.until(regroups, f"a regroup on {world_size} workers")[0]


def worker_pids(hosts):
    return [host.worker_pids() for host in hosts]


def steps_redone(job):
    line = timeline(job.run)
    return int((line.is_step & ~line.is_kept).sum())


def metrics_since(job, began):
    return {name for row in history(job.run) if row["time"] > began for name in row}


def offences(job):
    return (job.run.read_json("offences.json") or {}).get("offences", [])


def assert_nobody_is_blamed(job):
    assert (job.events("excluded"), offences(job)) == ([], [])


def stop_and_check_history(job):
    """Returns the losses."""
    latest_submission(job.run).request_stop()
    job.until(lambda: job.process.poll() is not None, "the job stops")
    assert job.state() == "stopped", job.log[-6000:]
    losses = job.losses()
    assert list(losses) == list(range(1, job.saved_steps()[-1] + 1))
    return losses


class TestNetworkAndHostFaults:
    @pytest.fixture(scope="class")
    @classmethod
    def network(cls, tmp_path_factory):
        with Network(tmp_path_factory.mktemp("network")) as network:
            network.add_host()
            network.add_host()
            yield network

    @pytest.fixture(scope="class")
    @classmethod
    def job(cls, network, tmp_path_factory):
        with start_on(
            network, tmp_path_factory.mktemp("runs"), "optimizer.lr=3e-4", "data.seq_len=32"
        ) as job:
            yield job

    @pytest.fixture
    def hosts(self, network, job):
        """The two that the job trains on."""
        trains_on(job, *network.hosts)
        return network.hosts

    def test_a_blip_at_the_head_costs_nothing(self, network, job, hosts):
        began, pids, redone = time.time(), worker_pids(hosts), steps_redone(job)
        with network.head.cut_off():
            time.sleep(BLIP_SECONDS)
        trains_on(job, *hosts)
        assert events_since(job, began, "fault", "regroup", "restore") == []
        assert (worker_pids(hosts), steps_redone(job)) == (pids, redone)

    def test_the_workers_and_their_state_outlive_the_controller(self, network, job, hosts):
        began, pids, redone = time.time(), worker_pids(hosts), steps_redone(job)
        (controller,) = network.head.processes("ray::ElasticController")
        controller.kill()
        job.until(
            lambda: set(network.head.processes("ray::ElasticController")) - {controller}, "a new controller"
        )
        trains_on(job, *hosts)
        job.training_on(4, steps=30)  # the old group may train on while the new controller starts
        assert (worker_pids(hosts), steps_redone(job)) == (pids, redone)
        assert not any(event["steps_redone"] for event in events_since(job, began, "regroup"))
        assert "cluster/checkpoint_age_sec" in metrics_since(job, began)

    def test_a_paused_host_is_left_behind_and_comes_back_unblamed(self, job, hosts):
        began, pids = time.time(), worker_pids(hosts)
        with hosts[0].paused():
            time.sleep(PAUSE_SECONDS)
            regroup = regroup_since(job, began, world_size=2)
        assert (regroup["source"], regroup["steps_redone"]) == ("replica", 0)
        assert regroup["time"] - began < MOST_SECONDS_TO_GO_ON
        trains_on(job, *hosts)
        assert worker_pids(hosts) == pids
        assert_nobody_is_blamed(job)

    def test_three_pauses_of_all_workers_are_nobodys_fault(self, job, hosts):
        for _ in range(3):
            with hosts[0].workers_paused(), hosts[1].workers_paused():
                time.sleep(PAUSE_SECONDS)
            trains_on(job, *hosts)
        assert_nobody_is_blamed(job)

    def test_of_two_hosts_that_cannot_talk_one_goes_on_until_the_link_is_mended(self, job, hosts):
        began, pids = time.time(), worker_pids(hosts)
        with hosts[0].cut_from(hosts[1]):
            regroup = regroup_since(job, began, world_size=2)
            assert len({worker["node_id"] for worker in job.training_on(2)}) == 1
        assert (regroup["source"], regroup["steps_redone"]) == ("replica", 0)
        assert regroup["time"] - began < MOST_SECONDS_TO_GO_ON
        trains_on(job, *hosts)
        assert worker_pids(hosts) == pids
        assert_nobody_is_blamed(job)

    def test_the_run_outlives_a_host_with_idle_workers(self, network, job, hosts):
        with hosts[0].cut_from(hosts[1]):
            node_id = job.training_on(2)[0]["node_id"]
            busy, idle = sorted(hosts, key=lambda host: host.node_id != node_id)
            pids = busy.worker_pids()
            assert idle.worker_pids()
            idle.vanish()
        newcomer = network.add_host()
        job.until(lambda: network.is_declared_dead(idle), "Ray declares the host dead")
        trains_on(job, busy, newcomer)
        assert busy.worker_pids() == pids

    def test_a_group_that_loses_the_head_saves_and_a_spare_host_takes_over(self, network, job, hosts):
        spare = network.add_host()
        trains_on(job, *hosts)
        began, step = time.time(), job.status()["step"]
        with network.head.cut_from(*hosts):
            job.until(lambda: max(job.saved_steps(), default=0) >= step, "the group's own checkpoint")
            regroup = regroup_since(job, began, world_size=2)
            committed = checkpoints(job.run)
            trains_on(job, spare)
        first = events_since(job, began, "regroup")[0]  # the spare's workers may come one by one
        assert (first["source"], first["step"]) == ("checkpoint", committed[-1].step)

        job.until(lambda: not any(worker_pids(hosts)), "the old group ends")
        trains_on(job, spare)
        assert checkpoints(job.run) == committed
        job.until(
            lambda: (
                {"cluster/snapshot_age_sec", "cluster/checkpoint_age_sec"}
                <= metrics_since(job, regroup["time"])
            ),
            "the ages of the snapshot and the checkpoint",
            timeout=30,
        )

    def test_the_faults_leave_no_trace_in_the_losses(self, job):
        job.until(lambda: job.status()["step"], "a step")
        losses = stop_and_check_history(job)
        assert_nobody_is_blamed(job)
        expected = undisturbed_losses(latest_submission(job.run).job(), len(losses))
        assert losses == pytest.approx(expected, abs=1e-5)


class Storage:
    """S3 as the hosts see it. This process reads the same bucket directly, whatever the fault."""

    def __init__(self, server, listener):
        self.uri = server.uri
        with mock.patch("socket.create_server", return_value=listener):
            self.relay = Relay(server)

    @contextlib.contextmanager
    def stalled(self):
        """Requests hang until the block ends."""
        is_over = threading.Event()
        try:
            with mock.patch.object(self.relay, "before_request", lambda _: is_over.wait()):
                yield
        finally:
            is_over.set()

    def down(self):
        """Connections are closed without an answer."""
        return mock.patch.object(self.relay, "before_request", side_effect=OSError)


def printed_step(job):
    """While storage is out, only the job's output tells how far it is."""
    return max(map(int, re.findall(r"^step +(\d+)/", job.log, re.MULTILINE)), default=0)


def plant_garbage(folder):
    """The settings of a run, and the step at which it first meets garbage, once its loss has settled."""
    draw = random.Random(0)
    texts = [" ".join(draw.choices(["alpha", "beta", "gamma", "delta"], k=60)) for _ in range(450)]
    data = dataset_of(folder, "text", [*texts, "".join(draw.choices("#$%&*0123456789", k=50))])
    for seed in range(1000):
        stream = Stream(Job(run=Run(seed=seed), data=Data(path=data)))
        for step in range(1, 120):
            ids = stream.batch(step, range(8)).targets
            if garbage := ((ids > ord(" ")) & (ids < ord("a"))).sum():
                break
        if step >= 100 and garbage >= 25:
            return [f"data.path={data}", f"run.seed={seed}", "optimizer.warmup_steps=5"], step
    raise AssertionError("no seed puts the garbage in a late step")


class TestStorageFaults:
    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, tmp_path_factory):
        with s3_server(tmp_path_factory.mktemp("s3")) as server:
            yield server

    @pytest.fixture(scope="class")
    @classmethod
    def network(cls, server, tmp_path_factory):
        with Network(
            tmp_path_factory.mktemp("network"), AWS_ENDPOINT_URL=f"http://{BRIDGE}:{S3_PORT}"
        ) as network:
            network.add_host()
            network.add_host()
            yield network

    @pytest.fixture(scope="class")
    @classmethod
    def storage(cls, server, network):
        storage = Storage(server, network.listen(S3_PORT))
        with contextlib.closing(storage.relay):
            yield storage

    @pytest.fixture(scope="class")
    @classmethod
    def garbage(cls, tmp_path_factory):
        return plant_garbage(tmp_path_factory.mktemp("data"))

    @pytest.fixture(scope="class")
    @classmethod
    def job(cls, network, storage, garbage, tmp_path_factory):
        folder = tmp_path_factory.mktemp("logs")
        settings = [*garbage[0], "cluster.min_workers=4", "train.sharding=full", "metrics.log_interval=1"]
        with start_on(network, folder, *settings, f"run.storage={storage.uri}") as job:
            job.run = Folder(f"{storage.uri}/run")
            job.until(lambda: printed_step(job), "the first step")
            yield job

    def test_a_loss_spike_does_not_wait_for_storage(self, network, storage, garbage, job):
        _, spike = garbage
        job.until(lambda: printed_step(job) >= spike - 20, "the steps before the spike")
        began, pids = time.time(), worker_pids(network.hosts)
        with storage.stalled():
            assert printed_step(job) < spike
            job.until(lambda: printed_step(job) >= spike + 15, "the steps after the spike")
        trains_on(job, *network.hosts)
        job.until(lambda: spike in [event["step"] for event in job.events("spike")], "the spike's event")
        assert events_since(job, began, "fault", "regroup") == []
        assert worker_pids(network.hosts) == pids
        ends = [row["time"] for row in history(job.run, every_step=True)]
        assert np.diff(ends[spike - 2 :]).max() < 10, "a step waited for a request to time out"

    def test_a_replacement_trains_while_the_upload_hangs(self, network, storage, job):
        trains_on(job, *network.hosts)
        began, step = time.time(), printed_step(job)
        regroups = job.log.count("Regrouped on")
        with storage.stalled():
            os.kill(min(network.hosts[0].worker_pids()), signal.SIGKILL)
            job.until(lambda: job.log.count("Regrouped on") > regroups, "training resumes", timeout=60)
            job.until(lambda: printed_step(job) >= step + 20, "training goes on")
        assert regroup_since(job, began, world_size=4)["source"] == "snapshot"

    def test_a_worker_that_starts_during_an_outage_is_not_blamed(self, network, storage, job):
        trains_on(job, *network.hosts)
        host = network.hosts[1]
        pids, before = host.worker_pids(), len(offences(job))
        with storage.down():
            os.kill(min(pids), signal.SIGKILL)
            job.until(lambda: host.worker_pids() - pids, "a replacement starts")
            time.sleep(PAUSE_SECONDS)
        trains_on(job, *network.hosts)
        assert job.events("excluded") == []
        assert len(offences(job)) <= before + 1, "only the worker that was killed may count"

    def test_the_faults_leave_no_gap_in_the_history(self, job):
        assert stop_and_check_history(job)
