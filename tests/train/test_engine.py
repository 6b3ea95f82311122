"""The first promise: the same run on any number of workers."""

import contextlib
import gc
import math
import weakref
from functools import cache

import numpy as np
import pytest

from forge_ray.train.engine import Engine
from forge_ray.train.optimizers.schedule import learning_rate
from tests.support.networks import to_transformers
from tests.support.ranks import CPU, on_ranks, small_job, train, uneven_batch
from tests.support.reference import transformers_steps

STEPS = range(1, 31)
KINDS = {
    "dense": {},
    "tied": {"model": {"tie_embeddings": True, "qk_norm": True}, "train": {"z_loss": 1e-2}},
    # With this seed no token comes so near a tie between two experts that rounding would reroute it.
    "experts": {"model": {"n_experts": 4}, "run": {"seed": 1}},
    "muon": {"model": {"n_experts": 2, "n_layers": 3}, "optimizer": {"name": "muon"}},
}


def job_of(kind, eval=None, **train):
    settings = KINDS[kind] | {"train": KINDS[kind].get("train", {}) | train}
    return small_job(**settings, eval=eval or {})


@cache
def alone(kind):
    return on_ranks(1, train, job_of(kind), STEPS)[0]


def weights_of(state):
    return {name.removeprefix("model/"): value for name, value in state.items() if name.startswith("model/")}


@pytest.mark.parametrize("kind", ["dense", "tied"])
def test_losses_equal_a_plain_loop_on_transformers(kind):
    job = job_of(kind)
    theirs = transformers_steps(job, (uneven_batch(job, step, range(8)) for step in STEPS))
    for ours, (loss, norm) in zip(alone(kind).results, theirs, strict=True):
        assert ours.loss == pytest.approx(loss, abs=1e-5)
        assert ours.grad_norm == pytest.approx(norm, rel=1e-4)
    assert alone(kind).losses[-1] < alone(kind).losses[0] - 0.5


@pytest.mark.parametrize("kind", ["dense", "experts", "muon"])
@pytest.mark.parametrize(
    ("workers", "settings"), [(2, {"micro_batch": 3}), (3, {"micro_batch": 2, "reshard": True})]
)
def test_losses_do_not_depend_on_workers_or_micro_batches(kind, workers, settings):
    run = on_ranks(workers, train, job_of(kind, **settings), STEPS)[0]
    print(f"largest difference: {np.abs(np.subtract(run.losses, alone(kind).losses)).max():.1e}")
    assert run.losses == pytest.approx(alone(kind).losses, abs=1e-5)
    assert run.results[-1].extra == pytest.approx(alone(kind).results[-1].extra, abs=1e-4)


@pytest.mark.parametrize("kind", ["tied", "muon"])
def test_a_run_goes_on_through_regroups_that_change_ranks_and_their_number(kind):
    losses, state = [], None
    for processes, steps in (([0, 1, 2], STEPS[:8]), ([2, 0, 1], STEPS[8:16]), ([1, 2], STEPS[16:])):
        run = on_ranks(processes, train, job_of(kind), steps, state)[0]
        losses, state = losses + run.losses, run.state
    assert losses == pytest.approx(alone(kind).losses, abs=1e-5)


def test_ranks_without_rows_count_for_nothing():
    job = job_of("experts", global_batch=2, micro_batch=1)
    one, three = on_ranks(1, train, job, STEPS[:4])[0], on_ranks(3, train, job, STEPS[:4])
    assert three[2].losses == pytest.approx(one.losses, abs=1e-5)
    idle = three[2].results[0]
    assert (idle.tokens, idle.loss_tokens, idle.compute_sec) == (0, 0, None)
    assert math.isnan(idle.local_loss)


def test_a_steps_figures_add_up_over_ranks():
    job = job_of("dense", micro_batch=1)
    results = [run.results[0] for run in on_ranks(3, train, job, [1, 2])]
    first = results[0]
    assert [each.tokens for each in results] == [72, 72, 48]
    assert first.source_tokens == [24 + 20 + 16 + 12, 22 + 18 + 14 + 10]
    total = sum(each.local_loss * each.loss_tokens for each in results)
    assert total == pytest.approx(sum(first.source_loss_sums)) == first.loss * sum(first.source_tokens)
    assert all(each.compute_sec > 0 and each.lr == learning_rate(job, 1) for each in results)


