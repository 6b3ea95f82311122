import math
import random
import threading

import pytest

from forge_ray.metrics.history import events, history
from forge_ray.metrics.hub.spikes import SpikeDetector
from tests.support.servers import wait_for
from tests.support.watching import Simulation, submit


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


class Storage:
    """An `on_spike` whose storage is down until `is_up` is set."""

    def __init__(self, hangs):
        self.hangs, self.is_up = hangs, threading.Event()

    def pin(self, step):
        if not self.is_up.wait(60 if self.hangs else 0):
            raise OSError("no route")
        return step - 1

    def advice(self, step, pinned):
        return f"fork from {pinned}"


def spiking(tmp_path, storage):
    """A simulation, and the answer to a flush that follows a spike."""
    simulation = Simulation(submit(tmp_path), on_spike=storage)
    simulation.train(range(1, 41), loss=2.0)
    return simulation, simulation.collector.receive(simulation.batches([41], 1, attempt=1, loss=6.0)[0])


def test_a_flush_is_answered_only_after_the_pin_while_the_journal_goes_on(tmp_path, monkeypatch):
    monkeypatch.setattr("forge_ray.metrics.hub.spikes.PIN_TIMEOUT_SECONDS", 60)
    simulation, flushed = spiking(tmp_path, storage := Storage(hangs=True))
    later = simulation.batches([42], 1, attempt=1)[0]._replace(urgent=False)
    assert simulation.collector.receive(later).done()
    wait_for(lambda: len(list(history(simulation.run, every_step=True))) == 42, "the later step")
    assert not flushed.done()
    storage.is_up.set()
    flushed.result(60)
    assert simulation.collector.close(60)
    [spike] = [each for each in events(simulation.run) if each["kind"] == "spike"]
    assert spike["message"].endswith("usual 2.000. The checkpoint of step 40 is kept.\nfork from 40")
    assert (spike["step"], spike["loss"], spike["usual"]) == (41, 6, 2)


@pytest.mark.parametrize("hangs", [False, True])
def test_in_an_outage_the_event_comes_first_and_the_pin_follows(tmp_path, monkeypatch, hangs):
    monkeypatch.setattr("forge_ray.metrics.hub.spikes.PIN_TIMEOUT_SECONDS", 0.05)
    monkeypatch.setattr("forge_ray.metrics.hub.spikes.PIN_RETRY_SECONDS", 0.05)
    simulation, flushed = spiking(tmp_path, storage := Storage(hangs))
    flushed.result(60)
    assert any("No checkpoint could be pinned yet" in line for line in simulation.lines)
    storage.is_up.set()
    wait_for(lambda: simulation.lines[-1].endswith("step 40 is kept.\nfork from 40"), "the pin")
    assert simulation.collector.close(60)
