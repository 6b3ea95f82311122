import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from forge_ray.metrics.hub.totals import MOST_MARKS, Totals


@settings(derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(1, 30), st.integers(1, 9)), min_size=1))
def test_totals_are_those_of_the_steps_not_undone(steps):
    totals, kept = Totals(), {}
    for step, seconds in steps:
        kept = {each: kept[each] for each in kept if each < step} | {step: seconds}
        assert totals.add(step, seconds, 10) == (sum(kept.values()), 10 * len(kept))


def test_a_long_run_keeps_few_marks_and_can_still_go_far_back():
    totals = Totals()
    for step in range(1, 100_001):
        totals.add(step, 0.5, 10)
    assert len(totals._marks) <= MOST_MARKS
    assert totals.add(12_346, 0.5, 10) == (pytest.approx(6173), 123_460)
