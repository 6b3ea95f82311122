import pytest

from forge_ray import runs
from forge_ray.commands.stop import stop
from forge_ray.errors import BadInput
from forge_ray.storage import Folder


@pytest.fixture
def run(tmp_path):
    return Folder(tmp_path / "run")


def test_a_second_live_job_is_refused(run, monkeypatch):
    monkeypatch.setattr(runs, "RENEW_SECONDS", 0.01)
    first = runs.submit(run, {})
    with first.renewing(), pytest.raises(BadInput, match="Another job is running"):
        runs.submit(run, {})
    assert runs.submissions(run) == [first]


def test_a_dead_job_reads_as_interrupted_and_is_taken_over(run, monkeypatch):
    first = runs.submit(run, {})
    assert first.state() == "running"
    monkeypatch.setattr(runs, "LEASE_SECONDS", 0.05)
    second = runs.submit(run, {})
    assert first.state() == "interrupted"
    assert first.is_superseded()
    assert not second.is_superseded()


def test_of_two_jobs_that_planned_at_once_the_later_is_refused(run):
    runs.succeed(run, None, {})
    with pytest.raises(BadInput, match="Another job"):
        runs.succeed(run, None, {})


def test_a_newer_format_is_refused(run):
    submission = runs.submit(run, {"format_version": runs.FORMAT_VERSION + 1, "time": 0})
    with pytest.raises(BadInput, match="newer forge-ray"):
        submission.record()


def test_stop_asks_even_a_job_whose_lease_has_lapsed(run, monkeypatch, capsys):
    submission = runs.submit(run, {})
    monkeypatch.setattr(runs, "LEASE_SECONDS", 0)
    stop(run)
    assert submission.stop_requested()
    assert "The run is interrupted" in capsys.readouterr().out
