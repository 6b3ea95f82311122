"""The hub on a real cluster: under a real Prometheus, through its own death, and in a user's loop."""

import json
import re
import subprocess
import sys
import urllib.parse
import urllib.request
from types import SimpleNamespace

import pytest

from forge_ray.cluster.metrics import gauges
from forge_ray.commands.status import status
from forge_ray.metrics.history import events, history
from forge_ray.metrics.reports import AGES
from forge_ray.storage import Folder
from tests.support.cluster import LocalCluster
from tests.support.jobs import forge_ray, start_job
from tests.support.servers import CHECKOUT, free_port, is_listening, program, running, wait_for

MONITORING = CHECKOUT / "k8s/monitoring"
STATE_API = {"RAY_TRAIN_ENABLE_STATE_TRACKING": "1"}
SECRET = "only-the-driver-knows-this"
SECRET_TRACKER = """
import os
from forge_ray import Tracker

class Leaky(Tracker):
    def log(self, rows):
        raise RuntimeError("refused " + os.environ["MY_TRACKER_TOKEN"])
"""


@pytest.fixture(scope="module")
def dashboard_port():
    return free_port()


@pytest.fixture(scope="module")
def cluster(dashboard_port):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_metrics_report_interval_ms", "1000")
        with LocalCluster(nodes=2, dashboard_port=dashboard_port) as cluster:
            yield cluster


@pytest.fixture
def train_runs(cluster, dashboard_port):
    """Ray Train's state API, by the name of the run."""
    from ray._private.authentication.http_token_authentication import get_auth_headers_if_auth_enabled

    def train_runs():
        url = f"http://127.0.0.1:{dashboard_port}/api/train/v2/runs/v1"
        request = urllib.request.Request(url, headers=get_auth_headers_if_auth_enabled({}))
        with urllib.request.urlopen(request, timeout=60) as reply:
            return {each["name"]: each for each in json.load(reply)["train_runs"]}

    return train_runs


@pytest.fixture
def query(cluster, tmp_path):
    from ray._private.authentication.http_token_authentication import get_auth_headers_if_auth_enabled

    targets = [
        f"{node.node_ip_address}:{node.metrics_export_port}" for node in cluster._cluster.list_all_nodes()
    ]
    scrape = {"job_name": "ray", "scrape_interval": "1s", "static_configs": [{"targets": targets}]}
    if headers := get_auth_headers_if_auth_enabled({}):  # Ray's metrics port wants the cluster's token
        scrape["authorization"] = {"credentials": next(iter(headers.values())).removeprefix("Bearer ")}
    (tmp_path / "prometheus.yaml").write_text(json.dumps({"scrape_configs": [scrape]}))
    port = free_port()
    command = [
        program("prometheus"),
        "--config.file=prometheus.yaml",
        f"--web.listen-address=127.0.0.1:{port}",
    ]

    def query(expression):
        url = f"http://127.0.0.1:{port}/api/v1/query?{urllib.parse.urlencode({'query': expression})}"
        with urllib.request.urlopen(url, timeout=60) as reply:
            return json.load(reply)["data"]["result"]

    with running(command, tmp_path / "prometheus.log", cwd=tmp_path):
        wait_for(lambda: is_listening(port), "Prometheus")
        yield query


def test_the_alerts_pass_their_tests():
    subprocess.run([program("promtool"), "test", "rules", "alerts.test.yaml"], cwd=MONITORING, check=True)


def test_ages_are_exported_however_many_names_a_function_reports(monkeypatch):
    exported = {}

    def gauge(name, *_):
        return SimpleNamespace(set=lambda value, _: exported.update({name: value}))

    monkeypatch.setattr(gauges, "Gauge", gauge)
    metrics = {f"train/own{n}": 1 for n in range(500)} | dict(zip(AGES, (5, 70), strict=True))
    summary = {"step": 1, "step_time": None, "metrics": metrics, "workers": [], "events": []}
    gauges.Gauges("run", 600).publish(summary)
    assert sum("own" in name for name in exported) == gauges.MOST_OWN_NAMES
    alerts = (MONITORING / "alerts.yaml").read_text()
    names = sorted(set(re.findall(r"ray_(forge_\w+(?:age|interval)_sec)", alerts)))
    assert [exported[name] for name in names] == [600, 70, 5]


