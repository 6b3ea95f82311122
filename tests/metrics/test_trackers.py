"""The trackers' process with real clients, a real MLflow server and a stand-in for W&B's."""

import contextlib
import math
import shutil
import sys
from pathlib import Path

import psutil
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from forge_ray.commands.status import status
from forge_ray.commands.sync import sync
from forge_ray.errors import BadInput, ForgeError
from forge_ray.metrics.trackers.follow import safe_name
from forge_ray.metrics.trackers.process import TrackerProcess
from forge_ray.metrics.trackers.states import read_state
from tests.support.servers import CHECKOUT, free_port, running, wait_for
from tests.support.trackers import WANDB_KEY, MLflowServer, WandbServer
from tests.support.watching import loss_at, simulated

PASSWORD = "correct-horse-battery"


def logged(last):
    return [(step, loss_at(step)) for step in range(10, last + 1, 10)]


@contextlib.contextmanager
def following(simulation):
    trackers = TrackerProcess(simulation.submission, simulation.lines.append)
    try:
        yield trackers
    finally:
        trackers.kill()


def finish(simulation, trackers, state="finished", timeout=120):
    assert simulation.collector.close(60)
    trackers.close(state, timeout)


@pytest.fixture(scope="module")
def mlflow_server(tmp_path_factory):
    with MLflowServer(tmp_path_factory.mktemp("mlflow")) as server:
        yield server


@pytest.fixture
def wandb_server(monkeypatch):
    with WandbServer() as server:
        for name, value in server.env.items():
            monkeypatch.setenv(name, value)
        yield server


def test_servers_that_are_down_and_hang_end_up_with_every_step_once(
    tmp_path, monkeypatch, mlflow_server, wandb_server
):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", mlflow_server.url.replace("//", f"//me:{PASSWORD}@"))
    monkeypatch.setenv("WANDB_INIT_TIMEOUT", "4")
    servers = mlflow_server, wandb_server
    both = {"enable_mlflow": True, "enable_wandb": True}

    def hold(last):
        wait_for(lambda: all(server.points("run") == logged(last) for server in servers), f"step {last}")

    with simulated(tmp_path, "failed", steps=50, **both) as first, following(first) as trackers:
        first.train(range(1, 21))
        wait_for(lambda: all(each["behind"] for each in status(first.run)["trackers"]), "the outage to show")
        for server in reversed(servers):
            server.start()
        hold(20)
        for server in servers:
            server.hang()
        first.train(range(21, 41))
        first.event("fault", f"rank 1 died: key {WANDB_KEY}")
        wait_for(lambda: read_state(first.run, "W&B")["step"] == 40, "the client to take what it cannot send")
        finish(first, trackers, "failed", timeout=2)
    assert sum("forge-ray sync" in line for line in first.lines) == 2
    monkeypatch.delenv("WANDB_INIT_TIMEOUT")
    mlflow_server.thaw()
    wandb_server.kill()
    wandb_server.start()

    extra = {"loss/we(i)rd %/../x": 2.0, "loss/broken": math.nan, "loss/huge": math.inf}
    with (
        simulated(tmp_path, steps=60, record={"parent": "other@5"}, **both) as second,
        following(second) as trackers,
    ):
        second.train(range(16, 61), extra=extra)
        finish(second, trackers)
    hold(60)
    assert not any(each["behind"] for each in status(second.run)["trackers"])

    [run] = mlflow_server.runs("run")
    params, tags = ({each["key"]: each["value"] for each in run["data"][kind]} for kind in ("params", "tags"))
    assert run["info"]["status"] == "FINISHED"
    assert (params["train.steps"], tags["changed.train.steps"], tags["forge.parent"]) == (
        "50",
        "60",
        "other@5",
    )
    assert "fault: rank 1 died: key ***" in tags.values()
    assert mlflow_server.points("run", "train/tokens_per_sec") == [(step, 120) for step, _ in logged(60)]
    assert mlflow_server.points("run", safe_name("loss/we(i)rd %/../x")) == [(50, 2), (60, 2)]
    assert mlflow_server.points("run", "loss/broken") == mlflow_server.points("run", "loss/huge") == []

    assert len(wandb_server.run_ids) == 1
    assert wandb_server.exit_codes == [0]
    assert wandb_server.config["train.steps"]["value"] == 60
    assert wandb_server.points("run", "train/mfu") == [(step, pytest.approx(0.06)) for step, _ in logged(60)]
    assert "fault: rank 1 died: key ***" in wandb_server.summary.values()

    written = [path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()]
    everything = b"".join([*written, *wandb_server.bodies, str([first.lines, second.lines, run]).encode()])
    assert PASSWORD.encode() not in everything
    assert WANDB_KEY.encode() not in everything

    # A state as the first release wrote it, less its cursor, and a shell that does not name the server.
    monkeypatch.delenv("MLFLOW_TRACKING_URI")
    state = second.run / "trackers"
    state.write_json("mlflow.json", {"name": "MLflow", "destination": mlflow_server.url})
    sync(second.run, [], 120)
    hold(60)


