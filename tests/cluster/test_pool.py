"""What Ray says of a dead actor decides whether the job is blamed for it."""

import sys

from tests.support.servers import running, wait_for

PROGRAM = """
import os, sys, time, ray
from forge_ray.cluster.nodes import on_node
from forge_ray.cluster.runner.pool import reason_to_blame

@ray.remote(num_cpus=0, **on_node(sys.argv[1]))
class Worker:
    def crash(self):
        os._exit(1)

    def ping(self):
        pass

def is_blamed(call):
    while True:
        error = call.remote().future().exception()
        if isinstance(error, ray.exceptions.ActorDiedError):
            return bool(reason_to_blame(error))
        time.sleep(0.2)

crashing = Worker.remote()
print("a crash is blamed:", is_blamed(crashing.crash))
worker = Worker.remote()
ray.get(worker.ping.remote())
print("up and running")
print("a lost node is blamed:", is_blamed(worker.ping))
"""


def test_a_worker_that_goes_with_its_node_is_no_failed_start(shared_cluster, tmp_path):
    shared_cluster.resize(1)
    log, command = tmp_path / "log", [sys.executable, "-u", "-c", PROGRAM, *shared_cluster.nodes]
    with running(command, log, env=shared_cluster.env) as process:
        wait_for(lambda: "up and running" in log.read_text(), "the worker")
        shared_cluster.resize(0)
        process.wait(120)
    assert "a crash is blamed: True" in log.read_text()
    assert "a lost node is blamed: False" in log.read_text()
