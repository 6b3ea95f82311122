"""Users' own functions under ElasticTrainer, on a real cluster. support/own_functions.py has them."""

import contextlib
import os
import signal
import sqlite3
import sys

import pyarrow.fs
import pytest
import torch
from ray.train import RunConfig, ScalingConfig

import forge_ray as product
from forge_ray import runs
from forge_ray.cluster.ray_train.context import _ReportQueue
from forge_ray.errors import BadInput
from forge_ray.metrics.history import history
from forge_ray.metrics.secrets import plain_json
from forge_ray.storage import Folder
from tests.support.jobs import RunningJob, forge_ray, json_lines
from tests.support.servers import CHECKOUT, running


class Script(RunningJob):
    def notes(self, kind):
        notes = json_lines(self._log.with_name("notes.jsonl").read_text())
        return [each for each in notes if each["kind"] == kind]


@contextlib.contextmanager
def start(script, cluster, folder):
    (folder / "notes.jsonl").write_text("")
    command = [sys.executable, CHECKOUT / "tests/support/own_functions.py", script, folder, folder]
    with running(command, log := folder / f"{script}.log", env=cluster.env) as process:
        yield Script(process, Folder(folder / "run"), log)


@pytest.fixture
def cluster(shared_cluster):
    shared_cluster.resize(2)
    return shared_cluster


def go_through_a_kill_a_drain_and_a_join(job, cluster):
    killed, survivor = job.training_on(2, steps=10)
    os.kill(killed["pid"], signal.SIGKILL)
    job.training_on(2, without=[killed["pid"]])
    cluster.drain_node(killed["node_id"], seconds=600)
    job.training_on(1)
    cluster.kill_node(killed["node_id"])
    cluster.add_node()
    assert survivor["pid"] in [each["pid"] for each in job.training_on(2)]
    assert [event.get("drain", False) for event in job.events("fault")] == [False, True]
    assert [event["steps_redone"] for event in job.events("regroup")[-3:]] == [0, 0, 0]


def test_an_unchanged_function_goes_through_faults(cluster, tmp_path):
    with start("unchanged", cluster, tmp_path) as job:
        go_through_a_kill_a_drain_and_a_join(job, cluster)
        (tmp_path / "finish").touch()
        job.ends()
    [result] = job.notes("result")
    last = result["returned"]["step"]
    assert result["returned"]["kept"] == [last - 5, last]
    assert (result["metrics"]["step"], result["metrics"]["score"]) == (last, 7)
    assert (result["path"], result["files"]) == (job.run.uri, [True, True])
    folders = {each.name for each in tmp_path.glob("run/checkpoint_2*")}
    reported = [each["checkpoint"] for each in job.notes("report") if each["checkpoint"]]
    assert folders.intersection(reported) == set(reported[-2:])
    assert len(folders.difference(reported)) <= 1, "only the kill may cut an upload short"
    assert job.notes("connected")[0]["value"]

    assert {each["rows"] * each["world_size"] for each in job.notes("began")} == {8}
    assert [each["ranks"] for each in job.notes("exception")] == [[0]]
    assert {tuple(each["ranks"]) for each in job.notes("report")} == {(0,), (0, 1)}
    assert len(reported) == last // 5

    assert [each["steps"] for each in job.notes("journaled")] == [[1, 2, 3, 4, 5]] * 2, "with the checkpoint"
    losses = job.losses()
    assert list(losses) == list(range(1, last + 1)) and losses[last] < losses[1] / 100
    with contextlib.closing(sqlite3.connect(tmp_path / "mlflow.db")) as store:
        assert {step for (step,) in store.execute("select step from metrics where key = 'loss'")} == {*losses}
    assert "my own print on rank" in job.log
    assert "checkpoint=None" not in job.log


def test_one_script_fails_and_then_reads_a_dataset_through_a_death(cluster, tmp_path):
    cluster.resize(3)  # Ray Data needs a CPU of its own
    with start("twice", cluster, tmp_path) as job:
        job.ends()
    [error] = job.notes("error")
    assert error["failures"] == ["ZeroDivisionError('my own bug')"]
    assert "FileNotFoundError" in error["text"], "the first cause is the upload"
    assert 'raise ZeroDivisionError("my own bug")' in error["text"]
    assert len(job.notes("tried")) == 4
    assert runs.latest_submission(Folder(tmp_path / "failing")).state() == "failed"

    assert job.notes("result")[0]["metrics"] == {"rows": 32}
    assert len({each["pid"] for each in job.notes("reading")}) == 3, "rank 0 kept its process"
    assert "exclude_resources" not in job.log


