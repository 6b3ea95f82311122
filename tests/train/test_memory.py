import pytest

from benchmarks.scaling import simulate
from forge_ray.config import Data, Job, Model, Train
from forge_ray.models.shape import resolve_model
from forge_ray.train.memory import USABLE_SHARE, choose_micro_batch, device_bytes
from tests.support.ranks import on_ranks

GIB = 2**30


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
        ("llama-8b", 16, {"micro_batch": 8, "sharding": "hybrid", "activation_checkpointing": True}),
        ("moe-small", 2, {"micro_batch": 8}),
    ],
)
def test_the_estimate_is_near_torchs_memory_tracker(preset, world_size, settings):
    simulated(preset, world_size, **settings)


def test_the_micro_batch_is_the_largest_even_one_that_fits():
    job = job_of("llama-1b", global_batch=24)
    room_for_ten = int(device_bytes(job, 1, 10, "cuda") / USABLE_SHARE) + 1
    assert choose_micro_batch(job, 1, "cuda", room_for_ten) == 8
    assert choose_micro_batch(job, 4, "cuda", 80 * GIB) == 6
    assert choose_micro_batch(job, 1, "cpu", 800 * GIB) == 2
    assert choose_micro_batch(job, 1, "cuda", GIB) == 1
    assert choose_micro_batch(job_of("llama-1b", micro_batch=5), 1, "cuda", GIB) == 5
