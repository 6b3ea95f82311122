"""What crosses between replicas: the sums of gradients, and copies of the state."""

import itertools
import random
import threading
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from forge_ray.elastic.worker import peer_copy
from forge_ray.elastic.worker.process_group import LinkError, Links, ProcessGroup
from forge_ray.train import exchange, parallelize
from forge_ray.train.engine import Engine
from tests.support.ranks import CPU, on_ranks, small_job, uneven_batch
from tests.support.saved_state import same, sharded

RANKS = 5
SEEDS = range(25)


def links():
    return Links(dist.group.WORLD._get_backend(CPU), ProcessGroup(CPU, None), CPU)


def cut(ranks, choices, fewest=1):
    bounds = sorted(choices.sample(range(1, len(ranks)), choices.randint(fewest - 1, len(ranks) - 1)))
    return [ranks[a:b] for a, b in itertools.pairwise([0, *bounds, len(ranks)])]


def some_shapes(choices):
    """Few rows, so that shards are uneven or empty."""
    widths = [(), (3,), (2, 5), (300,)]
    return {f"w{at}": (choices.randint(1, 9), *choices.choice(widths)) for at in range(choices.randint(1, 6))}


def drawn(shapes, seed):
    generator = torch.Generator().manual_seed(seed)
    return {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}


def shard_of(tensors, replicas):
    own = next(ranks for ranks in replicas if dist.get_rank() in ranks)
    return sharded(tensors, own.index(dist.get_rank()), len(own))


def exchange_case(seed):
    choices = random.Random(seed)
    return cut(range(RANKS), choices, fewest=2), some_shapes(choices), choices.choice([512, 2**20])


def exchanged(dtype):
    results = []
    for seed in SEEDS:
        replicas, shapes, round_bytes = exchange_case(seed)
        first = next(ranks.start for ranks in replicas if dist.get_rank() in ranks)
        state, before = (shard_of(drawn(shapes, first), replicas) for _ in range(2))
        gradients = {name: shard.local for name, shard in state.tensors.items()}
        summer = exchange.Exchange(links(), replicas, shapes, dtype)
        with mock.patch.object(exchange, "ROUND_BYTES", round_bytes):
            squares = float(summer.sum(gradients))
        is_untouched = same(state, before)
        summer.write_sums(gradients)
        results.append(({name: each.numpy() for name, each in gradients.items()}, squares, is_untouched))
    return results


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_any_replicas_end_with_the_same_bits_of_the_right_sum(dtype):
    for seed, results in zip(SEEDS, zip(*on_ranks(RANKS, exchanged, dtype), strict=True), strict=True):
        replicas, shapes, _ = exchange_case(seed)
        shards, squares, untouched = zip(*results, strict=True)
        parts = [drawn(shapes, ranks.start) for ranks in replicas]
        sums = {name: sum(part[name].to(dtype).float() for part in parts) for name in shapes}
        for name, expected in sums.items():
            first, *others = (
                torch.cat([torch.from_numpy(shards[rank][name]) for rank in ranks]) for ranks in replicas
            )
            assert all(torch.equal(first, other) for other in others)
            torch.testing.assert_close(first.to(dtype), expected.to(dtype))
        assert sum(squares) == pytest.approx(sum(float(each.square().sum()) for each in sums.values()), 1e-5)
        assert all(untouched)


def bytes_sent_in_a_step(job, replicas):
    """Each rank stands for a whole replica here: its engine has a group of one."""
    between, rank = links(), dist.get_rank()
    alone = [dist.new_group([each]) for each in range(len(replicas))][rank]
    with mock.patch.object(parallelize, "make_mesh", lambda _: DeviceMesh.from_group(alone, "cpu")):
        engine = Engine(job, CPU, 2)
    engine.initialize()
    summer = exchange.Exchange(between, replicas, engine.optimizer.shapes, engine.dtype)
    sent = []
    for micro_batches in (1, 16):
        engine.accumulate(1, range(16), uneven_batch(job, 1, range(16)), micro_batches)
        engine.reduce(summer)
        sent.append(engine.pending(1).wait().sent_bytes)
        engine.update(1, summer)
    return sent, sum(each.local.numel() for each in engine.weights.values())


@pytest.mark.parametrize(("dtype", "itemsize"), [("float32", 4), ("bfloat16", 2)])
def test_a_step_sends_one_all_reduce_whatever_the_micro_batches(dtype, itemsize):
    job = small_job(train={"dtype": dtype, "global_batch": 16})
    for (one, many), parameters in on_ranks(
        3, bytes_sent_in_a_step, job, [range(at, at + 1) for at in range(3)]
    ):
        assert 1 <= one / (2 * 2 / 3 * parameters * itemsize) <= 1.1
        assert many == one


def copied():
    """Sources and targets overlap where a replica changes its size."""
    results, rank = [], dist.get_rank()
    for seed in SEEDS:
        choices = random.Random(seed)
        tensors = drawn(some_shapes(choices) | {"count": (), "empty": (3, 0)}, seed)
        zeros = {name: torch.zeros_like(each) for name, each in tensors.items()}
        holders = cut(choices.sample(range(RANKS), RANKS), choices)
        sources = holders[: choices.randint(1, len(holders))]
        replicas = cut(range(RANKS), choices)
        targets = choices.sample(replicas, choices.randint(1, len(replicas)))
        given = shard_of(tensors, sources) if any(rank in each for each in sources) else None
        wanted = shard_of(zeros, replicas)
        with mock.patch.object(peer_copy, "BATCH_BYTES", choices.choice([1, 200, 2**20])):
            peer_copy.copy_state(links(), sources, given, targets, wanted)
        is_target = any(rank in each for each in targets)
        results.append(same(wanted, shard_of(tensors if is_target else zeros, replicas)))
    return results


def test_the_state_reaches_any_targets_from_any_sources():
    assert on_ranks(RANKS, copied) == [[True] * len(SEEDS)] * RANKS


@pytest.mark.parametrize(
    "call", [lambda links, x: links.transfer([(1, x)], []), lambda links, x: links.all_reduce(x)]
)
def test_an_abort_frees_a_rank_whose_operation_gloo_has_forgotten(call):
    """The backend is faked, since the real one forgets only in a narrow race."""
    group, backend, test_ends = ProcessGroup(CPU, None), mock.Mock(), threading.Event()
    work = mock.Mock(wait=lambda _: (group.aborted.set(), test_ends.wait()))
    backend.send.return_value = backend.allreduce.return_value = work
    with pytest.raises(LinkError):
        call(Links(backend, group, CPU), torch.ones(1))
    test_ends.set()
