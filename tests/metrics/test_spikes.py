import math
import random

import pytest

from forge_ray.metrics.spikes import SpikeDetector


def curve(seed, noise, steps=1000):
    chance = random.Random(seed)
    return [(1.5 + 4 * math.exp(-step / 40)) * chance.lognormvariate(0, noise) for step in range(steps)]


def spikes(losses):
    detector = SpikeDetector()
    return [step for step, loss in enumerate(losses) if detector.see(step, loss) is not None]


@pytest.mark.parametrize("noise", [0, 0.01, 0.05, 0.1])
def test_noise_is_no_spike(noise):
    assert [spikes(curve(seed, noise)) for seed in range(5)] == [[]] * 5


def test_each_spike_is_told_once_at_its_first_step():
    losses = curve(0, 0.02)
    for step in [*range(300, 310), 700]:
        losses[step] *= 1.6
    losses[500] = math.nan
    assert spikes(losses) == [300, 700]


def test_going_back_to_a_higher_loss_is_no_spike():
    detector, losses = SpikeDetector(), curve(0, 0.01)
    assert not any(detector.see(step, losses[step]) for step in [*range(500), *range(10, 500)])
