"""The CPU overlay's entrypoint, environment and start parameters, run without Kubernetes.

Only addresses change: volumes become temporary folders, and the MLflow Service a local port.
"""

import json
import os
import secrets
import signal
import sys
import urllib.request
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from ray._private import ray_constants

from forge_ray.storage import Folder
from tests.k8s.rendered import Overlay
from tests.support.cluster import LocalCluster
from tests.support.jobs import RunningJob
from tests.support.servers import CHECKOUT, free_port, is_listening, running, wait_for

DRAIN_SECONDS = "RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S"


class OverlayCluster(LocalCluster):
    def __init__(self, overlay, workers):
        super().__init__(workers, head=overlay.start_options("head"), **overlay.start_options("worker"))

    def evict(self, node_id):
        """What `ray start --block` does on SIGTERM. True if the node left by itself, before the timeout."""
        node = self.nodes[node_id]
        node._drain_node_before_shutdown()
        has_left = "raylet" in dict(node.dead_processes())
        self.kill_node(node_id)
        return has_left


@pytest.fixture
def overlay():
    return Overlay("cpu")


@pytest.fixture
def mlflow(overlay, tmp_path, monkeypatch):
    """Calls the overlay's server under the name that the head uses."""
    port, uri = free_port(), urlsplit(overlay.env("head")["MLFLOW_TRACKING_URI"])
    for name, value in overlay.env("worker").items() | overlay.env("head").items():
        monkeypatch.setenv(name, value.replace(uri.netloc, f"127.0.0.1:{port}"))
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")

    def call(path, body=None):
        request = urllib.request.Request(
            f"http://127.0.0.1:{port}/api/2.0/mlflow/{path}",
            body and json.dumps(body).encode(),
            {"Content-Type": "application/json", "Host": uri.netloc},
        )
        with urllib.request.urlopen(request, timeout=60) as reply:
            return json.load(reply)

    container = overlay.container("mlflow")
    volume = container["volumeMounts"][0]["mountPath"]
    command = [part.replace(f"{volume}/", f"{tmp_path}/") for part in container["command"]]
    command += ["--host=127.0.0.1", f"--port={port}"]
    env = os.environ | overlay.env("mlflow")
    del env["MLFLOW_TRACKING_URI"]
    with running(command, tmp_path / "mlflow.log", env=env, cwd=tmp_path):
        wait_for(lambda: is_listening(port), "the MLflow server")
        yield call


def test_a_drain_redoes_nothing_and_a_new_cluster_finishes_the_run(overlay, mlflow, tmp_path, monkeypatch):
    monkeypatch.setattr(ray_constants, DRAIN_SECONDS, float(overlay.env("worker")[DRAIN_SECONDS]))
    volume = overlay.container("head")["volumeMounts"][0]["mountPath"]
    entrypoint = overlay.job["entrypoint"].replace(f"={volume}/", f"={tmp_path}/")
    run, log = Folder(tmp_path / "runs/tiny"), tmp_path / "job.log"

    monkeypatch.setenv("RAY_AUTH_TOKEN", secrets.token_hex())
    with (
        OverlayCluster(overlay, overlay.groups["worker"]["maxReplicas"]) as cluster,
        running(["bash", "-c", entrypoint], log, env=cluster.env, cwd=CHECKOUT) as driver,
    ):
        job = RunningJob(driver, run, log)
        leaving, staying = job.training_on(2)
        regroups = len(job.events("regroup"))
        assert cluster.evict(leaving["node_id"]), job.log
        assert job.training_on(1)[0]["pid"] == staying["pid"]
        assert [event["steps_redone"] for event in job.events("regroup")[regroups:]] == [0]
        job.until(job.saved_steps, "a checkpoint")
        job.until(lambda: "#/experiments/" in job.log, "MLflow has the run")
        driver.send_signal(signal.SIGKILL)
    saved = job.saved_steps()[-1]

    # The entrypoint trains for many minutes. A shorter schedule with the same past is still the same run.
    steps = 2 * saved
    monkeypatch.setenv("RAY_AUTH_TOKEN", secrets.token_hex())
    with (
        OverlayCluster(overlay, overlay.groups["worker"]["minReplicas"]) as cluster,
        running(
            ["bash", "-c", f"{entrypoint} train.steps={steps}"], log, env=cluster.env, cwd=CHECKOUT
        ) as driver,
    ):
        job = RunningJob(driver, run, log)
        job.ends()
    assert job.state() == "finished"
    assert [event["step"] for event in job.events("start", "restore")] == [0, saved]
    assert list(job.losses()) == list(range(1, steps + 1))
    experiment = mlflow("experiments/get-by-name?experiment_name=forge-ray")["experiment"]["experiment_id"]
    (tracked,) = mlflow("runs/search", {"experiment_ids": [experiment]})["runs"]
    assert tracked["info"]["status"] == "FINISHED"
    points = mlflow(
        f"metrics/get-history?run_id={tracked['info']['run_id']}&metric_key=train/loss&max_results=9999"
    )
    assert set(range(10, steps + 1, 10)) <= {int(point["step"]) for point in points["metrics"]}
