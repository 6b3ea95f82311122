import gzip
import json
import threading

import pytest
import torch
from pydantic import ValidationError

from forge_ray import CUDATimer, build_profiler
from forge_ray.config import Profiling
from forge_ray.profiling import traces
from forge_ray.storage import Folder
from tests.support.servers import wait_for

SETTINGS = Profiling(enable=True, start_step=3, end_step=6, ranks=[1])


def train(profiler, steps):
    with profiler:
        for step in steps:
            profiler.step(step)
            torch.ones(step, step) @ torch.ones(step, step)


def test_the_trace_holds_exactly_the_chosen_steps(tmp_path):
    said = []
    train(build_profiler(SETTINGS, tmp_path, 1, said.append), range(1, 9))
    trace = json.loads(gzip.decompress((tmp_path / "profiles/rank1-steps3-5.trace.json.gz").read_bytes()))
    products = [event for event in trace["traceEvents"] if event.get("name") == "aten::mm"]
    assert sorted(event["args"]["Input Dims"][0][0] for event in products) == [3, 4, 5]
    assert "aten::mm" in (tmp_path / "profiles/rank1-steps3-5.kernels.txt").read_text()
    assert len(said) == 1 and "rank1-steps3-5" in said[0]


@pytest.mark.parametrize(("settings", "rank"), [(SETTINGS, 0), (Profiling(start_step=3), 0)])
def test_other_ranks_and_runs_record_nothing(tmp_path, settings, rank):
    train(build_profiler(settings, tmp_path, rank), range(1, 9))
    assert not list(tmp_path.iterdir())


def test_an_aborted_attempt_keeps_its_steps_and_the_next_records_the_rest(tmp_path):
    settings = SETTINGS.model_copy(update={"trace_dir": str(tmp_path / "traces")})
    with pytest.raises(ZeroDivisionError):
        train(build_profiler(settings, tmp_path, 1), (12 // number for number in (4, 3, 0)))
    train(build_profiler(settings, tmp_path, 1), range(5, 9))
    names = sorted(path.name for path in tmp_path.glob("traces/*.txt"))
    assert names == ["rank1-steps3-4.kernels.txt", "rank1-steps5-5.kernels.txt"]


def test_a_trace_that_cannot_be_saved_does_not_end_the_run(tmp_path):
    (tmp_path / "profiles").touch()
    said = []
    train(build_profiler(SETTINGS, tmp_path, 1, said.append), range(1, 9))
    assert len(said) == 1 and "could not save" in said[0]


@pytest.fixture
def storage_is_back(monkeypatch):
    """Writes hang until this is set."""
    is_back, write = threading.Event(), Folder.write
    monkeypatch.setattr(Folder, "write", lambda *args: is_back.wait(60) and write(*args))
    yield is_back
    is_back.set()


def test_steps_go_on_in_an_outage_and_the_trace_is_complete_after_the_block(tmp_path, storage_is_back):
    with build_profiler(SETTINGS, tmp_path, 1) as profiler:
        for step in range(1, 9):
            profiler.step(step)
        assert not list(tmp_path.iterdir())
        storage_is_back.set()
    assert len(list(tmp_path.glob("profiles/rank1-steps3-5.*"))) == 2


def test_the_block_ends_in_a_long_outage_and_the_trace_follows(tmp_path, storage_is_back, monkeypatch):
    monkeypatch.setattr(traces, "UPLOAD_WAIT_SECONDS", 0)
    said = []
    train(build_profiler(SETTINGS, tmp_path, 1, said.append), range(1, 9))
    assert len(said) == 1 and "still saving" in said[0]
    storage_is_back.set()
    wait_for(lambda: "saved the trace" in said[-1], "the upload")


def test_an_empty_range_is_refused():
    with pytest.raises(ValidationError, match="exclusive"):
        Profiling(start_step=5, end_step=5)


def test_the_timer_sums_each_region_since_the_last_read(monkeypatch):
    ticks = iter([0, 1, 3, 10, 20, 24])
    monkeypatch.setattr(
        "forge_ray.profiling.timer.time",
        type("Clock", (), {"perf_counter": lambda: next(ticks), "time": lambda: 0}),
    )
    timer = CUDATimer(torch.device("cpu"))
    with timer("step"), timer("forward"):
        pass
    with timer("forward"):
        pass
    assert timer.read() == {"step": 10, "forward": 6}
    assert timer.read() == {}
