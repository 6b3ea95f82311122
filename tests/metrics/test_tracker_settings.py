"""Where a tracker sends a run, and what it does when it is refused. The clients are the real ones."""

import os
import subprocess
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import pytest

from forge_ray import runs
from forge_ray.commands.status import status, status_text
from forge_ray.commands.sync import sync
from forge_ray.errors import BadInput, ForgeError
from forge_ray.metrics.reports import make_event
from forge_ray.metrics.trackers import follow
from forge_ray.metrics.trackers.base import Tracker, run_info
from forge_ray.metrics.trackers.follow import Follower
from forge_ray.metrics.trackers.newest import NewestEvents
from tests.support.servers import program, wait_for
from tests.support.trackers import WANDB_KEY, WandbServer
from tests.support.watching import loss_at, simulated, submit


@pytest.fixture(autouse=True)
def fresh_shell(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith(("WANDB_", "MLFLOW_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def wandb_server():
    with WandbServer() as server:
        server.start()
        yield server


def finished_run(storage, **options):
    with simulated(storage, **options) as simulation:
        simulation.train(range(1, 11))
    return simulation


def feed(name, simulation):
    said = []
    Follower(name, run_info(simulation.submission), said.append).catch_up("finished")
    return "\n".join(said)


def test_wandb_obeys_its_own_settings_and_sync_remembers_them(tmp_path, monkeypatch, wandb_server, capsys):
    def wandb(*arguments):
        subprocess.run([program("wandb"), *arguments], check=True, capture_output=True)

    run = finished_run(tmp_path / "runs", enable_wandb=True).run
    wandb("login", "--no-verify", "--host", wandb_server.env["WANDB_BASE_URL"], WANDB_KEY)
    wandb("offline")
    with monkeypatch.context() as shell:
        shell.setenv("WANDB_PROJECT", "mine")
        shell.setenv("WANDB_NAME", "first try")
        sync(run, [], 120)
    assert "as `wandb offline` or WANDB_MODE asks" in capsys.readouterr().out
    assert wandb_server.bodies == []

    wandb("online")
    (tmp_path / ".config/wandb/settings").unlink()  # the server's address; its key stays
    sync(run, [], 120)
    assert wandb_server.points("run") == [(10, loss_at(10))]
    assert (wandb_server.created["project"], wandb_server.created["displayName"]) == ("mine", "first try")


def test_a_disabled_wandb_records_nothing(tmp_path, monkeypatch, wandb_server):
    for name, value in (wandb_server.env | {"WANDB_MODE": "disabled"}).items():
        monkeypatch.setenv(name, value)
    sync(finished_run(tmp_path, enable_wandb=True).run, [], 120)
    assert wandb_server.bodies == list(tmp_path.rglob("*.wandb")) == []


@pytest.mark.parametrize(
    ("refusal", "cure"),
    [
        ((409, "run x was previously created and deleted; try a new run id"), "metrics.wandb_run_id=NEW_ID"),
        ((401, "user is not logged in"), "Correct WANDB_API_KEY"),
    ],
)
def test_a_lasting_refusal_by_wandb_names_its_cure(tmp_path, monkeypatch, wandb_server, refusal, cure):
    for name, value in (wandb_server.env | {"WANDB_INIT_TIMEOUT": "3"}).items():
        monkeypatch.setenv(name, value)
    wandb_server.refusal = refusal
    with pytest.raises(ForgeError, match=cure):
        sync(finished_run(tmp_path, enable_wandb=True).run, [], 120)


def test_mlflow_obeys_and_remembers_its_own_settings_and_keeps_its_page_true(tmp_path, monkeypatch):
    from mlflow import MlflowClient

    def page(experiment="mine"):
        [run] = client.search_runs([client.get_experiment_by_name(experiment).experiment_id])
        return {name: value for name, value in run.data.tags.items() if name.startswith(("changed", "event"))}

    with simulated(tmp_path / "runs", steps=50, peak_tflops=2.0) as first:
        for number in range(40):
            first.event("checkpoint", f"save {number}")
    with monkeypatch.context() as shell:
        shell.setenv("MLFLOW_TRACKING_URI", "sqlite:///my.db")
        shell.setenv("MLFLOW_EXPERIMENT_NAME", "mine")
        feed("MLflow", first)
    client = MlflowClient(f"sqlite:///{tmp_path}/my.db")
    assert page() == {"event.checkpoint": "checkpoint: save 39"}

    monkeypatch.chdir(tmp_path / "runs")
    feed("MLflow", finished_run(tmp_path / "runs", steps=60))
    assert page().items() >= {"changed.train.steps": "60", "changed.metrics.peak_tflops": "None"}.items()
    feed("MLflow", last := finished_run(tmp_path / "runs", steps=50, peak_tflops=2.0))
    assert sorted(page()) == ["event.checkpoint", "event.devices"]
    assert not last.run.exists("../mlflow.db")

    mine = client.get_experiment_by_name("mine").experiment_id
    client.delete_experiment(mine)
    live = SimpleNamespace(submission=submit(tmp_path / "runs", enable_mlflow=True))
    assert f"mlflow experiments restore --experiment-id {mine}" in feed("MLflow", live)
    text = status_text(status(last.run))
    assert "mlflow experiments restore" in text and "retries by itself" not in text

    monkeypatch.setenv("MLFLOW_EXPERIMENT_ID", "99")
    assert "unset MLFLOW_EXPERIMENT_ID" in feed("MLflow", live)
    monkeypatch.setenv("MLFLOW_EXPERIMENT_ID", client.create_experiment("by id"))
    feed("MLflow", live)
    assert "event.checkpoint" in page("by id")
    live.submission.end("stopped")
    feed("MLflow", finished_run(tmp_path / "runs", mlflow_experiment="the job's"))
    assert "event.checkpoint" in page("the job's")


def test_a_login_that_mlflow_refuses_names_its_cure(tmp_path, monkeypatch):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_error(401)

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{server.server_port}")
        said = feed("MLflow", finished_run(tmp_path))
        server.shutdown()
    assert "Give the driver MLFLOW_TRACKING_TOKEN" in said


def test_a_refused_event_holds_back_nothing_and_is_sent_once_it_can_be(tmp_path, monkeypatch):
    steps, messages, endings, refused, said = [], [], [], {"bad"}, []

    class Picky(Tracker):
        def log(self, rows):
            steps.extend(row["step"] for row in rows)

        def note(self, events):
            batch = [event["message"] for event in events.values() if event["kind"] == "notice"]
            if refused & set(batch):
                raise ValueError("no")
            messages.extend(batch)

        def close(self, state):
            endings.append(state)

    monkeypatch.setattr(follow, "_tracker_class", lambda _: Picky)
    with simulated(tmp_path) as simulation:
        follower = Follower("picky", run_info(simulation.submission), said.append)
        simulation.event("notice", "bad")
        simulation.event("notice", "good")
        for first in (1, 11):
            simulation.train(range(first, first + 10))
            assert follower.catch_up()
    assert follower.catch_up("finished")
    assert (steps, messages, endings, len(said)) == ([10, 20], ["good"], ["finished"], 1)
    refused.clear()
    for _ in range(2):
        feed("picky", simulation)
    assert (steps, messages) == ([10, 20], ["good", "bad"])


def test_events_of_any_number_of_kinds_take_few_places_and_the_newest_stays():
    newest = NewestEvents()
    texts = newest.take({number: make_event(f"kind {number}", "x") for number in range(1, 2000)})
    assert (len(texts), texts["other"]) == (31, "kind 1999: x")
    assert newest.take({100: make_event("kind 100", "x")}) == {}


@pytest.mark.parametrize("skew", [60, 7200])
def test_a_live_run_is_known_as_live_from_a_machine_whose_clock_is_ahead(tmp_path, monkeypatch, skew):
    def now():
        return time.time() + skew * (threading.current_thread().name != "lease")

    submission = submit(tmp_path, enable_tensorboard=True)
    monkeypatch.setattr(runs, "time", SimpleNamespace(time=now, monotonic=time.monotonic, sleep=time.sleep))
    monkeypatch.setattr(runs, "RENEW_SECONDS", 0.5)
    monkeypatch.setattr(runs, "LONG_DEAD_RENEWALS", 100)
    with submission.renewing():
        wait_for(lambda: submission.state() == "interrupted", "a renewal by the job's clock")
        with pytest.raises(BadInput, match="running job feeds"):
            sync(submission.run, [], 120)
        with pytest.raises(BadInput, match="Another job"):
            submit(tmp_path)


def test_a_password_in_a_stores_address_is_never_stored(tmp_path):
    tracker = Tracker(run_info(submit(tmp_path)))
    given = "postgresql://me:hunter2@db/mlflow?sslmode=require&password=hunter2"
    assert tracker.choose("server", None, given) == given
    assert tracker.remembered == {"server": "postgresql://db/mlflow?sslmode=require&password=***"}
