"""Rows follow speed."""

import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from forge_ray.data.batch import rank_rows
from forge_ray.train.layout import choose_layout, micro_batches_for
from forge_ray.train.memory import GIB, USABLE_SHARE, device_bytes
from forge_ray.train.shares import Pace, Shares, split
from tests.train.test_layout import job_of, nodes


def longest(counts, paces):
    return max(count * pace for count, pace in zip(counts, paces, strict=True))


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.lists(st.floats(0.001, 10), min_size=1, max_size=4), st.integers(0, 9))
def test_no_split_ends_sooner(paces, extra):
    total = len(paces) + extra
    counts = split(total, paces)
    others = (
        each for each in itertools.product(range(1, extra + 2), repeat=len(paces)) if sum(each) == total
    )
    assert (sum(counts), min(counts) > 0) == (total, True)
    assert longest(counts, paces) == pytest.approx(min(longest(each, paces) for each in others))


@pytest.mark.parametrize(("total", "size"), [(8, 3), (2, 5), (0, 2), (5000, 1024)])
def test_equal_workers_get_the_usual_rows(total, size):
    parts = Shares(64, [None] * size, Pace(), all).parts(total)
    assert [list(each) for each in parts] == [list(rank_rows(total, rank, size)) for rank in range(size)]


def steps_of(shares, paces, count):
    """As rank 0. Returns the steps before which the counts changed, and how often ranks compared."""
    changes, comparisons = [], []

    def gather(own):
        comparisons.append(own)
        return [own, *paces(step)[1:]]

    for step in range(1, count + 1):
        if shares.revise(gather):
            changes.append(step)
        shares.add_timing(paces(step)[0] * shares.counts[0], shares.counts[0])
    return changes, len(comparisons)


def test_a_worker_that_slows_down_gets_fewer_rows_and_gets_them_back():
    shares = Shares(30, [None] * 3, Pace(), all)
    assert steps_of(shares, lambda _: [0.4, 0.2, 0.2], 20)[0] == [5]
    assert shares.counts == [6, 12, 12]
    assert "rank 0, at 50% of the fastest" in shares.describe()
    assert len(steps_of(shares, lambda _: [0.2] * 3, 20)[0]) == 1
    assert shares.are_even


@pytest.mark.parametrize("paces", [lambda step: [9 if step % 4 == 1 else 0.2, 0.2], lambda _: [0.21, 0.2]])
def test_a_slow_moment_or_a_small_difference_moves_nothing(paces):
    assert steps_of(Shares(200, [None] * 2, Pace(), all), paces, 40)[0] == []


def test_short_steps_are_compared_rarely():
    shares = Shares(8, [None] * 2, Pace(), all)
    assert steps_of(shares, lambda _: [2**-10, 2**-8], 1000) == ([321], 3)


def test_the_next_group_starts_from_the_known_speeds():
    steps_of(Shares(30, [None] * 3, own := Pace(), all), lambda _: [0.4, 0.2, 0.2], 5)
    assert Shares(35, [own.seconds_per_row, 0.2, 0.2, None], own, all).counts == [5, 10, 10, 10]


def test_rows_move_only_where_they_fit():
    assert Shares(30, [0.4, 0.2, 0.2], Pace(), lambda _: False).are_even
    job = job_of("llama-1b train.global_batch=16 train.micro_batch=8 cluster.min_workers=2")
    one_pass = device_bytes(job, 1, 8, "cuda", accumulates=False, exchanges=True) / USABLE_SHARE / GIB
    # A second pass needs room for the gradients of the first.
    for gib, expected in ((one_pass + 1, None), (one_pass + 7, [8, 8])):
        workers = nodes(1, 1, gib=gib)
        replicas = choose_layout(job, workers).replicas
        assert micro_batches_for(job, workers, replicas, [8, 8]) == [8, 8]
        assert micro_batches_for(job, workers, replicas, [9, 7]) == expected
