import math
import threading
from concurrent.futures import Future

import torch

from forge_ray.metrics.history import history
from forge_ray.metrics.reports import Receipt
from forge_ray.metrics.worker import reporter
from forge_ray.metrics.worker.reporter import Reporter
from tests.support.servers import wait_for
from tests.support.watching import simulated, worker


def test_after_a_flush_the_journal_has_every_step(tmp_path):
    with simulated(tmp_path) as simulation:
        ranks = [Reporter(worker(rank, 2), simulation.collector.receive, dict) for rank in range(2)]
        for step in range(1, 8):
            for rank in ranks:
                rank.step(step, tokens=10, loss=float(step))
        assert ranks[0].flush(60)
        assert [row["train/loss"] for row in history(simulation.run, every_step=True)] == list(range(1, 8))
        for rank in ranks:
            rank.close()


def test_a_delivery_waits_for_the_hub_and_for_no_other_rank(tmp_path):
    with simulated(tmp_path) as simulation:
        received = []

        def send(batch):
            received.extend(report.step for report in batch.steps)
            return simulation.collector.receive(batch)

        rank = Reporter(worker(0, 2), send, dict)
        rank.step(1, tokens=10, loss=1.0)
        assert rank.deliver(60) and received == [1]
        assert not list(history(simulation.run, every_step=True))
        rank.close(0)


def test_tensors_are_read_off_the_steps_thread_with_the_value_they_had(tmp_path, monkeypatch):
    readers, read = set(), torch.Tensor.__float__
    monkeypatch.setattr(
        torch.Tensor, "__float__", lambda self: readers.add(threading.current_thread()) or read(self)
    )
    with simulated(tmp_path, log_interval=1) as simulation:
        rank, loss = Reporter(worker(), simulation.collector.receive, dict), torch.zeros(())
        for step in (1, 2):
            rank.step(step, tokens=10, loss=loss.add_(1), extra={"odd": torch.ones(3), "text": "x"})
        rank.step(10**30, tokens=1, loss=1.0)
        rank.close(60)
    rows = list(history(simulation.run))
    assert [row["train/loss"] for row in rows] == [1, 2]
    assert math.isnan(rows[0]["odd"])
    assert readers and threading.current_thread() not in readers


def test_closing_at_once_still_delivers_and_leaves_no_thread(tmp_path):
    with simulated(tmp_path) as simulation:
        before = set(threading.enumerate())
        rank = Reporter(worker(), simulation.collector.receive, lambda: 1 / 0)
        rank.step(1, tokens=10, loss=1.0)
        rank.close(0)
        wait_for(lambda: list(history(simulation.run, every_step=True)), "the step")
        wait_for(lambda: set(threading.enumerate()) <= before, "the thread to end")


def test_a_hub_that_never_answers_costs_bounded_memory(monkeypatch):
    monkeypatch.setattr(reporter, "MOST_HELD_STEPS", 10)
    monkeypatch.setattr(reporter, "MOST_OPEN_CALLS", 0)
    sent = []
    rank = Reporter(worker(), lambda batch: sent.append(batch) or Future(), dict)
    rank.step(0, tokens=1, loss=1.0)
    assert not rank.flush(0.01)
    for step in range(1, 1001):
        rank.step(step, tokens=1, loss=1.0)
    rank.close(0)
    wait_for(lambda: sent and sent[-1].steps[-1].step == 1000, "the last batch")
    assert [report.step for report in sent[-1].steps] == list(range(991, 1001))


def test_steps_that_a_dead_hub_took_go_to_the_next_unasked(tmp_path):
    taken = []

    def doomed(batch):
        taken.extend(batch.steps)
        answer = Future()
        answer.set_result(Receipt("doomed", (-1, -1)))
        return answer

    with simulated(tmp_path) as simulation:
        hubs = [doomed]
        rank = Reporter(worker(), lambda batch: hubs[-1](batch), dict)
        rank.step(1, tokens=1, loss=1.0)
        wait_for(lambda: taken, "the first hub to take the step")
        hubs.append(simulation.collector.receive)
        wait_for(lambda: list(history(simulation.run, every_step=True)), "the second to store it")
        wait_for(lambda: not rank._unstored, "the rank to let go of it")
        rank.close()


def test_a_hub_that_is_gone_raises_nothing():
    rank = Reporter(worker(), lambda _: 1 / 0, dict)
    rank.step(1, tokens=1, loss=1.0)
    assert not rank.flush(60)
    rank.close()
