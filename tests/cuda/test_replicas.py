"""Replicas over NCCL, on two nodes with one GPU each and with two."""

import pytest
import ray

from forge_ray.checkpoint.catalog import Entry, checkpoints
from tests.cuda.survivor import GATHERS, REMOTE_ERROR, SENDS, workers_on_two_gpus
from tests.support.servers import wait_for

ONE_EACH, TWO_EACH = "a0 b0", "a0 a1 b0 b1"
ROWS = 32
STATE_BYTES_PER_PARAMETER = 12


@pytest.fixture(scope="module")
def started(tmp_path_factory):
    settings = f"train.global_batch={ROWS} train.micro_batch=16"
    with workers_on_two_gpus(TWO_EACH, tmp_path_factory.mktemp("runs"), settings) as workers:
        yield workers


@pytest.fixture
def workers(started):
    started.start_over()
    yield started
    started.disband(lost=range(4))
    (started.submission.run / "checkpoints").delete_all()


def train(workers, names, steps=3):
    workers.join(names)
    return workers.steps(steps)


def engines_built(worker):
    return worker.ask(lambda worker: worker.engines)


def rows_computed(workers, step):
    return sorted(row for each in workers for row in each.ask(lambda worker: worker.rows[step]))


@pytest.mark.parametrize(("names", "micro_batch"), [(ONE_EACH, 16), (ONE_EACH, 1), (TWO_EACH, 8)])
def test_a_step_waits_once_and_sends_what_an_all_reduce_would(workers, names, micro_batch):
    workers.start_over(f"train.micro_batch={micro_batch}")
    assert train(workers, names, steps=4).replicas == 2
    shards = len(workers.group) // 2
    all_reduce = 2 * workers.parameters / shards  # between two, each sends its gradients once, in bf16
    for worker in workers.group:
        (step,) = set(worker.each_step())
        within_node = step.nccl_bytes if shards > 1 else 0
        assert 0.99 * all_reduce < step.sent_bytes + step.nccl_bytes - within_node < 1.1 * all_reduce
        assert (step.syncs, step.comms_made) == (1, 0)
        assert worker.read("comms_open") == 2


def test_only_a_share_of_a_checkpoint_is_pinned(workers):
    train(workers, ONE_EACH)
    share = STATE_BYTES_PER_PARAMETER * workers.parameters / 2
    wait_for(lambda: workers["a0"].read("pinned_bytes") >= share, "the checkpoint's buffer")
    workers.steps(6)
    assert workers["a0"].read("pinned_bytes") < 1.02 * share + 2**21


