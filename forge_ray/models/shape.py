"""From a job's model settings to a whole architecture, and what it costs. Built-in models need no torch."""

import difflib
from dataclasses import asdict
from typing import Any

from forge_ray import runs
from forge_ray.config import Model
from forge_ray.errors import BadInput
from forge_ray.models import hf_config, hf_files
from forge_ray.models.hf_check import has_own_head
from forge_ray.models.layout import block_parameters
from forge_ray.models.own_source import OWN_CODE, with_source
from forge_ray.models.sizes import PRESETS, SIZE_FIELDS, Sizes, sizes_of
from forge_ray.storage import Folder, absolute

VOCABULARY_MULTIPLE = 64  # tensor cores want aligned rows
# No weight depends on these, so continued training may set its own, as for a longer context.
FREE_OF_WEIGHTS = ("rope_theta", "rope_factor", "norm_eps", "top_k")


def resolve_model(model: Model, data_vocab_size: int) -> Model:
    """Fill in every field. A resolved model resolves to itself, without its `init_from` or class file."""
    model = with_source(model)
    chosen = {name: value for name in SIZE_FIELDS if (value := getattr(model, name)) is not None}
    if len(chosen) < len(SIZE_FIELDS):
        if model.init_from:
            model = _inherit(model, model.init_from, chosen)
        else:
            model = model.model_copy(update=asdict(_from_preset(model.preset, chosen, data_vocab_size)))
    _check(sizes_of(model), data_vocab_size, model.init_from)
    return model


def is_run(init_from: str) -> bool:
    """Whether `init_from` is RUN or RUN@STEP, as opposed to a Hugging Face model."""
    folder = Folder(split_step(init_from)[0])
    return not folder.is_local or folder.exists("submissions")


def split_step(location: str) -> tuple[str, int | None]:
    run, _, step = location.rpartition("@")
    return (run, int(step)) if run and step.isdecimal() and len(step) < 20 else (location, None)


def is_custom(model: Model) -> bool:
    return bool(model.block or model.module)


def parameter_count(model: Model) -> int:
    if is_custom(model):
        from forge_ray.models.own_costs import counted_parameters

        return counted_parameters(model)
    sizes = sizes_of(model)
    tables = (1 if sizes.tie_embeddings else 2) * sizes.vocab_size * sizes.dim
    return tables + sizes.dim + sizes.n_layers * block_parameters(sizes)


def flops_per_token(model: Model, seq_len: int) -> int:
    """Forward and backward, by the PaLM convention: no lookup, no recomputation, unmasked attention."""
    if is_custom(model):
        from forge_ray.models.own_costs import counted_flops

        return counted_flops(model, seq_len)
    sizes = sizes_of(model)
    attention = 2 * (sizes.n_heads + sizes.n_kv_heads) * sizes.head_dim
    ffn = 3 * sizes.ffn_dim * (sizes.top_k if sizes.n_experts else 1) + sizes.n_experts
    matmul_parameters = sizes.dim * (sizes.n_layers * (attention + ffn) + sizes.vocab_size)
    return 6 * matmul_parameters + 12 * sizes.n_layers * sizes.n_heads * sizes.head_dim * seq_len


def _from_preset(preset: str, chosen: dict[str, Any], data_vocab_size: int) -> Sizes:
    if preset not in PRESETS:
        near = difflib.get_close_matches(preset, PRESETS, n=1)
        hint = f"Did you mean {near[0]}?" if near else f"Choose from {', '.join(PRESETS)}."
        raise BadInput(f"model.preset: there is no {preset!r}. {hint}")
    padded = -(-data_vocab_size // VOCABULARY_MULTIPLE) * VOCABULARY_MULTIPLE
    values = {"vocab_size": padded, **PRESETS[preset], **chosen}
    if "head_dim" not in values and values["dim"] % values["n_heads"]:
        raise BadInput(
            f"model.dim ({values['dim']}) is not a multiple of model.n_heads ({values['n_heads']}). "
            "Change one, or set model.head_dim."
        )
    return Sizes(**{"head_dim": values["dim"] // values["n_heads"], **values})


def _inherit(model: Model, origin: str, chosen: dict[str, Any]) -> Model:
    code = {}
    if is_run(origin):
        run, step = split_step(origin)
        parent = runs.latest_submission(Folder(run)).job().model
        if parent.vocab_size is None:
            raise BadInput(f"model.init_from: {run} watched a loop of your own, so it holds no model.")
        inherited = asdict(sizes_of(parent))
        origin = absolute(run) + ("" if step is None else f"@{step}")
        if not is_custom(model):
            code = parent.model_dump(include=OWN_CODE)
    elif is_custom(model):
        raise BadInput(
            "model.init_from: Hugging Face weights do not fit your own model.block or model.module."
        )
    else:
        origin = hf_files.pinned(origin)
        inherited = asdict(hf_config.read_sizes(origin))
        inherited["tie_embeddings"] = inherited["tie_embeddings"] and not has_own_head(origin)
    for name, value in chosen.items():
        if name not in FREE_OF_WEIGHTS and value != inherited[name]:
            raise BadInput(f"model.{name} is {value}, but {origin} has {inherited[name]}. Leave it unset.")
    return model.model_copy(update={**inherited, **chosen, **code, "init_from": origin})


def _check(sizes: Sizes, data_vocab_size: int, init_from: str | None) -> None:
    if sizes.vocab_size < data_vocab_size:
        fix = (
            f"Prepare the data with the tokenizer of {init_from}."
            if init_from
            else "Raise it or leave it unset."
        )
        raise BadInput(
            f"model.vocab_size ({sizes.vocab_size}) is smaller than the data's vocabulary "
            f"({data_vocab_size}). {fix}"
        )
    if sizes.n_heads % sizes.n_kv_heads:
        raise BadInput(
            f"model.n_heads ({sizes.n_heads}) is not a multiple of model.n_kv_heads ({sizes.n_kv_heads}). "
            "Change one."
        )
    if sizes.head_dim % 2:
        raise BadInput(
            f"model.head_dim ({sizes.head_dim}, by default dim / n_heads) must be even for rotary embeddings."
        )
    if sizes.n_experts and sizes.top_k > sizes.n_experts:
        raise BadInput(f"model.top_k ({sizes.top_k}) is above model.n_experts ({sizes.n_experts}). Lower it.")
    if sizes.n_experts and (sizes.dim % 8 or sizes.ffn_dim % 8):
        raise BadInput("With experts, model.dim and model.ffn_dim must be multiples of 8.")
