"""Steps that a checkpoint holds and the hub may never have got."""

from concurrent.futures import Future

import pytest

from forge_ray.metrics.history import history, timeline
from forge_ray.metrics.journal import wall_time
from forge_ray.metrics.worker.reporter import Reporter
from tests.support.watching import BEGAN, Recorded, loss_at, simulated, worker


def make_steps(ranks, steps, began):
    for count, step in enumerate(steps):
        for rank in ranks:
            rank.step(step, 120 // len(ranks), loss_at(step), started=began + count, ended=began + count + 1)


def cut_off(steps, began=BEGAN, attempt=0):
    """What rank 0 of two saves when the hub does not answer."""
    ranks = [Reporter(worker(rank, 2, attempt), lambda _: Future(), dict) for rank in range(2)]
    assert ranks[0].unstored() == b""
    make_steps(ranks, steps[:3], began)
    assert not ranks[0].flush(0.01)
    make_steps(ranks, steps[3:], began + 3)
    data = ranks[0].unstored()
    for rank in ranks:
        rank.close(0)
    return data


def resume(simulation, data, attempt, began, steps=range(21, 31)):
    ranks = [Reporter(worker(rank, 3, attempt), simulation.collector.receive, dict) for rank in range(3)]
    for rank in ranks:
        rank.replay(data, through_step=20)
    make_steps(ranks, steps, began)
    for rank in ranks:
        rank.close(0)
    assert ranks[0].flush(60)
    simulation.event("restore", step=20, attempt=attempt)


def check(simulation, wall):
    rows = history(simulation.run, every_step=True)
    assert [(row["step"], row["train/loss"]) for row in rows] == [(n, loss_at(n)) for n in range(1, 31)]
    last = list(history(simulation.run))[-1]
    assert (last["train/tokens"], last["cluster/goodput"]) == (30 * 120, pytest.approx(30 / wall))
    assert {10, 20, 30} <= {row["step"] for row in Recorded.rows_of(simulation)}
    return wall_time.wall_time(timeline(simulation.run, wall_time.COLUMNS))


@pytest.mark.parametrize("arrived", [0, 12, 22])
def test_each_step_is_kept_once_in_the_same_submission(tmp_path, arrived):
    with simulated(tmp_path) as simulation:
        simulation.train(range(1, arrived + 1))
        if arrived == 12:  # only one rank's report of the next step got through
            simulation.collector.receive(simulation.batches([13])[1])
        resume(simulation, cut_off(range(1, 23)), 1, BEGAN + 30)
    assert check(simulation, 40)["Steps undone"] == max(0, arrived - 20)


@pytest.mark.parametrize("arrived", [4, 12, 20])
def test_each_step_is_kept_once_when_later_submissions_replay_twice(tmp_path, arrived):
    data = cut_off(range(5, 21), BEGAN + 4)
    with simulated(tmp_path, "interrupted") as simulation:
        simulation.train(range(1, arrived + 1))
    with simulated(tmp_path, "interrupted") as simulation:
        resume(simulation, data, 0, BEGAN + 50, range(21, 24))
    with simulated(tmp_path) as simulation:
        resume(simulation, data, 0, BEGAN + 90)
    spent = check(simulation, 100)
    assert (spent["Steps undone"], spent["Between submissions"]) == (3, 67)


def test_replayed_steps_replace_those_that_their_group_redid(tmp_path):
    with simulated(tmp_path) as simulation:
        simulation.train(range(1, 11))
        simulation.train(range(11, 26), loss=9.0)
        resume(simulation, cut_off(range(11, 21), BEGAN + 30, attempt=1), 2, BEGAN + 50)
    assert check(simulation, 60)["Steps undone"] == 15


def test_damaged_bytes_are_ignored():
    data = cut_off(range(1, 6))
    rank = Reporter(worker(), lambda _: Future(), dict)
    swaps = [(b'version": 1', b'version": 2'), (b'"step"', b'"stop"'), (b"1700000001.0", b"null")]
    for damaged in (b"", b"\xff", b"[]", data[:-9], *(data.replace(*swap) for swap in swaps)):
        rank.replay(damaged, 5)
    assert rank.unstored() == b""
    rank.replay(data, 5)
    assert rank.unstored() == data, "a group that is cut off in its turn hands them on"
    rank.close(0)
