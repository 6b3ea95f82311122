import errno
import time

import pytest

from forge_ray import runs, storage
from forge_ray.commands.status import status
from forge_ray.commands.stop import stop
from forge_ray.errors import BadInput
from forge_ray.storage import Folder
from tests.support.servers import wait_for
from tests.support.watching import submit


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


def test_a_live_run_whose_disk_is_full_reads_as_running_and_says_why(tmp_path, monkeypatch):
    def disk_is_full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(runs, "RENEW_SECONDS", 0.01)
    submission = submit(tmp_path)
    with submission.renewing():
        monkeypatch.setattr(storage, "_write_local", disk_is_full)
        full_since = time.time()
        wait_for(lambda: "error" in submission.lease(), "a renewal on the full disk")
        assert submission.last_renewal() > full_since
        found = status(submission.run)
    assert found["state"] == "running"
    assert found["reason"].endswith("out of date: No space left on device")
    monkeypatch.setattr(runs, "LEASE_SECONDS", 0)
    assert "the job has ended, or cannot write" in status(submission.run)["reason"]


def test_a_lease_that_a_power_cut_left_empty_stops_no_resume(run, monkeypatch):
    runs.submit(run, {}).folder.write("lease.json", b"")
    monkeypatch.setattr(runs, "LEASE_SECONDS", 0)
    assert runs.submit(run, {}).number == 2
