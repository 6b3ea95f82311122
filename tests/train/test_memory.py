import pytest

from benchmarks.scaling import simulate
from forge_ray.config import Data, Job, Model, Train
from forge_ray.models.shape import parameter_count, resolve_model
from forge_ray.train.memory import (
    EXCHANGE_SCRATCH_BYTES,
    device_bytes,
    snapshot_bytes,
    staging_bytes,
    state_bytes,
)
from tests.support.ranks import on_ranks


def job_of(preset, n_layers=None, seq_len=2048, **train):
    model = resolve_model(Model(preset=preset, n_layers=n_layers), 128_256)
    return Job(model=model, data=Data(seq_len=seq_len), train=Train(**train))


def simulated(preset, world_size, micro_batch=1, accumulation_steps=1, **train):
    train |= {"global_batch": world_size * micro_batch * accumulation_steps, "micro_batch": micro_batch}
    job = job_of(preset, 2, dtype="bfloat16", compile=False, **train)
    figures = on_ranks(1, simulate, job, world_size, backend=None)[0]
    assert figures.estimated_bytes == pytest.approx(figures.peak_bytes, rel=0.15)
    return figures


def test_memory_falls_with_ranks_and_our_work_does_not_grow():
    few, many = simulated("llama-8b", 8), simulated("llama-8b", 1024)
    assert many.peak_bytes < few.peak_bytes
    assert 0 < many.step_calls <= few.step_calls
    assert 0 < many.build_calls <= few.build_calls


@pytest.mark.parametrize(
    ("preset", "world_size", "settings"),
    [
        ("llama-1b", 1, {"micro_batch": 8, "accumulation_steps": 2}),
        ("llama-8b", 8, {"micro_batch": 8, "activation_checkpointing": True}),
        ("moe-small", 2, {"micro_batch": 8}),
    ],
)
def test_the_estimate_is_near_torchs_memory_tracker(preset, world_size, settings):
    simulated(preset, world_size, **settings)


def test_the_exchange_counts_only_where_it_needs_more_than_the_activations_did():
    short, long = (job_of("llama-8b", seq_len=each) for each in (16, 8192))
    assert device_bytes(long, 2, 4, "cuda", exchanges=True) == device_bytes(long, 2, 4, "cuda")
    with_buffer = (12 + 4 + 2) * parameter_count(short.model) // 2 + EXCHANGE_SCRATCH_BYTES
    assert (
        device_bytes(short, 2, 4, "cuda") < device_bytes(short, 2, 4, "cuda", exchanges=True) == with_buffer
    )


def test_replicas_need_no_snapshots_and_share_a_checkpoint():
    job = job_of("llama-1b")
    state = state_bytes(job)
    assert (staging_bytes(job, 1, 1), snapshot_bytes(job, 1, 1, 1)) == (2 * state, 2 * state)
    assert (staging_bytes(job, 1, 4), snapshot_bytes(job, 1, 4, 4)) == (state // 4, 0)
    assert staging_bytes(job, 8, 4) == state // 8
