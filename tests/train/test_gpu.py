"""The engine on a CUDA device, against itself on the CPU. Needs no Ray."""

import time

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch._dynamo.utils import counters

from forge_ray.models.kernels.grouped_matmul import grouped_matmul
from forge_ray.train.engine import Engine, warm_up
from forge_ray.train.memory import device_bytes
from tests.support.copying import saved_beside_a_step
from tests.support.ranks import on_ranks, small_job, train, uneven_batch

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")]

STEPS = range(1, 11)
WIDE = {"dim": 256, "ffn_dim": 512}
KINDS = {
    "dense": {"model": WIDE},
    "masked": {"model": WIDE | {"qk_norm": True, "tie_embeddings": True}, "data": {"mask_documents": True}},
    "narrow-heads": {"model": WIDE | {"head_dim": 10}, "data": {"mask_documents": True}},
    "experts-muon": {"model": WIDE | {"n_experts": 4}, "optimizer": {"name": "muon"}},
}
TUNED = {"dtype": "bfloat16", "compile": True, "micro_batch": 3}


def job_of(kind, **train):
    settings = KINDS[kind]
    return small_job(**settings | {"data": {"seq_len": 128, **settings.get("data", {})}}, train=train)


def on_gpus(count, function, *args, **kwargs):
    return on_ranks(count, function, *args, backend="nccl", **kwargs)[0]


def device():
    return torch.device("cuda", torch.cuda.current_device())


def train_on_gpu(job, steps, start=None):
    return train(job, steps, start, device=device())


@pytest.mark.parametrize("gpus", [1, 2])
@pytest.mark.parametrize("kind", KINDS)
def test_float32_equals_the_cpu_and_the_tuned_path_is_near(kind, gpus):
    expected = on_ranks(1, train, job_of(kind), STEPS)[0].losses
    assert on_gpus(gpus, train_on_gpu, job_of(kind, micro_batch=3), STEPS).losses == pytest.approx(
        expected, abs=1e-3
    )
    assert on_gpus(gpus, train_on_gpu, job_of(kind, **TUNED), STEPS).losses == pytest.approx(
        expected, abs=0.05
    )


def test_fp8_stays_near_bf16():
    pytest.importorskip("torchao")
    if torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("this GPU has no fp8")
    plain, fp8 = (
        on_gpus(1, train_on_gpu, job_of("dense", **TUNED, fp8=on), range(1, 301)) for on in (False, True)
    )
    assert np.mean(fp8.losses[-50:]) == pytest.approx(np.mean(plain.losses[-50:]), rel=0.01)


def test_fp8_takes_any_number_of_tokens():
    pytest.importorskip("torchao")
    if torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("this GPU has no fp8")
    plain, fp8 = (
        on_gpus(
            1, train_on_gpu, small_job(model=WIDE, data={"seq_len": 21}, train=TUNED | {"fp8": on}), STEPS
        )
        for on in (False, True)
    )
    assert fp8.losses == pytest.approx(plain.losses, rel=0.01)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_an_expert_without_rows_has_no_gradient(dtype):
    x, weights = (
        torch.randn(shape, device="cuda", dtype=dtype, requires_grad=True)
        for shape in [(48, 64), (3, 32, 64)]
    )
    torch.full_like(weights, torch.nan)  # freed at once, for the gradient to reuse
    output = grouped_matmul(x, weights, torch.tensor([16, 16, 48], dtype=torch.int32, device="cuda"))
    output.backward(torch.ones_like(output))
    assert weights.grad.flatten(1).any(dim=1).tolist() == [True, False, True]


def test_a_non_finite_step_changes_nothing():
    job = job_of("experts-muon", dtype="bfloat16")
    state = on_gpus(1, train_on_gpu, job, [1]).state
    state["model/norm.weight"][0] = np.inf
    run = on_gpus(1, train_on_gpu, job, [2], state)
    assert run.results[0].skipped
    np.testing.assert_equal(run.state, state)


def test_a_copy_on_its_own_stream_holds_the_state_from_before_the_step():
    copied, before, after, _ = on_gpus(1, saved_beside_a_step, job_of("dense"), torch.device("cuda", 0))
    assert copied == before != after


def watched_steps(job):
    """Three steps that may not wait for the device, and what they used."""
    graphs = counters["stats"]["unique_graphs"]
    engine, batch = Engine(job, device(), 2), uneven_batch(job, 1, range(job.train.global_batch))
    engine.initialize()
    engine.step(1, batch).wait()
    torch.cuda.reset_peak_memory_stats()
    began = time.time()
    torch.cuda.set_sync_debug_mode("error")
    try:
        pending = [engine.step(step, batch) for step in (2, 3, 4)]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    dist.barrier()
    times = [began, *(each.wait().ended for each in pending), time.time()]
    engine.close()
    return times, torch.cuda.max_memory_allocated(), counters["stats"]["unique_graphs"] - graphs


def test_a_step_neither_waits_nor_compiles_and_fits_its_estimate():
    model = {"preset": "llama-1b", "dim": None, "ffn_dim": None, "n_layers": 2, "vocab_size": 128_256}
    job = small_job(model=model, data={"seq_len": 2048}, train=TUNED | {"global_batch": 5})
    on_ranks(1, warm_up, job, torch.device("cuda", 0), [3], backend=None)
    times, peak, new_graphs = on_gpus(1, watched_steps, job)
    assert times == sorted(times)
    assert new_graphs == 0
    assert device_bytes(job, 1, 3, "cuda") == pytest.approx(peak, rel=0.15)
