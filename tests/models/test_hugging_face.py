import json

import pytest
import torch
import torch.nn.functional as F
from huggingface_hub import try_to_load_from_cache
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from forge_ray.commands.planning.init_from import check_tokenizer, pin_init_from
from forge_ray.config import Model
from forge_ray.data.vocabulary import bytes_tokenizer
from forge_ray.errors import BadInput
from forge_ray.models import families
from forge_ray.models.args import PRESETS, model_args
from forge_ray.models.hf import weights as hf_weights
from forge_ray.models.hf.config import config_json
from forge_ray.models.shape import resolve_model
from tests.support.networks import from_hugging_face, to_transformers, whole
from tests.support.servers import missing

SMOL = "HuggingFaceTB/SmolLM2-135M"
SCALED_DOWN = {"dim": 64, "n_layers": 2, "n_heads": 4, "n_kv_heads": 2, "ffn_dim": 48}
VARIANTS = [{"preset": name} for name in PRESETS] + [{"n_experts": 4, "top_k": 3}, {"head_dim": 32}]


def scrambled(model):
    """Large weights, and norms that differ, so that a swapped or permuted tensor changes the logits."""
    torch.manual_seed(0)
    return whole(model, lambda targets: [each.normal_(each.ndim == 1, 0.15) for _, each in targets.values()])


@pytest.fixture
def saved(tmp_path):
    model = resolve_model(Model(), 257)
    to_transformers(model, dict(scrambled(model).named_parameters()), tmp_path)
    return tmp_path


@pytest.mark.parametrize("variant", VARIANTS, ids=str)
@torch.no_grad()
def test_every_architecture_round_trips_through_transformers(variant, tmp_path, monkeypatch):
    monkeypatch.setattr(hf_weights, "FILE_BYTES", 150_000)
    model = resolve_model(Model(**SCALED_DOWN, **variant), 257)
    ours, tokens = scrambled(model), torch.randint(257, (1, 600))
    theirs = to_transformers(model, dict(ours.named_parameters()), tmp_path / "out")
    assert (tmp_path / "out" / hf_weights.INDEX_FILE).exists()
    torch.testing.assert_close(ours(tokens), theirs(tokens).logits, atol=2e-4, rtol=0)

    theirs.save_pretrained(tmp_path / "back", max_shard_size="100KB")
    back = resolve_model(Model(init_from=str(tmp_path / "back")), 257)
    assert model_args(back) == model_args(model)
    torch.testing.assert_close(from_hugging_face(back).state_dict(), ours.state_dict(), atol=0, rtol=0)


@torch.no_grad()
def test_smollm2_gives_transformers_logits_and_loss():
    if not try_to_load_from_cache(SMOL, "model.safetensors"):
        missing(f"{SMOL} is not in the Hugging Face cache")
    theirs = AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32, local_files_only=True)
    with open(json.decoder.__file__) as file:  # noqa: PTH123
        tokens = AutoTokenizer.from_pretrained(SMOL, local_files_only=True)(file.read(), return_tensors="pt")
    tokens = tokens.input_ids[:, :2048]
    assert tokens.shape == (1, 2048)
    expected = theirs(tokens, labels=tokens)
    logits = from_hugging_face(resolve_model(Model(init_from=SMOL), 49_152))(tokens)
    gap = float((logits - expected.logits).abs().max())
    loss_gap = abs(float(F.cross_entropy(logits[0, :-1], tokens[0, 1:]) - expected.loss))
    print(f"logits differ by {gap:.1e}, the loss by {loss_gap:.1e}")
    assert gap < 1e-3
    assert loss_gap < 1e-4
    with pytest.raises(BadInput, match=f"--tokenizer {SMOL}"):
        check_tokenizer(Model(init_from=SMOL), bytes_tokenizer())


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"model_type": "gpt2"}, "model_type='gpt2'"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"attention_bias": True}, "attention_bias=True"),
        ({"hidden_act": "gelu"}, "hidden_act='gelu'"),
        ({"sliding_window": 128}, "sliding_window=128"),
        ({"rope_scaling": {"type": "yarn", "factor": 2}}, "rope_type='yarn'"),
        (
            {"rope_parameters": {"rope_type": "default", "partial_rotary_factor": 0.5}},
            "partial_rotary_factor",
        ),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(change, named, tmp_path):
    config = config_json(model_args(resolve_model(Model(), 257)), 128)
    (tmp_path / "config.json").write_text(json.dumps(config | change))
    with pytest.raises(BadInput, match=named):
        resolve_model(Model(init_from=str(tmp_path)), 257)


