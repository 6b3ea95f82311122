"""status, history and report, as a user runs them."""

import json
import math
import subprocess
import sys
import time
from html.parser import HTMLParser
from statistics import fmean

import pytest

from forge_ray import runs
from forge_ray.commands.report import report
from forge_ray.commands.status import status, status_text
from forge_ray.errors import BadInput
from forge_ray.metrics.reports import Batch
from tests.support.jobs import forge_ray, json_lines
from tests.support.servers import wait_for
from tests.support.watching import OWN_LOOP, loss_at, simulated, submit, worker

MARKUP = "<img src=x onerror=alert(1)>\"'{{7*7}}"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, text):
        self.texts.append(text.strip())


def test_status_lists_the_current_workers_of_a_live_run_and_knows_a_dead_one(tmp_path, monkeypatch):
    with simulated(tmp_path, steps=100) as simulation, simulation.submission.renewing():
        simulation.train(range(1, 21), world_size=3)
        simulation.event("fault", "rank 2 died\x1b[2J")
        simulation.store([Batch(worker(rank, 2, attempt=1, pid=500 + rank), [], {}) for rank in range(2)])
        wait_for(lambda: len(status(simulation.run)["workers"]) == 2, "the new group")
        found = json.loads(forge_ray("status", simulation.run, "--json").stdout)
        assert (found["state"], found["step"], found["eta_sec"]) == ("running", 20, 80)
        assert [(each["rank"], each["pid"], each["node_id"]) for each in found["workers"]] == [
            (0, 500, "node0"),
            (1, 501, "node1"),
        ]
        text = status_text(found)
        assert "step 20 of 100 (20%)" in text and "ETA 1m 20s" in text and "[fault] rank 2 died" in text
        assert "\x1b" not in text
        monkeypatch.setattr(runs, "LEASE_SECONDS", 0)
        assert [status(simulation.run)[key] for key in ("state", "eta_sec")] == ["interrupted", None]
    assert forge_ray("status", simulation.run, "--watch").stdout.startswith("run: finished")
    submit(tmp_path)
    assert [status(simulation.run)[key] for key in ("step", "workers")] == [20, []]


def test_a_users_function_shows_its_own_metrics_its_progress_and_its_ages(tmp_path):
    bare = {"tokens": None, "loss": None, "grad_norm": None, "lr": None, "total": 100}
    odd = {"Loss": 1e308, "tiny": 5e-324, MARKUP: -1.0}
    with simulated(tmp_path, record=OWN_LOOP, enable_tensorboard=True) as simulation:
        simulation.train([1], logged=True, extra=odd | {"Loss": -1e308}, **bare)
        simulation.train([2], logged=True, extra=odd, **bare)
        simulation.now = time.time() - 18
        simulation.train(range(3, 20), logged=True, extra={"accuracy": 0.75}, **bare)
        simulation.train([21], extra={"cluster/checkpoint_age_sec": 7200.0}, **bare)
        with simulation.submission.renewing():
            wait_for(lambda: status(simulation.run)["step"] == 21, "the summary")
            text = status_text(status(simulation.run))
    assert "step 21 of 100 (21%)" in text and "ETA 1m 19s" in text and "accuracy 0.75  workers 2" in text
    assert "\nnewest checkpoint 2h 0" in text and "snapshot" not in text and "loss" not in text
    report(simulation.run, tmp_path / "page.html")
    texts = Page(tmp_path / "page.html").texts
    assert {"accuracy", "tiny", MARKUP} <= set(texts) and not {"Tokens", "MFU", "nan"} & set(texts)
    assert not [each for each in texts if "llama" in each.lower() or each.startswith("model.")]
    assert json_lines(forge_ray("history", simulation.run, "--every-step").stdout)[0].keys() == {
        "step",
        "time",
    }
    assert "TensorBoard is up to date through step 21" in forge_ray("sync", simulation.run).stdout


