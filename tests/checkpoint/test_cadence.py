import random

import pytest

from forge_ray.checkpoint.cadence import SHORTEST_INTERVAL_SECONDS, TIME_SHARE, Cadence


def snapshot_times(step, stall, lasts, slowdown, *, count=12, noise=0.0, first_cost=0.0, seed=0):
    """A made-up run. A snapshot holds training for `stall`, then `lasts`, and adds `slowdown` to a step."""
    cadence, draw = Cadence(), random.Random(seed)
    now, ends, owed, began = 0.0, None, 0.0, []
    while len(began) < count:
        now += step * draw.uniform(1, 1 + noise) + owed
        owed = 0.0
        if ends is not None and now >= ends:
            cadence.snapshot_ended(ends, stall)
            ends = None
        cadence.step_ended(now)
        if cadence.is_due(now):
            assert ends is None, "two snapshots would share one buffer"
            cadence.snapshot_began(now)
            extra = 0 if began else first_cost
            began.append(now)
            ends, owed = now + stall + lasts + extra, stall + slowdown + extra
    return began


def last_interval(*arguments, **options):
    *_, before, last = snapshot_times(*arguments, **options)
    return last - before


def test_with_spare_cores_only_the_stall_counts():
    assert last_interval(1, stall=0.3, lasts=8, slowdown=0) == pytest.approx(0.3 / TIME_SHARE, abs=1.5)


def test_time_that_steps_lose_to_the_transfer_counts():
    assert last_interval(3, stall=0.1, lasts=4, slowdown=2.2) == pytest.approx(2.3 / TIME_SHARE, abs=3)


def test_a_free_snapshot_keeps_the_shortest_interval():
    assert last_interval(0.01, stall=0, lasts=0.001, slowdown=0) == pytest.approx(
        SHORTEST_INTERVAL_SECONDS, abs=0.02
    )


@pytest.mark.parametrize("stall", [0.02, 0.026, 0.03, 0.04])
def test_a_cheap_snapshot_risks_under_two_seconds_for_under_three_percent(stall):
    assert stall / 0.03 < last_interval(0.05, stall, lasts=0.01, slowdown=0) < 2


def test_the_first_snapshot_comes_at_once_and_its_extra_cost_is_forgotten():
    began = snapshot_times(1, stall=0.3, lasts=1, slowdown=0, first_cost=5)
    assert began[0] == 1
    assert began[3] - began[2] == pytest.approx(0.3 / TIME_SHARE, abs=1.5)


@pytest.mark.parametrize("seed", range(20))
def test_uneven_steps_neither_end_snapshots_nor_make_them_much_dearer(seed):
    draw = random.Random(seed)
    step = 10 ** draw.uniform(-1, 1)
    stall, slowdown = step * draw.uniform(0.05, 0.5), step * draw.uniform(0, 1)
    began = snapshot_times(step, stall, slowdown + step, slowdown, noise=0.05, seed=seed)[3:]
    share = (stall + slowdown) * (len(began) - 1) / (began[-1] - began[0])
    assert TIME_SHARE / 2 < share < 2 * TIME_SHARE