def test_one_spec_adds_a_family_in_both_directions(saved):
    spec = families.Family("new", "NewForCausalLM", families.Layers(), config_keys={"ffn_dim": ("width",)})
    config = {"model_type": "new", "architectures": ["NewForCausalLM"], "width": 192}
    edit(saved, config | {"intermediate_size": None})
    with pytest.raises(BadInput, match="model_type='new'"):
        checked(saved)
    families.FAMILIES.append(spec)
    try:
        args = model_args(checked(saved))
        assert config.items() <= config_json(args, 128, "new").items()
        assert config_json(args, 128)["model_type"] == "llama"
    finally:
        families.FAMILIES.remove(spec)


def test_a_size_that_contradicts_the_weights_is_refused_but_rope_may_change(saved):
    with pytest.raises(BadInput, match=r"model\.dim is 128"):
        resolve_model(Model(init_from=str(saved), dim=128), 257)
    assert resolve_model(Model(init_from=str(saved), rope_theta=1e6), 257).rope_theta == 1e6


def checked(origin, **settings):
    return pin_init_from(resolve_model(Model(init_from=str(origin), **settings), 257))


def edit(folder, config=(), tensors=()):
    """A tensor given as None is left out."""
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | dict(config)))
    edited = load_file(folder / "model.safetensors") | dict(tensors)
    save_file({name: each.clone() for name, each in edited.items() if each is not None}, folder / "edited")
    (folder / "edited").replace(folder / "model.safetensors")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"config": {"num_hidden_layers": 3}}, r"no tensor model\.layers\.2"),
        ({"config": {"num_hidden_layers": 1}}, r"has the tensor model\.layers\.1"),
        ({"config": {"num_hidden_layers": 10**9}}, "at most 1,024"),
        ({"config": {"intermediate_size": 64}}, "has shape"),
        ({"config": {"num_attention_heads": 0}}, "n_heads"),
        ({"config": {"vocab_size": "many"}}, "vocab_size"),
        ({"config": {"vocab_size": None}}, "has null"),
        ({"tensors": {"lm_head.weight": None}}, "no tensor lm_head"),
        ({"tensors": {"model.layers.0.self_attn.q_proj.bias": torch.ones(64)}}, r"q_proj\.bias"),
        ({"tensors": {"model.norm.weight": torch.ones(64, dtype=torch.int8)}}, "is I8"),
    ],
)
def test_weights_that_are_not_what_the_config_says_are_refused_on_the_driver(saved, change, message):
    edit(saved, **change)
    with pytest.raises(BadInput, match=message):
        checked(saved)


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "tokenizer.json"])
@pytest.mark.parametrize(
    ("content", "message"),
    [(b"version https://git-lfs.github.com/spec/v1\nsize 9\n", "Git LFS pointer"), (b"[1", "damaged")],
)
def test_a_pointer_or_a_damaged_file_is_named(saved, name, content, message):
    (saved / name).write_bytes(content)
    with pytest.raises(BadInput, match=f"{name} is .*{message}"):
        check_tokenizer(checked(saved), bytes_tokenizer())


def test_missing_weights_are_refused(saved):
    (saved / "model.safetensors").unlink()
    with pytest.raises(BadInput, match=r"has no model\.safetensors"):
        checked(saved)
    with pytest.raises(BadInput, match="not a folder or a run"):
        checked(saved / "absent")


def test_a_head_that_differs_is_kept_though_the_config_says_tied(saved):
    edit(saved, {"tie_word_embeddings": True})
    tensors, model = load_file(saved / "model.safetensors"), checked(saved)
    assert torch.equal(from_hugging_face(model).head_weight, tensors["lm_head.weight"])
    with pytest.raises(BadInput, match="tie_embeddings"):
        checked(saved, tie_embeddings=True)
    with pytest.raises(BadInput, match="differs from its embeddings"):
        pin_init_from(model.model_copy(update={"tie_embeddings": True}))
    edit(saved, tensors={"lm_head.weight": tensors["model.embed_tokens.weight"]})
    assert checked(saved).tie_embeddings


def test_a_cached_hub_model_in_several_files_loads_offline_at_the_revision_that_was_resolved(
    tmp_path, monkeypatch
):
    repository, revision = tmp_path / "models--team--model", "0" * 40
    for folder in ("refs", "snapshots"):
        (repository / folder).mkdir(parents=True)
    (repository / "refs/main").write_text(revision)
    monkeypatch.setattr(hf_weights, "FILE_BYTES", 150_000)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    model = resolve_model(Model(), 257)
    ours = scrambled(model)
    to_transformers(model, dict(ours.named_parameters()), repository / "snapshots" / revision)
    resolved = checked("team/model")
    assert resolved.init_from == f"team/model@{revision}"
    (repository / "refs/main").write_text("1" * 40)
    loaded = from_hugging_face(resolved)
    torch.testing.assert_close(loaded.state_dict(), ours.state_dict(), atol=0, rtol=0)
