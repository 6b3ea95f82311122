"""The schedule, the loss and Muon, each against a plain statement of it."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from forge_ray.checkpoint.state import Shard
from forge_ray.config import Cluster, Job, Optimizer, Train
from forge_ray.data.batch import IGNORE
from forge_ray.models import moe
from forge_ray.models.build import fill_initial
from forge_ray.profiling.timer import Stopwatch
from forge_ray.train import memory
from forge_ray.train.layout import accumulation_steps, fewest_rows
from forge_ray.train.loss import LossModule
from forge_ray.train.optimizers.muon import Muon
from forge_ray.train.optimizers.schedule import learning_rate
from tests.support.networks import whole
from tests.support.ranks import CPU, on_ranks, small_job


def rates(steps, **optimizer):
    job = Job(train=Train(steps=steps), optimizer=Optimizer(lr=1, **optimizer))
    return [learning_rate(job, step) for step in range(1, steps + 1)]


@settings(derandomize=True, deadline=None)
@given(st.sampled_from(["wsd", "cosine", "linear"]), st.integers(1, 60), st.integers(0, 70), st.floats(0, 1))
def test_a_schedule_rises_to_its_peak_and_then_never_rises(schedule, steps, warmup, share):
    values = rates(steps, schedule=schedule, warmup_steps=warmup, decay_share=share)
    assert all(0 < value <= 1 for value in values)
    assert values[:warmup] == sorted(values[:warmup])
    assert values[warmup:] == sorted(values[warmup:], reverse=True)
    assert warmup > steps or max(values) == 1


def test_the_schedules_have_their_shapes():
    plain = {"warmup_steps": 2, "final_lr_share": 0.2}
    assert rates(6, schedule="linear", **plain) == pytest.approx([0.5, 1, 0.8, 0.6, 0.4, 0.2])
    assert rates(5, schedule="cosine", **plain) == pytest.approx([0.5, 1, 0.8, 0.4, 0.2])
    assert rates(10, **plain) == pytest.approx([0.5, *[1] * 7, 0.6, 0.2])
    assert rates(5, decay_share=0, **plain) == [0.5, 1, 1, 1, 1]
    assert rates(100)[:80] == rates(1000)[:80]


def test_the_chunked_loss_has_the_gradients_of_the_plain_one(monkeypatch):
    monkeypatch.setitem(memory.LOGITS_PER_CHUNK, "cpu", 1)
    job = small_job(model={"n_experts": 4, "tie_embeddings": True}, train={"z_loss": 0.1})
    network = whole(job.model, lambda targets: fill_initial(job.model, 0, targets))
    inputs, targets = torch.randint(257, (2, 3, 200), generator=torch.manual_seed(0))
    targets[0, :150] = IGNORE
    output = LossModule(network, job, torch.float32, Stopwatch(CPU))(inputs, targets, None)

    counted, (features, routing) = targets != IGNORE, network.features(inputs)
    logits = (features @ network.head_weight.T)[counted]
    loss = F.cross_entropy(logits, targets[counted], reduction="sum")
    auxiliary = 0.01 * routing[..., moe.BALANCE_LOSS] + 0.001 * routing[..., moe.Z_LOSS]
    objective = loss + 0.1 * logits.logsumexp(-1).square().sum() + auxiliary.mean(1) @ counted.sum(1).float()
    assert output.row_losses.sum().item() == pytest.approx(loss.item())
    ours, plain = (
        torch.autograd.grad(each / 450, network.parameters()) for each in (output.objective, objective)
    )
    torch.testing.assert_close(ours, plain, atol=1e-5, rtol=1e-4)


def test_routing_statistics_tell_even_from_collapsed():
    job = small_job(model={"n_experts": 4, "top_k": 1})
    experts = whole(job.model, lambda targets: fill_initial(job.model, 0, targets)).blocks[0].ffn
    experts.router.weight.data = 50 * torch.eye(4, 32)
    even, collapsed = experts(torch.eye(32)[torch.tensor([[0, 1, 2, 3], [2, 2, 2, 2]])])[1].tolist()
    assert even == pytest.approx([1, 2500, 0.25, 0.25, 0.25, 0.25])
    assert collapsed == pytest.approx([4, 2500, 0, 0, 1, 0])


def distance_from_torchs_muon():
    torch.manual_seed(0)
    start, parts = torch.randn(80, 24) / 50, (48, 16, 16)
    ours = start.clone()
    muon = Muon({"w": Shard(ours, (80, 24))}, {"w": parts}, dist.group.WORLD, torch.float32)
    theirs = [torch.nn.Parameter(part.clone()) for part in start.split(parts)]
    reference = torch.optim.Muon(theirs, lr=0.01, weight_decay=2.0, adjust_lr_fn="match_rms_adamw")
    for gradient in torch.randn(4, 80, 24):
        muon.step({"w": 3 * gradient}, torch.tensor(3.0), torch.tensor(False), 0.01, 2.0)
        for parameter, part in zip(theirs, gradient.split(parts), strict=True):
            parameter.grad = part.clone()
        reference.step()
    return float((ours - torch.cat(theirs).detach()).norm() / (ours - start).norm())


def test_muon_moves_each_part_as_torchs_muon_does():
    assert on_ranks(1, distance_from_torchs_muon)[0] < 0.03  # torch's iterates in bf16


@settings(derandomize=True, deadline=None)
@given(st.integers(1, 70), st.integers(1, 20), st.none() | st.integers(1, 12))
def test_no_micro_batch_has_fewer_rows_than_the_warm_up_expects(rows, workers, micro_batch):
    job = Job(train=Train(global_batch=rows, micro_batch=micro_batch), cluster=Cluster(max_workers=workers))
    for world_size in range(1, job.most_workers + 1):
        fewest = rows // world_size // accumulation_steps(rows, world_size, micro_batch)
        assert max(fewest, 1) >= fewest_rows(job)
