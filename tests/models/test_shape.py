import subprocess
import sys

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from forge_ray.config import Model
from forge_ray.errors import BadInput
from forge_ray.models.args import PRESETS, model_args
from forge_ray.models.build import build, fill_initial
from forge_ray.models.families import hf_tensors
from forge_ray.models.shape import flops_per_token, parameter_count, resolve_model
from tests.support.networks import whole


@pytest.mark.parametrize(
    ("preset", "vocabulary", "published"),
    [
        ("llama-1b", 128_256, 1_235_814_400),
        ("llama-3b", 128_256, 3_212_749_824),
        ("llama-8b", 128_256, 8_030_261_248),
        ("llama-135m", 49_152, 134_515_008),
    ],
)
def test_presets_have_the_published_parameter_counts(preset, vocabulary, published):
    assert parameter_count(resolve_model(Model(preset=preset), vocabulary)) == published


@pytest.mark.parametrize("preset", PRESETS)
def test_the_layout_and_the_count_describe_the_built_model(preset):
    model = resolve_model(Model(preset=preset), 50_257)
    parameters = dict(build(model).named_parameters())
    assert all(each.is_meta for each in parameters.values())
    assert parameter_count(model) == sum(each.numel() for each in parameters.values())
    assert {name: each.shape for name, each in parameters.items()} == {
        name: (sum(part.shape[0] for part in parts), *parts[0].shape[1:])
        for name, parts in hf_tensors(model_args(model)).items()
    }


def test_resolving_pads_the_vocabulary_and_is_idempotent():
    model = resolve_model(Model(preset="llama-1b", n_layers=2), 50_257)
    assert (model.vocab_size, model.n_layers, model.head_dim) == (50_304, 2, 64)
    assert resolve_model(model, 50_257) == model
    gone = model.model_copy(update={"init_from": "/no/longer/there"})
    assert resolve_model(gone, 50_257) == gone


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"preset": "lama-1b"}, "Did you mean llama-1b"),
        ({"vocab_size": 100}, r"model.vocab_size \(100\) is smaller"),
        ({"dim": 66}, "model.dim"),
        ({"n_kv_heads": 3}, "model.n_kv_heads"),
        ({"dim": 60}, "model.head_dim"),
        ({"n_experts": 2, "top_k": 3}, "model.top_k"),
        ({"n_experts": 2, "ffn_dim": 50}, "multiples of 8"),
    ],
)
def test_inconsistent_sizes_are_refused_by_name(settings, message):
    with pytest.raises(BadInput, match=message):
        resolve_model(Model(**settings), 257)


@pytest.mark.parametrize("settings", [{}, {"tie_embeddings": True}, {"head_dim": 32}, {"n_experts": 4}])
def test_the_flop_formula_agrees_with_torchs_counter(settings):
    model = resolve_model(Model(**settings), 257)
    network = whole(model, lambda targets: fill_initial(model, 0, targets))

    def grouped(a, b, *_, **__):  # torch has no formula for it
        return 2 * a.numel() * b[-1]

    counter = FlopCounterMode(display=False, custom_mapping={torch.ops.aten._grouped_mm: grouped})
    with sdpa_kernel(SDPBackend.MATH), counter:
        network(torch.randint(257, (2, 48))).sum().backward()
    assert counter.get_total_flops() == 2 * 48 * flops_per_token(model, 48)


def test_flops_match_a_count_by_hand_tied_or_not():
    block = 2 * 64 * 64 + 2 * 64 * 32 + 3 * 64 * 192
    by_hand = 6 * (2 * block + 320 * 64) + 12 * 2 * 64 * 128
    for tied in (False, True):
        assert flops_per_token(resolve_model(Model(tie_embeddings=tied), 257), 128) == by_hand


def test_planning_a_built_in_model_imports_no_torch():
    code = (
        "import sys; from forge_ray.config import Job; from forge_ray.train import layout;"
        "import forge_ray.commands.planning.init_from, forge_ray.train.optimizers.schedule;"
        "from forge_ray.models.shape import resolve_model;"
        "job = Job(model=resolve_model(Job().model, 257));"
        "layout.choose_layout(job, [layout.WorkerSpec('node', 'cuda', 2**30)]);"
        "sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
