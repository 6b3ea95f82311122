"""From reports to history, through a real collector and journal."""

import math
import threading

import pytest

from forge_ray.metrics.history import events, history, timeline
from forge_ray.metrics.journal import wall_time
from forge_ray.metrics.journal.summary import latest_summary
from forge_ray.metrics.reports import Batch, make_event
from forge_ray.storage import Folder
from tests.support.servers import wait_for
from tests.support.watching import BEGAN, Simulation, loss_at, simulated, submit, worker


def steps_of(run, **options):
    return [row["step"] for row in history(run, **options)]


def spent(run):
    return wall_time.wall_time(timeline(run, wall_time.COLUMNS))


def test_a_logged_step_has_the_numbers_worked_out_by_hand(tmp_path):
    times = {"data_loading_sec": 0.25, "checkpoint_sec": 0.1, "extra": {"moe/aux_loss": 0.5, "step": 7.0}}
    with simulated(tmp_path, steps=20, window=5, record={"parameters": 1234}) as simulation:
        simulation.train(range(1, 21), sample={"host/rss_gb": 2.0}, **times)
    assert list(history(simulation.run))[-1] == pytest.approx(
        {
            "step": 20,
            "time": BEGAN + 20,
            "train/loss": loss_at(20),
            "train/max_loss": loss_at(20),
            "train/grad_norm": 0.5,
            "train/lr": 1e-3,
            "train/tokens": 2400,
            "train/tokens_per_sec": 120,
            "train/tokens_per_sec_per_device": 60,
            "train/tflops_per_device": 0.06,
            "train/mfu": 0.06,
            "train/step_time_sec": 1,
            "smoothed/loss": sum(map(loss_at, range(16, 21))) / 5,
            "smoothed/tokens_per_sec": 120,
            "smoothed/mfu": 0.06,
            "smoothed/step_time": 1,
            "time/data_loading_sec": 0.25,
            "time/data_loading_share": 0.25,
            "time/checkpoint_sec": 0.1,
            "host/rss_gb": 2,
            "host/rss_gb_mean": 2,
            "host/rss_gb_min": 2,
            "cluster/world_size": 2,
            "cluster/goodput": 1,
            "cluster/regroups": 0,
            "moe/aux_loss": 0.5,
            "extra/step": 7,
        },
        rel=1e-12,
    )
    assert simulation.lines[0] == (
        "[devices] 1,234 parameters, 1,000,000,000 FLOPs per token; 2 x CPU; peak 2 TFLOP/s in all (measured)"
    )
    assert [line.split("  ")[0] for line in simulation.lines[1:]] == ["step 10/20", "step 20/20"]


def test_every_step_is_journaled_and_evaluations_and_the_last_are_logged(tmp_path):
    with simulated(tmp_path) as simulation:
        simulation.train(range(1, 13))
        simulation.train([13], extra={"eval/loss": 2.0})
        simulation.train([14], loss=math.nan)
        simulation.train(range(15, 18))
    assert steps_of(simulation.run) == [10, 13, 17]
    rows = list(history(simulation.run, every_step=True))
    assert [row["step"] for row in rows] == list(range(1, 18))
    assert rows[2] == {"step": 3, "time": BEGAN + 3, "train/loss": loss_at(3), "train/grad_norm": 0.5}
    assert math.isnan(rows[13]["train/loss"])
    assert math.isfinite(list(history(simulation.run))[-1]["smoothed/loss"])
    assert spent(simulation.run)["Training"] == 17


def test_goodput_and_wall_time_hold_across_regroups_and_submissions(tmp_path):
    with simulated(tmp_path, "interrupted") as first:
        first.train(range(1, 31))
        first.now += 5
        first.train(range(21, 51), attempt=1, world_size=3, global_loss=7.0)
    with simulated(tmp_path, now=first.now + 100) as second:
        second.train(range(41, 61), world_size=1, data_loading_sec=0.5)
    rows = list(history(second.run))
    assert [(row["step"], row["cluster/world_size"]) for row in rows] == [
        (10, 2), (20, 2), (30, 3), (40, 3), (50, 1), (60, 1),
    ]  # fmt: skip
    assert rows[2]["smoothed/loss"] == 7, "the window restarts with the group"
    assert (rows[-1]["train/tokens"], rows[-1]["cluster/regroups"]) == (60 * 120, 1)
    assert rows[-1]["cluster/goodput"] == pytest.approx(60 / 185)
    assert list(spent(second.run).values()) == [50, 10, 0, 20, 5, 100]


@pytest.mark.parametrize("steps_before_the_event", [0, 3])
def test_steps_that_were_undone_and_then_skipped_leave_the_history(tmp_path, steps_before_the_event):
    with simulated(tmp_path) as simulation:
        simulation.train(range(1, 31))
        simulation.train(range(41, 41 + steps_before_the_event), attempt=1)
        simulation.event("regroup", step=10, attempt=1)
        simulation.train(range(41 + steps_before_the_event, 51), attempt=1)
    assert steps_of(simulation.run, every_step=True) == [*range(1, 11), *range(41, 51)]
    last = list(history(simulation.run))[-1]
    assert (last["train/tokens"], last["cluster/goodput"]) == (20 * 120, 0.5)


def test_a_restore_with_no_step_after_it_goes_back_too(tmp_path):
    with simulated(tmp_path, "failed") as first:
        first.train(range(1, 26))
    with simulated(tmp_path, "failed") as second:
        second.event("restore", step=10, attempt=0)
    assert steps_of(second.run) == [10]
    assert latest_summary(second.run)["step"] == 10


