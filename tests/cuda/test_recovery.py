"""A worker gets out of a broken NCCL group, answers meanwhile, and trains in the next one.

`make test-cuda TESTS='-rP -k recovery'` prints the times.
"""

import pytest
import ray

from forge_ray.cluster.connect import connected
from forge_ray.config import Job
from forge_ray.config.parse import parse_assignments, updated
from forge_ray.models.shape import resolve_model
from forge_ray.train.memory import staging_bytes
from tests.cuda.survivor import Survivor
from tests.support.servers import wait_for

REMOTE_ERROR = 6
SETTINGS = """
    model.preset=llama-135m model.n_layers=3 data.seq_len=2048 train.steps=100000000 train.global_batch=16
    train.micro_batch=2 train.dtype=bfloat16 train.reshard=true cluster.min_workers=2
    metrics.enable_mlflow=false
"""
JOB = updated(Job(), parse_assignments(SETTINGS.split()))


@pytest.fixture(scope="module")
def worker(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_OVERRIDE_RESOURCES", '{"GPU": 1}')
        with connected():
            survivor = Survivor(updated(JOB, {"run.storage": str(tmp_path_factory.mktemp("runs"))}))
            yield survivor
            survivor.close()


def leaves_and_goes_on(worker):
    outcome, seconds = worker.leaves()
    print(f"left after {seconds:.2f} s; the slowest answer took {worker.slowest_answer:.2f} s")
    worker.set(init_hangs=0, async_error=0, only_triton_blocks=0, abort_ms=0)
    worker.join(3)
    worker.steps()
    worker.abort()
    worker.leaves()
    return outcome


def stick_behind_a_dead_peer(worker, queue_room, **switches):
    worker.join(2)
    worker.steps()
    worker.set(queue_room=queue_room, **switches, peer_dead=1)
    wait_for(lambda: worker.read("blocked"), "a full launch queue")


def test_a_peer_that_never_comes(worker):
    worker.join(2, peers=0)
    worker.until(lambda status: status.attempt == worker.attempt)
    worker.abort()
    assert leaves_and_goes_on(worker) == "aborted"


def test_a_peer_lost_while_nccl_connects(worker):
    worker.set(init_hangs=1)
    worker.join(2)
    wait_for(lambda: worker.read("blocked"), "NCCL to wait for its peer")
    worker.abort()
    assert leaves_and_goes_on(worker) == "aborted"


@pytest.mark.parametrize(("queue_room", "only_triton"), [(0, 0), (1, 0), (2, 0), (37, 0), (5, 1), (90, 1)])
def test_a_peer_lost_in_mid_step_with_a_full_launch_queue(worker, queue_room, only_triton):
    stick_behind_a_dead_peer(worker, queue_room, only_triton_blocks=only_triton)
    worker.abort()
    assert leaves_and_goes_on(worker) == "aborted"


def test_an_nccl_error_needs_no_word_from_the_supervisor(worker):
    stick_behind_a_dead_peer(worker, 50)
    worker.set(async_error=REMOTE_ERROR)
    failure = leaves_and_goes_on(worker)
    assert failure.from_peer
    assert "NCCL" in failure.summary


def test_a_worker_answers_during_a_slow_abort(worker):
    stick_behind_a_dead_peer(worker, 50, abort_hangs=1)
    worker.abort()
    wait_for(lambda: not worker.read("stuck"), "the abort to begin")
    assert worker.status().outcome is None
    worker.set(abort_hangs=0)
    assert leaves_and_goes_on(worker) == "aborted"


def test_device_and_pinned_memory_are_level_and_exact_over_twenty_resizes(worker):
    job = JOB.model_copy(update={"model": resolve_model(JOB.model, 257)})
    held = []
    for world_size in [1, 2, 4, 8, 3] * 4:
        worker.join(world_size)
        worker.steps()
        buffers = staging_bytes(job, world_size)
        wait_for(lambda buffers=buffers: worker.read("pinned_bytes") >= buffers, "pinned buffers")
        assert worker.read("pinned_bytes") < 1.02 * buffers + 2**21
        worker.abort()
        worker.leaves()
        held.append((worker.read("device_bytes") >> 20, worker.read("pinned_bytes") >> 20))
    print("MiB held between groups, on the device and pinned:", held)
    assert len(set(held[5:])) == 1
    assert held[-1][0] < 256
    assert ray.get(worker.actor.status.remote(0)).is_warm
