"""However reports arrive, the aggregates are those of the reports that did."""

import math
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from forge_ray.config import Metrics
from forge_ray.metrics.hub.aggregate import Aggregator, Past
from forge_ray.metrics.hub.group import Group
from forge_ray.metrics.hub.join import SETTLE_SECONDS, TIMEOUT_SECONDS, Joiner
from forge_ray.metrics.reports import Batch, StepReport
from tests.support.watching import worker


def aggregate(arrivals, window=4):
    joiner, groups = Joiner(), {}
    aggregator = Aggregator(Metrics(log_interval=1, window=window), None, Past())
    records = []
    for now, batch in [*sorted(arrivals, key=lambda arrival: arrival[0]), (math.inf, None)]:
        if batch:
            groups.setdefault(batch.worker.attempt, Group()).add(batch)
            joiner.add(batch, now)
        records += [aggregator.add(step, groups[step.place[0]]) for step in joiner.ready(now)]
    return records


@settings(derandomize=True, deadline=None, max_examples=150)
@given(
    groups=st.lists(
        st.tuples(st.integers(1, 5), st.integers(1, 8), st.integers(0, 3)), min_size=1, max_size=4
    ),
    lost_share=st.sampled_from([0, 0.2]),
    seed=st.integers(0, 2**32),
)
def test_any_order_delay_repeat_loss_and_resize(groups, lost_share, seed):
    chance = random.Random(seed)
    arrivals, expected, now, step = [], [], 0.0, 0
    for attempt, (world_size, steps, back) in enumerate(groups):
        step = max(0, step - back)
        # A report is late by seconds, but not by much after the next group has appeared.
        lengths = [chance.uniform(0.01, 2) for _ in range(steps)]
        latest = now + sum(lengths) + SETTLE_SECONDS
        for number, seconds in enumerate(lengths):
            step, now, arrived = step + 1, now + seconds, []
            for rank in range(world_size):
                skew = 1000 + 3 * rank
                report = StepReport(
                    number, step, chance.randint(1, 99), chance.random(), now - seconds + skew, now + skew
                )
                if chance.random() >= lost_share:
                    arrived.append(report)
                    batch = Batch(worker(rank, world_size, attempt), [report], {})
                    arrivals.append((min(latest, now + chance.uniform(0, TIMEOUT_SECONDS)), batch))
                    arrivals += [(now + chance.uniform(0, 60), batch)] * chance.randint(0, 2)
            if arrived:
                expected.append((attempt, step, world_size, seconds, arrived))
    records = aggregate(arrivals)
    assert [(record["attempt"], record["step"]) for record in records] == [each[:2] for each in expected]
    for record, (_, _, world_size, seconds, arrived) in zip(records, expected, strict=True):
        assert (record["cluster/world_size"], record["seconds"]) == (world_size, pytest.approx(seconds))
        if len(arrived) < world_size:
            assert not {"train/max_loss", "train/tokens_per_sec", "train/mfu"} & record.keys()
            continue
        tokens = sum(report.tokens for report in arrived)
        assert record["train/loss"] == pytest.approx(
            sum(each.loss * each.tokens for each in arrived) / tokens
        )
        assert record["train/max_loss"] == max(report.loss for report in arrived)
        assert record["train/tokens_per_sec"] == pytest.approx(tokens / seconds)
        assert record["train/mfu"] == pytest.approx(tokens / seconds * 1e9 / (world_size * 1e12))


def test_the_rate_is_tokens_over_wall_time_though_ranks_end_steps_at_different_moments():
    chance, arrivals, ended = random.Random(0), [], [0.0] * 8
    for number in range(200):
        for rank in range(8):
            started, ended[rank] = ended[rank], number + 1 + chance.uniform(-0.3, 0.3)
            report = StepReport(number, number + 1, 100, 1.0, started, ended[rank])
            arrivals.append((ended[rank], Batch(worker(rank, 8), [report], {})))
    assert aggregate(arrivals, window=200)[-1]["smoothed/tokens_per_sec"] == pytest.approx(800, rel=0.002)


def test_a_rank_without_rows_does_not_count_in_the_loss():
    reports = [
        StepReport(0, 1, 64, 2.0, 0, 1, loss_tokens=10),
        StepReport(0, 1, 64, 4.0, 0, 1, loss_tokens=30),
    ]
    reports.append(StepReport(0, 1, 0, math.nan, 0, 1))
    [record] = aggregate([(1, Batch(worker(rank, 3), [report], {})) for rank, report in enumerate(reports)])
    assert (record["train/loss"], record["train/max_loss"], record["train/tokens"]) == (3.5, 4, 128)


def test_a_silent_rank_holds_a_step_back_only_for_a_while():
    joiner = Joiner()
    joiner.add(Batch(worker(0, 2), [StepReport(0, 1, 1, 1.0, 0, 1)], {}), now=0)
    assert not list(joiner.ready(TIMEOUT_SECONDS))
    assert [step.is_complete for step in joiner.ready(TIMEOUT_SECONDS + 1)] == [False]
