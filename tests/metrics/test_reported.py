"""What a user's function reports, through real reporters, a collector and the journal."""

import math
from functools import partial

import numpy as np
import pytest
import torch

from forge_ray.commands.status import status, status_text
from forge_ray.metrics.history import history, timeline
from forge_ray.metrics.worker.reported import MOST_NAMES, ReportedMetrics
from forge_ray.metrics.worker.reporter import Reporter
from tests.support.watching import OWN_LOOP, Recorded, simulated, worker


class Function:
    """One call of a function on every rank."""

    def __init__(self, simulation, world_size=1, attempt=0, restored=0, **options):
        unmeasured = partial(worker, peak_tflops=0, peak_source="", flops_per_token=0)
        self.reporters = [
            Reporter(
                unmeasured(rank, world_size, attempt),
                simulation.collector.receive,
                dict,
                lambda: (2.0, "measured"),
            )
            for rank in range(world_size)
        ]
        self.ranks = [ReportedMetrics(lambda each=each: each, restored, **options) for each in self.reporters]

    def report(self, *by_rank):
        for rank, metrics in zip(self.ranks, by_rank * len(self.ranks), strict=False):
            rank.report(metrics)

    def loop(self, restored, total, last=None):
        for rank in self.ranks:
            rank.begin_steps(restored, total)
        for step in range(restored + 1, (last or total) + 1):
            for rank in self.ranks:
                rank.step_began(step)
            yield step
            for rank in self.ranks:
                rank.step_ended(step, {"cluster/checkpoint_age_sec": 100.0 * step})

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for reporter in self.reporters[1:]:
            reporter.close(0)
        assert self.reporters[0].flush(60)
        self.reporters[0].close()


def values(rows, name):
    return [(row["step"], row[name]) for row in rows if name in row]


def test_each_report_is_a_step_and_what_it_lacks_is_absent(tmp_path):
    with simulated(tmp_path, record=OWN_LOOP) as simulation, Function(simulation, 2, restored=4) as function:
        for _ in range(3):
            function.report(
                {"val": {"top1": np.float32(0.5), "best": True}, "n": np.array(3), "t": torch.tensor(2.0)}
                | {"text": "1", "list": [1], "array": np.ones(2), "none": None, "huge": 10**400},
                {"n": 9, "only_rank_1": 1},
            )
    rows = list(history(simulation.run))
    assert [row["step"] for row in rows] == [5, 6, 7]
    own = {name: rows[0][name] for name in rows[0] if not name.startswith(("cluster/", "smoothed/step"))}
    assert own.keys() == {"step", "time", "train/step_time_sec", "val/top1", "val/best", "n", "t"}
    assert (own["val/top1"], own["val/best"], own["n"], own["t"]) == (0.5, 1, 3, 2)
    line = "val/top1 0.5  val/best 1  n 3  t 2  workers 2"
    assert simulation.lines == ["[devices] 2 x CPU", f"step 5  {line}", f"step 7  {line}"]
    assert line in status_text(status(simulation.run))


def test_loss_tokens_and_flops_feed_the_standard_metrics(tmp_path):
    with simulated(tmp_path, record=OWN_LOOP) as simulation, Function(simulation, 2) as function:
        function.report({"loss": 1.0, "tokens": math.nan}, {"loss": 3.0})
        both = {"flops_per_token": 1e6, "lr": 0.1, "grad_norm": 2}
        function.report(both | {"loss": 1.0, "tokens": 30}, both | {"loss": 3.0, "tokens": 10})
    plain, weighted = history(simulation.run)
    assert (plain["train/loss"], plain["loss"]) == (2, 1) and "train/tokens" not in plain
    assert [weighted[f"train/{name}"] for name in ("loss", "tokens", "lr", "grad_norm")] == [1.5, 40, 0.1, 2]
    assert weighted["train/mfu"] == pytest.approx(weighted["train/tokens_per_sec"] * 1e6 / 4e12)


