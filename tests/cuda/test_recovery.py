"""A worker of a lone replica gets out of a broken NCCL group, answers meanwhile, and trains in the next one.

`make test-cuda TESTS='-rP -k recovery'` prints the times.
"""

import pytest

from tests.cuda.survivor import REMOTE_ERROR, workers_on_two_gpus
from tests.support.servers import wait_for

BUFFER_BYTES_PER_PARAMETER = 2 * 12  # for a checkpoint and for a snapshot


@pytest.fixture(scope="module")
def workers(tmp_path_factory):
    with workers_on_two_gpus("a0 a1 a2", tmp_path_factory.mktemp("runs")) as workers:
        workers.start_over(names="a1 a2")
        workers.start_over("train.compile=true", "a0")
        yield workers


@pytest.fixture
def survivor(workers):
    yield workers["a0"]
    workers.disband()


def leaves_and_goes_on(workers):
    outcome = workers.leaves(workers["a0"])
    workers.disband()
    workers.join("a0 a2")
    workers.steps()
    return outcome


def stick_behind_a_dead_peer(workers, queue_room, **switches):
    workers.join("a0 a1")
    workers.steps()
    workers["a0"].set(queue_room=queue_room, **switches, peer_dead=1)
    workers["a0"].blocks()


def test_a_peer_that_never_comes(workers, survivor):
    workers.join("a0 a1", absent="a1")
    workers.abort(lost=[1])
    assert leaves_and_goes_on(workers) == "aborted"


def test_a_peer_lost_while_nccl_connects(workers, survivor):
    survivor.set(init_hangs=1)
    workers.join("a0 a1")
    survivor.blocks()
    workers.abort([1], [survivor])
    assert leaves_and_goes_on(workers) == "aborted"


@pytest.mark.parametrize(("queue_room", "only_triton"), [(0, 0), (1, 0), (2, 0), (37, 0), (5, 1), (90, 1)])
def test_a_peer_lost_in_mid_step_with_a_full_launch_queue(workers, survivor, queue_room, only_triton):
    stick_behind_a_dead_peer(workers, queue_room, only_triton_blocks=only_triton)
    workers.abort([1], [survivor])
    assert leaves_and_goes_on(workers) == "aborted"


def test_an_nccl_error_needs_no_word_from_the_controller(workers, survivor):
    stick_behind_a_dead_peer(workers, 50)
    survivor.set(async_error=REMOTE_ERROR)
    failure = leaves_and_goes_on(workers)
    assert failure.from_peer
    assert "NCCL" in failure.summary


def test_a_step_that_an_nccl_error_has_garbled_does_not_count(workers, survivor):
    """All of it is queued, so no later call to NCCL fails, and its results would be reported and saved."""
    stick_behind_a_dead_peer(workers, 10**9)
    step = survivor.status().step
    survivor.set(async_error=REMOTE_ERROR)
    assert workers.leaves(survivor).from_peer
    assert survivor.status().step == step


def test_a_worker_answers_during_a_slow_abort(workers, survivor):
    stick_behind_a_dead_peer(workers, 50, abort_hangs=1)
    workers.abort([1], [survivor])
    wait_for(lambda: not survivor.read("stuck"), "the abort to begin")
    assert survivor.status().outcome is None
    survivor.set(abort_hangs=0)
    assert leaves_and_goes_on(workers) == "aborted"


def test_device_and_pinned_memory_are_level_and_exact_over_twenty_resizes(workers, survivor):
    held = []
    for names in ["a0", "a0 a1", "a0 a1 a2", "a2 a0"] * 5:
        workers.join(names)
        workers.steps()
        buffers = BUFFER_BYTES_PER_PARAMETER * workers.parameters // len(workers.group)
        wait_for(lambda buffers=buffers: survivor.read("pinned_bytes") >= buffers, "pinned buffers")
        assert survivor.read("pinned_bytes") < 1.02 * buffers + 2**21
        workers.disband()
        held.append(survivor.held_mib())
    print("MiB held between groups, on the device and pinned:", held)
    assert len(set(held[4:])) == 1
    assert held[-1][0] < 256
    assert survivor.read("comms_open") == 0
