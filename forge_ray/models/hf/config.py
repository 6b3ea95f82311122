"""Hugging Face's config.json, in and out."""

from dataclasses import asdict
from typing import Any

from pydantic import ValidationError

from forge_ray.config import Job, Model
from forge_ray.config.limits import check_limits
from forge_ray.config.parse import explain
from forge_ray.errors import BadInput
from forge_ray.models.args import (
    ROPE_HIGH_FREQUENCY_FACTOR,
    ROPE_LOW_FREQUENCY_FACTOR,
    ROPE_ORIGINAL_CONTEXT,
    ModelArgs,
    model_args,
)
from forge_ray.models.families import FAMILIES, family_of
from forge_ray.models.hf.files import metadata_folder, read_json

# By model arg, its key in every family's config.json.
SHARED_KEYS = {
    "dim": "hidden_size",
    "n_layers": "num_hidden_layers",
    "n_heads": "num_attention_heads",
    "n_kv_heads": "num_key_value_heads",
    "head_dim": "head_dim",
    "ffn_dim": "intermediate_size",
    "vocab_size": "vocab_size",
    "tie_embeddings": "tie_word_embeddings",
    "norm_eps": "rms_norm_eps",
}
OPTIONAL_ARGS = ("n_kv_heads", "head_dim", "tie_embeddings")
# The one value that we implement of each setting. An absent setting means the same.
ONLY_VALUES: dict[str, Any] = {
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "attention_dropout": 0,
    "partial_rotary_factor": 1,
    "rope_interleaved": False,
    "use_sliding_window": False,
    "quantization_config": None,
    "router_jitter_noise": 0,
    "decoder_sparse_step": 1,
    "mlp_only_layers": [],
}
LLAMA3_ROPE = {
    "low_freq_factor": ROPE_LOW_FREQUENCY_FACTOR,
    "high_freq_factor": ROPE_HIGH_FREQUENCY_FACTOR,
    "original_max_position_embeddings": ROPE_ORIGINAL_CONTEXT,
}


def read_args(origin: str) -> ModelArgs:
    if not (path := metadata_folder(origin) / "config.json").is_file():
        raise BadInput(f"model.init_from: {origin} has no config.json. Give a Hugging Face model or a run.")
    try:
        model = Model(**asdict(_parse(read_json(path), origin)))
    except ValidationError as error:
        raise BadInput(f"model.init_from: {path} gives {explain(error)}") from None
    except (KeyError, TypeError, AttributeError, ValueError, ArithmeticError) as error:
        raise BadInput(f"model.init_from: {path} is damaged or lacks a setting: {error}") from None
    if None in asdict(args := model_args(model)).values():
        raise BadInput(f"model.init_from: {path} has null for one of the model's sizes.")
    check_limits(Job(model=model))
    return args


def _parse(config: dict[str, Any], origin: str) -> ModelArgs:
    def require(name: str, value: Any, *supported: Any) -> None:
        if value not in supported:
            raise BadInput(
                f"model.init_from: {origin} has {name}={value!r}, which is not implemented "
                f"(only {', '.join(map(repr, supported))})."
            )

    families = {family.model_type: family for family in FAMILIES}
    require("model_type", config.get("model_type", ""), *families)
    family = families[config["model_type"]]
    for architecture in config.get("architectures") or []:
        require("architectures", architecture, family.architecture)

    config = family.defaults | config
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    settings = {**config, **rope}
    for name, only in ONLY_VALUES.items():
        if settings.get(name) is not None:
            require(name, settings[name], only)
    for name, only in family.required.items():
        require(name, config.get(name), only)
    rope_type = rope.get("rope_type", rope.get("type", "default"))
    require("rope_type", rope_type, "default", "llama3")
    if rope_type == "llama3":
        for name, only in LLAMA3_ROPE.items():
            require(name, rope[name], only)

    values: dict[str, Any] = {}
    for arg, keys in ({arg: (key,) for arg, key in SHARED_KEYS.items()} | family.config_keys).items():
        key = next((each for each in keys if config.get(each)), keys[0])
        values[arg] = config.get(key) if arg in OPTIONAL_ARGS else config[key]
    values |= {
        "n_kv_heads": values["n_kv_heads"] or values["n_heads"],
        "head_dim": values["head_dim"] or values["dim"] // values["n_heads"],
        "tie_embeddings": values["tie_embeddings"] or False,
        "qk_norm": family.layers.qk_norm,
        "rope_theta": float(settings.get("rope_theta", ModelArgs.rope_theta)),
        "rope_factor": float(rope["factor"]) if rope_type == "llama3" else 1.0,
    }
    return ModelArgs(**values)


def config_json(args: ModelArgs, context: int, model_type: str | None = None) -> dict[str, Any]:
    """In the spelling that transformers 4 and 5 both read. `model_type` is that of the model's ancestor."""
    family = family_of(args, model_type)
    config: dict[str, Any] = {
        "architectures": [family.architecture],
        "model_type": family.model_type,
        **{key: getattr(args, arg) for arg, key in SHARED_KEYS.items()},
        "hidden_act": "silu",
        "rope_theta": args.rope_theta,
        "max_position_embeddings": context,
    }
    if args.rope_factor != 1:
        config["rope_scaling"] = {"rope_type": "llama3", "factor": args.rope_factor, **LLAMA3_ROPE}
    return config | {keys[0]: getattr(args, arg) for arg, keys in family.config_keys.items()} | family.written
