"""From a job's model settings to a whole architecture, and what it costs. Built-in models need no torch."""

import difflib
from dataclasses import asdict
from typing import Any

from forge_ray import runs
from forge_ray.config import Model
from forge_ray.errors import BadInput
from forge_ray.models.args import ARG_FIELDS, PRESETS, ModelArgs, model_args
from forge_ray.models.custom.source import CUSTOM_CODE_FIELDS, with_source
from forge_ray.models.families import block_parameters
from forge_ray.models.hf import config as hf_config
from forge_ray.models.hf import files as hf_files
from forge_ray.models.hf.check import has_own_head
from forge_ray.storage import Folder, absolute

VOCABULARY_MULTIPLE = 64  # tensor cores want aligned rows
# No weight depends on these, so continued training may set its own, as for a longer context.
WEIGHT_INDEPENDENT_ARGS = ("rope_theta", "rope_factor", "norm_eps", "top_k")


def resolve_model(model: Model, data_vocab_size: int) -> Model:
    """Fill in every field. A resolved model resolves to itself, without its `init_from` or class file."""
    model = with_source(model)
    chosen = {name: value for name in ARG_FIELDS if (value := getattr(model, name)) is not None}
    if len(chosen) < len(ARG_FIELDS):
        if model.init_from:
            model = _inherit(model, model.init_from, chosen)
        else:
            model = model.model_copy(update=asdict(_from_preset(model.preset, chosen, data_vocab_size)))
    _check(model_args(model), data_vocab_size, model.init_from)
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
        from forge_ray.models.custom.costs import counted_parameters

        return counted_parameters(model)
    args = model_args(model)
    tables = (1 if args.tie_embeddings else 2) * args.vocab_size * args.dim
    return tables + args.dim + args.n_layers * block_parameters(args)


def flops_per_token(model: Model, seq_len: int) -> int:
    """Forward and backward, by the PaLM convention: no lookup, no recomputation, unmasked attention."""
    if is_custom(model):
        from forge_ray.models.custom.costs import counted_flops

        return counted_flops(model, seq_len)
    args = model_args(model)
    attention = 2 * (args.n_heads + args.n_kv_heads) * args.head_dim
    ffn = 3 * args.ffn_dim * (args.top_k if args.n_experts else 1) + args.n_experts
    matmul_parameters = args.dim * (args.n_layers * (attention + ffn) + args.vocab_size)
    return 6 * matmul_parameters + 12 * args.n_layers * args.n_heads * args.head_dim * seq_len


def _from_preset(preset: str, chosen: dict[str, Any], data_vocab_size: int) -> ModelArgs:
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
    return ModelArgs(**{"head_dim": values["dim"] // values["n_heads"], **values})


def _inherit(model: Model, origin: str, chosen: dict[str, Any]) -> Model:
    code = {}
    if is_run(origin):
        run, step = split_step(origin)
        parent = runs.latest_submission(Folder(run)).job().model
        if parent.vocab_size is None:
            raise BadInput(f"model.init_from: {run} watched a loop of your own, so it holds no model.")
        inherited = asdict(model_args(parent))
        origin = absolute(run) + ("" if step is None else f"@{step}")
        if not is_custom(model):
            code = parent.model_dump(include=CUSTOM_CODE_FIELDS)
    elif is_custom(model):
        raise BadInput(
            "model.init_from: Hugging Face weights do not fit your own model.block or model.module."
        )
    else:
        origin = hf_files.pinned(origin)
        inherited = asdict(hf_config.read_args(origin))
        inherited["tie_embeddings"] = inherited["tie_embeddings"] and not has_own_head(origin)
    for name, value in chosen.items():
        if name not in WEIGHT_INDEPENDENT_ARGS and value != inherited[name]:
            raise BadInput(f"model.{name} is {value}, but {origin} has {inherited[name]}. Leave it unset.")
    return model.model_copy(update={**inherited, **chosen, **code, "init_from": origin})


def _check(args: ModelArgs, data_vocab_size: int, init_from: str | None) -> None:
    if args.vocab_size < data_vocab_size:
        fix = (
            f"Prepare the data with the tokenizer of {init_from}."
            if init_from
            else "Raise it or leave it unset."
        )
        raise BadInput(
            f"model.vocab_size ({args.vocab_size}) is smaller than the data's vocabulary "
            f"({data_vocab_size}). {fix}"
        )
    if args.n_heads % args.n_kv_heads:
        raise BadInput(
            f"model.n_heads ({args.n_heads}) is not a multiple of model.n_kv_heads ({args.n_kv_heads}). "
            "Change one."
        )
    if args.head_dim % 2:
        raise BadInput(
            f"model.head_dim ({args.head_dim}, by default dim / n_heads) must be even for rotary embeddings."
        )
    if args.n_experts and args.top_k > args.n_experts:
        raise BadInput(f"model.top_k ({args.top_k}) is above model.n_experts ({args.n_experts}). Lower it.")
    if args.n_experts and (args.dim % 8 or args.ffn_dim % 8):
        raise BadInput("With experts, model.dim and model.ffn_dim must be multiples of 8.")
