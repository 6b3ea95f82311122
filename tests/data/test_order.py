"""The order within a dataset, and the turns that datasets take."""

from collections import Counter
from unittest import mock

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from forge_ray.data import order
from forge_ray.data.mixture import Pattern, mixture_fingerprint
from forge_ray.data.order import LANES, sample_at

quick = settings(max_examples=60, deadline=None, derandomize=True)


@quick
@given(samples=st.integers(1, 3000), per_block=st.integers(1, 20), key=st.integers(0, 2**64 - 1))
def test_each_epoch_has_every_sample_once_in_a_new_order(samples, per_block, key):
    with mock.patch.object(order, "LANES", 8):
        epochs = np.reshape([sample_at(n, samples, per_block, key) for n in range(2 * samples)], (2, -1))
    order._chunk.cache_clear()
    assert (np.sort(epochs) == np.arange(samples)).all()
    assert samples < 20 or (epochs[0] != epochs[1]).any()


def test_a_batch_draws_on_many_blocks_and_a_rank_keeps_to_its_own():
    read = np.array([sample_at(cursor, 500_000_000, 16, 7) for cursor in range(LANES * 16)])
    blocks = (read // 16).reshape(-1, 256)
    assert all(len(set(batch)) == 256 for batch in blocks)
    assert len(set(blocks[:, :32].flat)) == LANES // 8
    assert abs(np.corrcoef(read[:LANES], np.arange(LANES))[0, 1]) < 0.18


def test_the_order_never_changes():
    """A stored run resumes only if every release gives the same samples."""
    assert [sample_at(cursor, 100_000, 16, 1) for cursor in (0, 1, 99_999, 100_000)] == [
        70354,
        9870,
        30460,
        806,
    ]
    assert "".join(map(Pattern("a*5+b*2+c*1").dataset, range(8))) == "aabacaba"


@quick
@given(weights=st.lists(st.integers(1, 60) | st.sampled_from([0.1, 0.25, 0.37]), min_size=1, max_size=9))
def test_shares_are_exact_to_one_sample_at_every_point(weights):
    pattern, counts = (
        Pattern(mixture_fingerprint({str(n): each for n, each in enumerate(weights)})),
        Counter(),
    )
    for sample in range(600):
        counts[pattern.dataset(sample)] += 1
        for number, weight in enumerate(weights):
            assert counts[str(number)] == pattern.count(str(number), sample + 1)
            assert abs(counts[str(number)] - (sample + 1) * weight / sum(weights)) < 1
    for number, weight in enumerate(weights):
        assert abs(pattern.count(str(number), 10**10) - 10**10 * weight / sum(weights)) < 1


def test_token_counts_serve_as_weights():
    weights = {"web": 3_812_345_678_901, "code": 263_456_789_012, "math": 12_345_678_901}
    pattern = Pattern(mixture_fingerprint(weights))
    for name, weight in weights.items():
        assert abs(pattern.count(name, 10**9) / 10**9 - weight / sum(weights.values())) < 1e-5