def test_initial_weights_are_the_same_on_any_workers_and_differ_by_layer_and_seed():
    one, three = (on_ranks(workers, train, job_of("dense"), [])[0].state for workers in (1, 3))
    np.testing.assert_equal(one, three)
    name = "model/blocks.0.attention.qkv.weight"
    assert not np.array_equal(one[name], one[name.replace("0", "1")])
    assert not np.array_equal(one[name], on_ranks(1, train, small_job(run={"seed": 1}), [])[0].state[name])


def test_hugging_face_weights_load_shard_by_shard(tmp_path):
    weights = weights_of(alone("experts").state)
    to_transformers(job_of("experts").model, weights, tmp_path)
    loaded = on_ranks(3, train, small_job(model={"init_from": str(tmp_path)}), [])[0]
    np.testing.assert_equal(weights_of(loaded.state), weights)


@pytest.mark.parametrize("kind", ["dense", "muon"])
def test_a_non_finite_step_changes_nothing_on_any_rank(kind):
    job, state = job_of(kind), {name: value.copy() for name, value in alone(kind).state.items()}
    batch = uneven_batch(job, 1, range(8))
    only_on_rank_one = np.setdiff1d(batch.inputs[4:], batch.inputs[:4])[0]
    state["model/embedding.weight"][only_on_rank_one] = np.inf
    runs = on_ranks(2, train, job, [1], state)
    assert [run.results[0].skipped for run in runs] == [True, True]
    np.testing.assert_equal(runs[0].state, state)


def test_evaluation_is_the_same_on_any_workers_and_leaves_training_alone():
    settings = {"every_steps": 2, "sequences": 10}
    one = on_ranks(1, train, job_of("experts", settings), STEPS[:5])[0]
    three = on_ranks(3, train, job_of("experts", settings, micro_batch=1), STEPS[:5])[0]
    assert one.losses == alone("experts").losses[:5]
    assert three.evaluations[1] == pytest.approx(one.evaluations[1], rel=1e-6)
    metrics = one.evaluations[1]
    assert metrics["eval/loss"] == metrics["eval/loss/text"] < one.evaluations[0]["eval/loss"]
    assert metrics["eval/perplexity"] == pytest.approx(math.exp(metrics["eval/loss"]))


@pytest.mark.parametrize("kind", ["dense", "experts"])
def test_recomputing_changes_nothing_and_bf16_little(kind):
    exact = alone(kind).losses[:6]
    assert on_ranks(1, train, job_of(kind, activation_checkpointing=True), STEPS[:6])[0].losses == exact
    rounded = on_ranks(2, train, job_of(kind, dtype="bfloat16", micro_batch=2), STEPS[:6])[0]
    assert rounded.losses == pytest.approx(exact, abs=0.01)
    assert all(value.dtype == np.float32 for value in rounded.state.values())


def test_emulated_fp8_stays_near_bf16():
    pytest.importorskip("torchao")
    plain, fp8 = (
        on_ranks(1, train, job_of("dense", dtype="bfloat16", fp8=on), STEPS[:10])[0] for on in (False, True)
    )
    assert fp8.losses != plain.losses
    assert fp8.losses == pytest.approx(plain.losses, rel=0.01)
    assert fp8.state.keys() == plain.state.keys()


def tensors_left_after_an_aborted_step(job):
    def abort(*_):
        raise ConnectionError

    engine = Engine(job, CPU, 2)
    engine.initialize()
    storages = [weakref.ref(shard.local.untyped_storage()) for shard in engine.state().tensors.values()]
    engine.fsdp_modules[-1].register_forward_hook(abort)
    gc.disable()
    with contextlib.suppress(ConnectionError):
        engine.step(1, uneven_batch(job, 1, range(8)))
    engine.close()
    gc.enable()
    return sum(storage() is not None for storage in storages)


def test_close_frees_the_model_after_an_aborted_step():
    assert on_ranks(1, tensors_left_after_an_aborted_step, job_of("dense")) == [0]
