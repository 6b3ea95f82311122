import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from forge_ray.metrics.hub.join import Joined
from forge_ray.metrics.hub.stragglers import Stragglers
from forge_ray.metrics.reports import StepReport


def verdicts(usual_seconds, tokens, seed, jitter=0.03):
    """At every tenth step. Cards differ by up to 2%, and one step in fifty has a long pause."""
    chance, size = np.random.default_rng(seed), len(tokens)
    usual_seconds = np.array(usual_seconds) * chance.uniform(0.98, 1.02, size)
    stragglers, found = Stragglers(window=50), []
    for number in range(60):
        seconds = (
            usual_seconds * chance.lognormal(0, jitter, size) * np.where(chance.random(size) < 0.02, 3, 1)
        )
        reports = {
            rank: StepReport(number, number, tokens[rank], 1, 0, 1, compute_sec=seconds[rank] or None)
            for rank in range(size)
        }
        stragglers.add(Joined((0, number), size, reports))
        if number % 10 == 9:
            found.append(stragglers.metrics().get("cluster/slowest_rank"))
    return found


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.sampled_from([2, 3, 8, 64, 256]), st.integers(0, 2**32))
def test_a_rank_slowed_by_a_fifth_is_named_and_a_healthy_group_names_none(size, seed):
    assert set(verdicts([1] * size, [100] * size, seed)) == {None}
    slow = seed % size
    found = verdicts([1.2 if rank == slow else 1 for rank in range(size)], [100] * size, seed)
    assert set(found[2:]) == {slow}


def test_heavy_jitter_names_none():
    assert set(verdicts([1] * 1024, [100] * 1024, seed=0, jitter=0.15)) == {None}


@pytest.mark.parametrize("tokens", [[200, 100, 100], [300, 300, 200], [100, 100, 0]])
def test_an_unequal_share_of_the_batch_is_no_fault(tokens):
    seconds = [each and 0.3 + each / 100 for each in tokens]
    assert set(verdicts(seconds, tokens, seed=1)) == {None}
    seconds[1] *= 1.5
    assert verdicts(seconds, tokens, seed=1)[-1] == 1