def test_history_is_strict_json(tmp_path):
    with simulated(tmp_path, steps=12) as simulation:
        simulation.train(range(1, 12))
        simulation.train([12], loss=math.nan)
    rows = json_lines(forge_ray("history", simulation.run).stdout)
    assert [(row["step"], row["train/loss"]) for row in rows] == [(10, 1.1), (12, None)]
    assert len(json_lines(forge_ray("history", simulation.run, "--every-step").stdout)) == 12
    assert json_lines(forge_ray("history", simulation.run, "--events").stdout)[0]["kind"] == "devices"


@pytest.mark.parametrize("command", ["status", "history", "sync", "report"])
def test_a_folder_that_is_no_run_is_bad_input(tmp_path, command):
    result = forge_ray(command, tmp_path)
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert "There is no run at" in result.stderr


def test_a_newer_summary_is_refused(tmp_path):
    submission = submit(tmp_path)
    submission.folder.write_json("summary.json", {"format_version": 2})
    with pytest.raises(BadInput, match="newer forge-ray"):
        status(submission.run)


def test_watching_needs_neither_torch_nor_ray():
    modules = ", ".join(f"forge_ray.commands.{name}" for name in ("status", "history", "sync", "report"))
    modules += ", forge_ray.metrics.hub.collector, forge_ray.train.spikes"
    check = f"import sys, {modules}; assert not {{'torch', 'ray'}} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", check], check=True)


def test_the_report_stands_alone_marks_faults_and_keeps_names_as_text(tmp_path):
    with simulated(tmp_path, name=MARKUP, record={"parent": MARKUP}) as simulation:
        simulation.train(range(1, 31), sample={"host/rss_gb": 1.0}, extra={f"loss/{MARKUP}": 1.0})
        simulation.event("fault", f"</title></svg>{MARKUP}")
        simulation.event(MARKUP, MARKUP)
        simulation.now += 10
        simulation.train(range(21, 71), world_size=1, attempt=1)
    report(simulation.run, tmp_path / "page.html")
    page = Page(tmp_path / "page.html")
    assert not [
        tag for tag, attributes in page.tags if tag == "img" or {"src", "href", "onerror"} & attributes.keys()
    ]
    assert MARKUP in page.texts
    assert {"Loss", "MFU", "Workers", "Host memory", "77.8%", "10 steps undone", "Steps undone"} <= set(
        page.texts
    )
    assert "GPU memory" not in page.texts
    assert ("g", {"class": "mark bad"}) in page.tags


@pytest.mark.parametrize(
    "changes", [None, {}, {"loss": math.nan, "grad_norm": math.inf}, {"loss": 0.0, "tokens": 0}]
)
def test_a_run_with_little_to_show_has_a_report(tmp_path, changes):
    with simulated(tmp_path, "failed") as simulation:
        if changes is not None:
            simulation.train([1], **changes)
    assert report(simulation.run, None) == f"{tmp_path}/run/report.html"
    page = Page(tmp_path / "run/report.html")
    assert "failed" in page.texts
    assert "nan" not in str([attributes.get("d") for _, attributes in page.tags])


def test_the_report_counts_each_restart_that_was_not_orderly_once(tmp_path):
    def tile(title):
        report(simulation.run, tmp_path / "page.html")
        texts = list(filter(None, Page(tmp_path / "page.html").texts))
        return texts[texts.index(title) + 1]

    with simulated(tmp_path, "interrupted") as simulation:
        simulation.train(range(1, 11))
        simulation.train(range(6, 11), attempt=1)  # as an own loop restarts
        assert tile("Faults") == "1"
        simulation.event("regroup", step=10, attempt=2)
        simulation.train(range(11, 16), attempt=2)
        simulation.event("fault")
        simulation.train(range(16, 21), attempt=3)
        assert tile("Faults") == "2"
    for first in (21, 31):
        with simulated(tmp_path, "stopped", now=simulation.now + 60) as simulation:
            simulation.train(range(first, first + 10))
    assert tile("Faults") == "3"
    assert tile("Smoothed loss") == f"{fmean(map(loss_at, range(31, 41))):.3f}"