def test_a_dead_ranks_last_step_keeps_its_loss_but_claims_no_rate(tmp_path):
    with simulated(tmp_path, log_interval=1) as simulation:
        simulation.train([1])
        survivor, _ = simulation.batches([2], global_loss=3.0)
        simulation.store([survivor, *simulation.batches([3], world_size=1, attempt=1)])
    _, partial, after = history(simulation.run)
    assert partial["train/loss"] == 3
    assert not {"train/tokens_per_sec", "train/mfu", "train/max_loss"} & partial.keys()
    assert after["train/tokens"] == 360


def test_mixed_devices_add_up_and_memory_names_the_worst_rank(tmp_path):
    samples = [
        {"gpu/allocated_gb": 10, "gpu/max_active_gb": 30, "gpu/num_alloc_retries": 2, "gpu/power_w": 600},
        {"gpu/allocated_gb": 20, "gpu/max_active_gb": 25, "gpu/num_alloc_retries": 3},
    ]
    ranks = [worker(0, 2, device="H100", peak_tflops=989), worker(1, 2, device="A100", peak_tflops=312)]
    with simulated(tmp_path) as simulation:
        simulation.store([Batch(ranks[0], [], {"gpu/max_active_gb": 70})])
        for first in (1, 11):
            batches = simulation.batches(range(first, first + 10))
            simulation.store(
                [each._replace(worker=ranks[n], sample=samples[n]) for n, each in enumerate(batches)]
            )
    row, later = history(simulation.run)
    assert row["train/mfu"] == pytest.approx(120e9 / 1301e12)
    assert [row[f"gpu/allocated_gb{suffix}"] for suffix in ("", "_mean", "_min")] == [20, 15, 10]
    assert (row["gpu/num_alloc_retries"], row["gpu/power_w"]) == (5, 600)
    assert (row["gpu/max_active_gb"], later["gpu/max_active_gb"]) == (70, 30)
    assert "gpu/utilization" not in row
    assert "1 x H100, 1 x A100; peak 1,301 TFLOP/s" in simulation.lines[0]


def test_a_restarted_hub_goes_on_and_stores_nothing_twice(tmp_path):
    before = Simulation(submit(tmp_path))
    sent, event = before.batches(range(1, 21)), make_event("fault", "once")
    before.store(sent)
    before.collector.event(event).result(60)
    assert before.collector.close(60)
    after = Simulation(before.submission)
    after.collector.event(event).result(60)
    after.store(before.batches(range(21, 31)) + sent)
    assert after.collector.close(60)
    assert steps_of(after.run, every_step=True) == list(range(1, 31))
    assert [each["kind"] for each in events(after.run)] == ["fault", "devices"]
    last = list(history(after.run))[-1]
    assert (last["train/tokens"], last["cluster/goodput"], last["cluster/regroups"]) == (3600, 1, 0)


def test_nothing_counts_as_stored_while_storage_is_down(tmp_path, monkeypatch):
    is_down, write = threading.Event(), Folder.write

    def write_then_fail(self, name, data, **options):
        write(self, name, data, **options)  # the worst case: it arrived, and the answer did not
        if is_down.is_set():
            raise OSError("timed out")

    monkeypatch.setattr(Folder, "write", write_then_fail)
    with simulated(tmp_path) as simulation:
        is_down.set()
        stored = [simulation.collector.receive(batch) for batch in simulation.batches(range(1, 11))]
        wait_for(lambda: any("cannot write the journal" in line for line in simulation.lines), "the notice")
        assert not any(future.done() for future in stored)
        is_down.clear()
        simulation.train(range(11, 21))
        assert all(future.result(60).stored >= (0, 9) for future in stored)
    assert steps_of(simulation.run, every_step=True) == list(range(1, 21))


def test_a_spike_and_a_straggler_are_one_event_each(tmp_path):
    with simulated(tmp_path) as simulation:
        for steps, loss in ((range(1, 41), 2.0), (range(41, 44), 6.0), (range(44, 61), 2.0)):
            fast, _ = simulation.batches(steps, loss=loss, compute_sec=0.5)
            slow = [report._replace(compute_sec=0.75) for report in fast.steps]
            simulation.store([fast, fast._replace(worker=worker(1, 2), steps=slow)])
        assert simulation.collector.straggler() == (0, 1, 1.5)
        simulation.store([Batch(worker(0, 2, attempt=1), [], {})])
        assert simulation.collector.straggler() is None
    assert sorted((each["kind"], each["message"]) for each in events(simulation.run))[1:] == [
        ("spike", "Loss spike at step 41: 6.000, against a usual 2.000."),
        ("straggler", "rank 1 on host1 computes 50% longer than the others"),
    ]


def test_absurd_values_stop_nothing(tmp_path):
    with simulated(tmp_path, log_interval=1) as simulation:
        simulation.train([1], loss=math.inf, grad_norm=math.nan)
        simulation.train([2], tokens=0, loss=math.nan)
        simulation.train([3], started=simulation.now, ended=simulation.now)
        simulation.train([4], extra={"cluster/slowest_rank": 0.5, "": 1.0, "a.b": 2.0})
        simulation.train([6], loss=1e308, global_loss=1e308)
        simulation.train([7])
    assert {1, 2, 3, 4, 7} <= set(steps_of(simulation.run))
