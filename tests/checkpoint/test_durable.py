import threading
import time

import psutil
import pytest
import torch
import torch.distributed as dist

from forge_ray.checkpoint.catalog import LastSave, checkpoints, entries, find
from forge_ray.checkpoint.copier import Copier
from forge_ray.checkpoint.durable import DurableSaver
from forge_ray.checkpoint.retention import MAX_PINS, pin_before, prune
from forge_ray.config import Checkpoint
from forge_ray.errors import ForgeError
from forge_ray.storage import Folder
from tests.support.saved_state import loaded, random_tensors, save, sharded
from tests.support.servers import wait_for


class Ranks:
    """Several ranks' savers in one process."""

    def __init__(self, submission, tensors, count=2, **settings):
        store, self.events = dist.HashStore(), []
        self.states = [sharded(tensors, index, count) for index in range(count)]
        shared = {
            "attempt": 1,
            "writes": True,
            "store": store,
            "last": LastSave(0, time.time()),
            "event": lambda kind, *_, **__: self.events.append(kind),
            "unjournaled": lambda: b"",
        }
        self.savers = [
            DurableSaver(submission, Checkpoint(**settings), state, Copier(), rank=state.index, **shared)
            for state in self.states
        ]

    def begin(self, step):
        for saver, state in zip(self.savers, self.states, strict=True):
            saver.begin(step, state)

    def finish(self, timeout=60):
        for saver in reversed(self.savers):
            saver.finish(timeout)


@pytest.fixture
def full_disk(monkeypatch):
    """While set, the second shard cannot be written."""
    is_full, write = threading.Event(), Folder.write

    def guarded(folder, name, data, **options):
        if is_full.is_set() and name == "shard-00001.safetensors":
            raise OSError(28, "No space left on device")
        write(folder, name, data, **options)

    monkeypatch.setattr(Folder, "write", guarded)
    return is_full


def steps(run):
    return [entry.step for entry in checkpoints(run)]


def test_training_may_change_the_state_while_it_is_written(submission):
    tensors = random_tensors(0)
    ranks = Ranks(submission, tensors)
    ranks.begin(5)
    for state in ranks.states:
        state.tensors["model/matrix"].local.zero_()
    ranks.finish()
    assert torch.equal(loaded(find(submission.run)).tensors["model/matrix"].local, tensors["model/matrix"])


def test_saving_at_every_step_completes_with_level_memory(submission):
    ranks = Ranks(submission, {"model/weight": torch.ones(2**21)}, keep=2)
    memory = []
    for step in range(1, 21):
        ranks.begin(step)
        memory.append(psutil.Process().memory_info().rss)
    ranks.finish()
    assert ranks.events == ["checkpoint"] * 20
    assert steps(submission.run) == [19, 20]
    assert memory[-1] - memory[4] < 2 * 2**23  # a leak would be 15 states of 8 MiB


def test_a_full_disk_loses_nothing_and_the_save_is_tried_again(submission, full_disk):
    ranks = Ranks(submission, random_tensors(0), keep=1)
    ranks.begin(10)
    ranks.finish()
    full_disk.set()
    ranks.begin(20)
    wait_for(lambda: "checkpoint_failed" in ranks.events, "the failure")
    assert steps(submission.run) == [10]
    full_disk.clear()
    ranks.finish()
    assert steps(submission.run) == [20]


def test_a_save_that_is_due_by_time_does_not_make_training_wait_for_the_last(submission, full_disk):
    ranks = Ranks(submission, random_tensors(0), every_seconds=0.001)
    first = ranks.savers[0]
    wait_for(first.time_is_due, "the first save")
    full_disk.set()
    ranks.begin(10)
    wait_for(lambda: "checkpoint_failed" in ranks.events, "the failure")
    assert not first.time_is_due()
    full_disk.clear()
    ranks.finish()
    assert first.time_is_due()


def test_a_failing_save_gives_way_to_the_next(submission, full_disk):
    ranks = Ranks(submission, random_tensors(0))
    full_disk.set()
    ranks.begin(10)
    ranks.begin(20)
    full_disk.clear()
    ranks.finish()
    assert [entry.step for entry in entries(submission.run)] == [20]


def test_the_last_save_fails_with_its_cause_once_timeout_ends(submission, full_disk):
    ranks = Ranks(submission, random_tensors(0))
    full_disk.set()
    ranks.begin(10)
    with pytest.raises(ForgeError, match=r"Could not save step 10.*No space left"):
        ranks.finish(timeout=0)
    for saver in ranks.savers:
        saver.abandon()


def test_pruning_keeps_the_newest_by_step_the_milestones_and_the_pins(submission):
    settings, tensors = Checkpoint(keep=2, keep_every=500), random_tensors(0)
    for step in (90, 100, 500, 900, 1000, 1100, 1200):
        prune(save(submission, step, tensors), settings)
        if step == 100:
            assert pin_before(submission.run, 100).step == 90
    assert steps(submission.run) == [90, 500, 1000, 1100, 1200]


def test_pins_are_bounded(submission):
    for step in range(10, 101, 10):
        prune(save(submission, step, random_tensors(0)), Checkpoint(keep=1))
        pin_before(submission.run, step + 1)
    assert len(steps(submission.run)) == MAX_PINS + 1


def test_unfinished_saves_of_earlier_groups_are_cleaned_up(submission):
    tensors = random_tensors(0)
    for step in (10, 30):
        save(submission, step, tensors, attempt=1).folder.delete("manifest.json")
    save(submission, 40, tensors, attempt=2).folder.delete("manifest.json")  # still being written
    prune(save(submission, 20, tensors, attempt=2), Checkpoint())
    assert [entry.step for entry in entries(submission.run)] == [20, 40]


def test_a_group_that_was_replaced_commits_nothing(submission):
    ranks = Ranks(submission, random_tensors(0))
    ranks.begin(10)
    ranks.finish()
    submission.fence(1)
    ranks.begin(20)
    with pytest.raises(ConnectionAbortedError, match="another group"):
        ranks.finish()
    assert steps(submission.run) == [10]