def test_step_numbers_that_repeat_or_go_back_undo_nothing(tmp_path):
    with simulated(tmp_path, record=OWN_LOOP) as simulation, Function(simulation) as function:
        for count, step in enumerate([10, 20, 20, None, 1, 2, -5, 1e30, 0.5, 40]):
            function.report({"step": step, "count": count})
    steps = [10, 20, 20, 20, 21, 22, 22, 22, 22, 40]
    assert values(history(simulation.run), "count") == list(zip(steps, range(10), strict=True))
    assert values(Recorded.rows_of(simulation), "count") == list(zip(steps, range(10), strict=True))


@pytest.mark.parametrize("first_report", [{}, {"step": 0}])
@pytest.mark.parametrize("tracker_is_quick", [False, True])
def test_reports_around_the_loop_are_no_steps(tmp_path, first_report, tracker_is_quick):
    with simulated(tmp_path, record=OWN_LOOP) as simulation:
        with Function(simulation, 2) as function:
            function.report(first_report | {"score": 0, "tokens": 1000})
            if tracker_is_quick:
                assert function.reporters[0].flush(60) and Recorded.rows_of(simulation)
            for step in function.loop(0, 9, last=6):
                function.report({"loss": step})
                function.report({"tokens": 5})
        with Function(simulation, 1, attempt=1, restored=5, has_saved_steps=True) as function:
            function.report(first_report | {"score": 1})
            for step in function.loop(4, 9):
                if step % 2:
                    function.report({"loss": step, "tokens": 10})
            function.report({"score": 2})
        simulation.event("regroup", step=4, attempt=1)
    rows, sent = list(history(simulation.run)), Recorded.rows_of(simulation)
    assert [row["step"] for row in history(simulation.run, every_step=True)] == list(range(1, 10))
    assert values(rows, "score") == values(sent, "score")[-3:] == [(0, 0), (4, 1), (9, 2)]
    assert [step for step, _ in values(sent, "train/loss")] == [1, 2, 3, 4, 5, 6, 7, 9]
    assert values(rows, "train/tokens")[-1] == (9, 70)
    line = timeline(simulation.run)
    assert (line.is_step & ~line.is_kept).sum() == 2
    assert status(simulation.run)["steps"] == 9
    assert "step 9/9  score 2" in simulation.lines
    assert not any("age" in line for line in simulation.lines)


def test_odd_reports_stop_nothing(tmp_path):
    cycle = {"a": 1}
    cycle["again"] = cycle
    odd = {"": 1, 7: 2, "time": 3, "a.b\n\x1b\udc80": math.inf, "x" * 10_000: 4, "seconds": 5, "z": 1j}
    with simulated(tmp_path, record=OWN_LOOP) as simulation, Function(simulation) as function:
        for metrics in (None, cycle, odd, {f"name{n}": n for n in range(5000)}):
            function.report(metrics)
    _, second, third, many = history(simulation.run)
    assert (second["a"], third["7"], third["extra/time"]) == (1, 2, 3)
    assert many["extra/names_left_out"] == 5000 - (MOST_NAMES - 7)
    assert all(len(line) < 300 and "\x1b" not in line for line in simulation.lines)
    ReportedMetrics(lambda: 1 / 0, 0).report({"loss": 1})


def test_a_step_that_rank_0_never_reported_is_logged_only_when_it_comes_again(tmp_path):
    with simulated(tmp_path, record=OWN_LOOP) as simulation:
        with Function(simulation, 2) as function:
            function.report({"score": 1})
            function.ranks[1].report({"score": 2})
        with Function(simulation, 2, attempt=1, restored=1) as function:
            function.report({"score": 2})
    line = timeline(simulation.run, ["score"])
    assert line["step"][line.is_step].tolist() == [1, 2, 2]
    assert line["score"][line.is_logged].tolist() == [1, 2]