def test_steps_go_through_faults_a_stop_and_many_regroups(cluster, tmp_path):
    with start("stepping", cluster, tmp_path) as job:
        go_through_a_kill_a_drain_and_a_join(job, cluster)
        assert forge_ray("stop", job.run).returncode == 0
        job.ends()
    stopped_at = job.status()["step"]
    assert (job.state(), job.saved_steps()[-1]) == ("stopped", stopped_at)
    assert job.notes("result")[0]["returned"] is None
    assert {each["models"] for each in job.notes("began")} == {1}

    (tmp_path / "finish").touch()
    with start("resumed", cluster, tmp_path) as job:
        job.ends()
    assert "does not fit" in job.notes("error")[0]["text"]
    [result] = job.notes("result")
    last = result["returned"]
    assert (last, result["metrics"], job.state()) == (stopped_at // 10 * 10 + 10, {"after": 2}, "finished")
    early, *_, late = job.notes("began")[3:]
    assert early["pid"] == late["pid"] and late["models"] == 1
    assert late["threads"] <= early["threads"] + 3 and late["files"] <= early["files"] + 3

    rows = list(history(job.run))
    assert [(row["step"], row["count"]) for row in rows if "count" in row] == [
        (step, step) for step in range(1, last + 1)
    ]
    assert [row["step"] for row in rows if "after" in row] == [last]
    assert rows[0]["before"] == 1
    assert product.load_checkpoint(job.run.uri, model=torch.nn.Linear(3, 1)) == last
    for command in (["status"], ["history"], ["report", "--output", tmp_path / "report.html"]):
        assert (done := forge_ray(command[0], job.run, *command[1:])).returncode == 0, done.stderr


def test_steps_names_the_trainer_that_it_needs():
    with pytest.raises(BadInput, match="ElasticTrainer"):
        product.steps(10, model=torch.nn.Linear(1, 1))


@pytest.mark.parametrize(
    ("scaling", "run", "named"),
    [
        ({}, {"storage_filesystem": pyarrow.fs.LocalFileSystem()}, "storage_filesystem"),
        ({"placement_strategy": "STRICT_PACK"}, {}, "placement_strategy"),
        ({"label_selector": [{"zone": "a"}]}, {}, "label_selector"),
        ({"num_workers": (0, 2)}, {}, "minimum of 0"),
        ({}, {"name": "a/b"}, "name"),
    ],
)
def test_an_argument_is_refused_by_name_before_ray_starts(scaling, run, named, tmp_path, monkeypatch):
    monkeypatch.setattr("forge_ray.cluster.trainer.stay_connected", pytest.fail)
    configs = {
        "scaling_config": ScalingConfig(**scaling),
        "run_config": RunConfig(storage_path=str(tmp_path), **run),
    }
    with pytest.raises(BadInput, match=named):
        product.ElasticTrainer(lambda: None, **configs).fit()


def test_a_config_that_json_cannot_hold_is_still_recorded():
    config = {"lr": 0.1, "weights": {(0, 1): 2}, "seed": 2**70}
    assert plain_json(config) == {"lr": 0.1, "weights": "{(0, 1): 2}", "seed": str(2**70)}


def test_a_report_waits_for_slow_callbacks_until_its_group_is_aborted(monkeypatch):
    monkeypatch.setattr("forge_ray.cluster.ray_train.context.PAUSE_SECONDS", 600)

    def check():
        raise ConnectionAbortedError

    queue = _ReportQueue(1, check)
    queue.steps += [1, 2]
    queue.put("first")
    assert queue.after(0, 0, must_pause=True).reports == [("first", 1)]
    with pytest.raises(ConnectionAbortedError):
        queue.put("second")
    queue.after(1, 0, must_pause=False)
    queue.put("second")
    assert queue.after(1, 0, must_pause=False).reports == [("second", 2)]