@pytest.mark.parametrize(
    ("names", "queue_room", "by_nccl"),
    [*((ONE_EACH, room, False) for room in (0, 3, 1024)), (ONE_EACH, 1024, True), (TWO_EACH, 3, False)],
)
def test_after_a_peer_lost_in_the_exchange_the_survivors_finish_the_step(workers, names, queue_room, by_nccl):
    train(workers, names)
    survivors = [each for each in workers.group if each.node == "a"]
    lost, first = range(len(survivors), len(workers.group)), survivors[0]
    first.set(queue_room=queue_room, dead_in=SENDS, peer_dead=1)
    first.blocks()
    step, comms = first.status().step + 1, first.read("comms_made")
    if by_nccl:
        first.set(async_error=REMOTE_ERROR)
        assert workers.leaves(first).from_peer
    else:
        workers.abort(lost, survivors)
        assert workers.leaves(first) == "aborted"
    workers.disband(lost)
    assert rows_computed(survivors, step) == list(range(ROWS // 2))

    status = train(workers, " ".join(names.split()[: len(survivors)]))
    assert status.restored == (step - 1, "replica")
    assert rows_computed(survivors, step) == list(range(ROWS))
    assert (engines_built(first), first.read("comms_made")) == (1, comms)


@pytest.mark.parametrize("switch", ["init_hangs", "first_send_hangs"])
def test_a_newcomer_lost_while_nccl_connects_costs_the_replica_nothing(workers, switch):
    train(workers, ONE_EACH)
    workers.disband()
    (held,) = (survivor := workers["a0"]).status().held
    survivor.set(**{switch: 1})
    workers.join("a0 b1")
    survivor.blocks()
    workers.abort([1], [survivor])
    assert workers.leaves(survivor) == "aborted"
    workers.disband([1])
    assert train(workers, "a0 b1").restored == (held.version.step, "replica")
    assert engines_built(survivor) == 1


@pytest.mark.parametrize("names", ["a0 b1", "a0 b0 b1"])
def test_a_newcomer_copies_its_shard_from_a_peer(workers, names):
    train(workers, ONE_EACH)
    workers.disband()
    newcomer = workers["b1"]
    # An abort can leave the replicas one step apart.
    step = max(held.version.step for name in names.split() for held in workers[name].status().held)
    surplus = newcomer.read("received_bytes") - newcomer.read("sent_bytes")
    train(workers, names)
    assert newcomer.status().restored == (step, "replica")
    shard = STATE_BYTES_PER_PARAMETER * workers.parameters / names.count("b")
    workers.disband()
    copied = newcomer.read("received_bytes") - newcomer.read("sent_bytes") - surplus
    assert copied == pytest.approx(shard, rel=0.01)
    assert engines_built(workers["a0"]) == 1


@pytest.mark.parametrize("abort_waits", [0, 1])
def test_a_rank_lost_within_a_replica_costs_only_that_replica_its_model(workers, abort_waits):
    train(workers, TWO_EACH)
    (survivor := workers["a0"]).set(queue_room=20, abort_waits=abort_waits, dead_in=GATHERS, peer_dead=1)
    survivor.blocks()
    step = survivor.status().step
    workers.abort([1], [survivor])
    assert workers.leaves(survivor) == "aborted"
    workers.disband([1])
    assert train(workers, "a0 b0 b1").restored == (step, "replica")
    assert [engines_built(each) for each in workers.group] == [2, 1, 1]


def test_a_rank_can_be_freed_from_its_lost_neighbour_after_it_has_begun_to_leave(workers):
    """Its kernels are only queued when it hears of another loss, so nothing has made it wait for them."""
    (survivor := workers["a0"]).set(queue_room=10**9, first_send_hangs=1, dead_in=GATHERS, peer_dead=1)
    workers.join(TWO_EACH)
    survivor.blocks()
    workers.abort([2, 3], [survivor])
    wait_for(lambda: survivor.read("blocked") == 2, "it to wait for its GPU")
    workers.abort([1, 2, 3], [survivor])
    assert workers.leaves(survivor) == "aborted"
    assert not survivor.read("stuck")


def test_a_replica_that_gains_a_gpu_reshards_its_own_state_through_the_host(workers):
    train(workers, ONE_EACH)
    workers.disband()
    (held,) = workers["a0"].status().held
    assert train(workers, "a0 a1").restored == (held.version.step, "replica")
    assert engines_built(workers["a0"]) == 2


def test_replicas_pass_the_gpu_check_then_evaluate_and_save_with_muon(workers):
    def take_answers_as_right(_):
        from forge_ray.elastic.worker import gpu_check

        gpu_check._matmul_problem, gpu_check._timed_all_reduce = lambda _: None, lambda _: 1

    workers.start_over("optimizer.name=muon eval.every_steps=2 eval.sequences=4 train.steps=3")
    for name in TWO_EACH.split():
        workers[name].ask(take_answers_as_right)
    workers.join(TWO_EACH, check_gpus=True)
    assert [workers.leaves(each) for each in workers.group] == ["finished"] * 4
    assert [each.read("comms_open") for each in workers.group] == [1] * 4
    assert [entry.step for entry in checkpoints(workers.submission.run)] == [3]


def test_a_replica_is_saved_between_groups(workers):
    train(workers, TWO_EACH)
    workers.disband()
    entry = Entry.new(workers.submission, workers.attempt, 1)
    saves = [
        each.actor.save_replica.remote(*each.status().held, entry) for each in (workers["b0"], workers["b1"])
    ]
    written = sum(receipt.bytes for receipt in ray.get(saves))
    assert written == entry.bytes == pytest.approx(STATE_BYTES_PER_PARAMETER * workers.parameters, rel=0.01)


def test_memory_is_level_over_regroups(workers):
    def tensor_mib(_):
        import torch

        return sum(map(torch.cuda.memory_allocated, range(2))) >> 20

    survivor, held = workers["a0"], []
    for names in [ONE_EACH, "a0 b1", TWO_EACH, "a0 a1 b0"] * 4:
        train(workers, names, steps=2)
        survivor.set(dead_in=SENDS, peer_dead=1)  # so that it always keeps the gradients of a step
        survivor.blocks()
        workers.disband()
        device, pinned = survivor.held_mib()
        assert (pinned, survivor.read("comms_open")) == (0, 1)
        assert device < 640  # of which NCCL has 256, and the rest varies with fragmentation
        held.append(survivor.ask(tensor_mib))
    print("MiB of tensors between groups:", held)
    assert held[4:8] == held[8:12] == held[12:]


def test_no_replica_commits_a_step_that_an_nccl_error_within_one_has_garbled(workers):
    train(workers, TWO_EACH)
    (broken := workers["a0"]).set(queue_room=10**9, dead_in=GATHERS, peer_dead=1)
    broken.blocks()
    step = broken.status().step
    broken.set(async_error=REMOTE_ERROR)
    failure = workers.leaves(broken)
    assert failure.from_peer
    assert failure.broke_replica
    workers.disband(lost=[0])
    assert {held.version.step for name in TWO_EACH.split() for held in workers[name].status().held} == {step}
    assert train(workers, TWO_EACH).restored == (step, "replica")
    assert [engines_built(each) for each in workers.group] == [2, 2, 1, 1]