def test_a_users_own_torch_trainer_is_watched(cluster, tmp_path):
    script = (CHECKOUT / "tests/support/watched_loop.py").read_text()
    settings = f"storage={str(tmp_path)!r}, metrics=forge_ray.config.Metrics(enable_mlflow=False), steps="
    script = script.replace("import forge_ray", "import forge_ray.config").replace("steps=", settings)
    script = script.replace(
        "=scaling)", f"=scaling, run_config=ray.train.RunConfig(storage_path={str(tmp_path)!r}))"
    )
    result = subprocess.run([sys.executable, "-c", script], env=cluster.env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    run = Folder(tmp_path / "own-loop")
    rows = list(history(run))
    assert [row["step"] for row in rows] == list(range(10, 101, 10))
    assert rows[-1]["train/loss"] < rows[0]["train/loss"]
    assert (rows[-1]["train/tokens"], rows[-1]["cluster/world_size"]) == (100 * 2 * 16 * 64, 2)
    assert rows[-1]["train/mfu"] > 0
    assert len(re.findall(r"^step +\d+/100 ", result.stdout, re.MULTILINE)) == 10
    assert status(run)["state"] == "finished"


def test_the_driver_can_ask_for_the_straggler(cluster, tmp_path):
    script = f"""
import ray
from forge_ray.cluster.metrics.hub import Hub
from forge_ray.metrics.reports import Batch, StepReport
from tests.support.watching import submit, worker

ray.init()
hub = Hub.start(submit({str(tmp_path)!r}))
assert hub.straggler().result(60) is None
steps = [StepReport(n, n + 1, None, None, n, n + 1) for n in range(12)]
for rank in range(2):
    own = [step._replace(compute_sec=1 + rank) for step in steps]
    stored = hub.send(Batch(worker(rank, 2, attempt=3), own, {{}}, urgent=True))
stored.result(60)
assert hub.straggler().result(60) == (3, 1, 2)
hub.close("finished", 20)
"""
    subprocess.run([sys.executable, "-c", script], env=cluster.env, cwd=CHECKOUT, check=True)


def test_the_state_api_shows_a_failed_function_and_no_credential(cluster, train_runs, tmp_path):
    script = f"""
import os, forge_ray, forge_ray.config, ray.train

def train():
    raise RuntimeError("refused " + os.environ["HF_TOKEN"])

secret = os.environ["MY_TOKEN"]
settings = dict(worker_runtime_env=dict(env_vars=dict(HF_TOKEN=secret)), storage_path={str(tmp_path)!r})
forge_ray.ElasticTrainer(
    train,
    train_loop_config=dict(token=secret, lr=0.25),
    run_config=ray.train.RunConfig(name="failing", **settings),
    metrics=forge_ray.config.Metrics(enable_mlflow=False),
).fit()
"""
    env = cluster.env | STATE_API | {"MY_TOKEN": SECRET}
    result = subprocess.run([sys.executable, "-c", script], env=env, capture_output=True, text=True)
    assert "WorkerGroupError" in result.stderr
    run = train_runs()["failing"]
    assert run["status"] == "ERRORED" and "refused ***" in run["status_detail"]
    assert run["run_settings"]["train_loop_config"]["lr"] == 0.25
    assert SECRET not in json.dumps(run)


def test_a_run_is_scraped_and_outlives_its_hub(cluster, query, train_runs, tmp_path):
    (tmp_path / "leaky.py").write_text(SECRET_TRACKER)
    env = cluster.env | STATE_API | {"MY_TRACKER_TOKEN": SECRET, "PYTHONPATH": str(tmp_path)}
    settings = ["train.steps=1000000", "cluster.max_workers=2", "cluster.min_workers=1", "data.seq_len=32"]
    settings += ["train.micro_batch=2", "metrics.trackers=leaky:Leaky"]
    with start_job(tmp_path / "runs", *settings, env=env) as job:
        workers = job.training_on(2, steps=20)
        dashboard = json.loads((MONITORING / "dashboard.json").read_text())
        for panel in dashboard["panels"]:
            for expression in (target["expr"].replace("$run", "run") for target in panel["targets"]):
                if "_host_sent_" in expression:  # absent where loopback is the only interface
                    continue
                if any(each in expression for each in ("_gpu_", "_eval_", "_snapshot_age_")):
                    assert query(expression) == [], "what is not measured is absent"
                else:
                    job.until(lambda expression=expression: query(expression), expression, 60)
        ranks = 'count by (rank) (ray_forge_rank_compute_sec{run="run"})'
        job.until(lambda: len(query(ranks)) == 2, "both ranks are exported")
        state = 'ray_train_controller_state{ray_train_run_name="run",ray_train_controller_state="RUNNING"}>0'
        job.until(lambda: query(state), "Ray Train's own series are exported")
        listed = train_runs()["run"]
        assert listed["status"] == "RUNNING"
        assert {each["pid"] for each in workers} in [
            {each["pid"] for each in attempt["workers"]} for attempt in listed["attempts"]
        ]

        [hub] = cluster.processes("ray::MetricsHub")
        hub.kill()
        killed_at = job.status()["step"]
        job.until(lambda: job.status()["step"] > killed_at + 20, "a new hub stores steps")
        assert [each["pid"] for each in job.status()["workers"]] == [each["pid"] for each in workers]
        assert not job.events("fault")

        job.until(
            lambda: len(query(ranks + " and on () count(ray_forge_step) == 1")) == 2, "the new hub's gauges"
        )
        cluster.drain_node(workers[1]["node_id"], seconds=600)
        job.training_on(1)
        job.until(lambda: len(query(ranks)) == 1, "the departed rank is cleared")
        assert forge_ray("stop", job.run).returncode == 0
        job.ends()

    steps = list(history(job.run, every_step=True))
    assert [row["step"] for row in steps] == list(range(1, len(steps) + 1))
    assert all("train/loss" in row for row in steps)
    printed = [int(step) for step in re.findall(r"^step +(\d+)/", job.log, re.MULTILINE)]
    assert len(printed) == len(set(printed)) and printed[-1] == len(steps)
    assert len({event["id"] for event in events(job.run)}) == len(events(job.run))

    assert train_runs()["run"]["status"] == "ABORTED"  # Ray's word for a run that was stopped
    assert SECRET not in json.dumps(train_runs())
    assert "refused ***" in job.log
    logs = Folder(cluster._cluster.head_node.get_logs_dir_path())
    for folder in (Folder(tmp_path / "runs"), logs):
        assert not [name for name in folder.sizes() if SECRET.encode() in folder.read(name)]
    wait_for(lambda: not cluster.processes("ray::MetricsHub"), "the hub to end")