def test_a_killed_driver_leaves_a_true_status_in_a_store_that_sync_can_rebuild(tmp_path, monkeypatch, capsys):
    from mlflow import MlflowClient

    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    storage = tmp_path / "my runs #1"
    with simulated(storage, "interrupted", enable_mlflow=True) as simulation:
        simulation.train(range(1, 31))
    driver = (
        "import sys, time; from forge_ray import runs, storage;"
        "from forge_ray.metrics.trackers.process import TrackerProcess;"
        "TrackerProcess(runs.latest_submission(storage.Folder(sys.argv[1])), print); time.sleep(300)"
    )
    with running([sys.executable, "-c", driver, simulation.run], tmp_path / "log", cwd=CHECKOUT) as process:
        wait_for(lambda: read_state(simulation.run, "MLflow").get("step") == 30, "the embedded store")
        [child] = psutil.Process(process.pid).children()
    wait_for(lambda: not child.is_running() or child.status() == psutil.STATUS_ZOMBIE, "the trackers to end")
    assert read_state(simulation.run, "MLflow")["closed"]["state"] == "interrupted"

    (storage / "mlflow.db").unlink()
    sync(simulation.run, [], 120)
    assert "mlflow ui --backend-store-uri" in capsys.readouterr().out
    shutil.copy(storage / "mlflow.db", tmp_path / "copy.db")
    client = MlflowClient(f"sqlite:///{tmp_path}/copy.db")
    [run] = client.search_runs([client.get_experiment_by_name("forge-ray").experiment_id])
    assert run.info.status == "KILLED"
    assert [
        (each.step, each.value) for each in client.get_metric_history(run.info.run_id, "train/loss")
    ] == logged(30)


def test_wandb_without_a_key_records_offline_and_sync_uploads_it(tmp_path, monkeypatch, wandb_server):
    monkeypatch.delenv("WANDB_API_KEY")
    with simulated(tmp_path, "stopped", enable_wandb=True) as simulation, following(simulation) as trackers:
        simulation.train(range(1, 31))
        finish(simulation, trackers, "stopped")
    assert "WANDB_API_KEY" in simulation.lines[-1]
    [recording] = Path(simulation.run.uri).glob("wandb/offline-run-*/*.wandb")
    assert str(loss_at(30)).encode() in recording.read_bytes()

    monkeypatch.setenv("WANDB_API_KEY", WANDB_KEY)
    wandb_server.start()
    sync(simulation.run, [], 120)
    assert wandb_server.points("run") == logged(30)
    assert (wandb_server.summary["state"], wandb_server.exit_codes) == ("stopped", [255])


def test_a_final_evaluation_reaches_wandb_which_has_its_step_already(tmp_path, wandb_server):
    wandb_server.start()
    with simulated(tmp_path, enable_wandb=True) as simulation, following(simulation) as trackers:
        simulation.train(range(1, 21))
        simulation.train([20], is_step=False, extra={"accuracy": 0.75})
        finish(simulation, trackers)
    assert wandb_server.points("run") == logged(20)
    assert wandb_server.summary["accuracy"] == 0.75


def test_sync_fills_a_tracker_that_was_off_with_each_steps_first_attempt(tmp_path):
    with simulated(tmp_path) as simulation:
        simulation.train(range(1, 26))
        simulation.train(range(6, 41), attempt=1, global_loss=9.0)
    for _ in range(2):
        sync(simulation.run, ["metrics.enable_tensorboard=true"], 120)
    board = EventAccumulator(f"{simulation.run}/tensorboard").Reload()
    expected = [*logged(20), (30, 9), (40, 9)]
    assert [(each.step, pytest.approx(each.value)) for each in board.Scalars("train/loss")] == expected
    assert {"config", "events", "state"} <= set(board.Tags()["tensors"])


OWN_TRACKER = """
import os
from forge_ray import Tracker

class Steps(Tracker):
    def log(self, rows):
        crashed = self.run.local_storage / "crashed"
        if not crashed.exists():
            crashed.touch()
            os._exit(1)
        with open(self.run.local_storage / "steps.txt", "a") as file:
            file.writelines(f"{row['step']} " for row in rows)
"""


@pytest.fixture
def own_tracker(tmp_path, monkeypatch):
    (tmp_path / "my_trackers.py").write_text(OWN_TRACKER)
    monkeypatch.syspath_prepend(tmp_path)
    return {"trackers": ["my_trackers:Steps"]}


def test_a_users_tracker_is_one_class_and_may_even_crash(tmp_path, own_tracker):
    with simulated(tmp_path, **own_tracker) as simulation, following(simulation) as trackers:
        simulation.train(range(1, 21))
        wait_for((tmp_path / "steps.txt").exists, "the process to start again")
        simulation.train(range(21, 26))
        finish(simulation, trackers)
    assert (tmp_path / "steps.txt").read_text() == "10 20 25 "


def test_a_superseded_job_leaves_the_trackers_to_its_successor(tmp_path):
    with simulated(tmp_path, enable_tensorboard=True) as old:
        old.train(range(1, 11))
    with simulated(tmp_path), following(old) as trackers:
        trackers.close("interrupted", 120)
    assert not old.run.exists("tensorboard")
    assert not old.run.exists("trackers")


def test_sync_says_what_is_wrong(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{free_port()}")
    with simulated(tmp_path, enable_mlflow=True, trackers=["os:getcwd"]) as simulation:
        assert simulation.submission.state() == "running"
        with pytest.raises(BadInput, match="running job feeds"):
            sync(simulation.run, [], 120)
    with pytest.raises(BadInput, match="only metrics"):
        sync(simulation.run, ["train.steps=5"], 120)
    with pytest.raises(ForgeError, match=r"(?s)MLflow is still behind.*not a subclass"):
        sync(simulation.run, [], 120)


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.text(max_size=300) | st.text("./a_ ", max_size=8), st.text("./a_ ", max_size=8))
@example(":/0", "_.._")
def test_any_name_becomes_one_that_mlflow_takes(name, other):
    from mlflow.utils.validation import _validate_metric_name

    _validate_metric_name(safe_name(name))
    assert len(safe_name(name)) <= 250
    assert (safe_name(name) == safe_name(other)) == (name == other)
