"""Hugging Face's config.json, in and out."""

from dataclasses import asdict
from typing import Any

from pydantic import ValidationError

from forge_ray.config import Job, Model
from forge_ray.config.limits import check_limits
from forge_ray.config.parse import explain
from forge_ray.errors import BadInput
from forge_ray.models.hf_files import read_json, small_files
from forge_ray.models.sizes import (
    ROPE_HIGH_FREQUENCY_FACTOR,
    ROPE_LOW_FREQUENCY_FACTOR,
    ROPE_ORIGINAL_CONTEXT,
    Sizes,
    sizes_of,
)

# By (QK-norm, experts): the model type and the class of the architecture that computes what ours does.
ARCHITECTURES = {
    (False, False): ("llama", "LlamaForCausalLM"),
    (True, False): ("qwen3", "Qwen3ForCausalLM"),
    (False, True): ("mixtral", "MixtralForCausalLM"),
    (True, True): ("qwen3_moe", "Qwen3MoeForCausalLM"),
}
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


def read_sizes(origin: str) -> Sizes:
    if not (path := small_files(origin) / "config.json").is_file():
        raise BadInput(f"model.init_from: {origin} has no config.json. Give a Hugging Face model or a run.")
    try:
        model = Model(**asdict(_sizes(read_json(path), origin)))
    except ValidationError as error:
        raise BadInput(f"model.init_from: {path} gives {explain(error)}") from None
    except (KeyError, TypeError, AttributeError, ValueError, ArithmeticError) as error:
        raise BadInput(f"model.init_from: {path} is damaged or lacks a setting: {error}") from None
    if None in asdict(sizes := sizes_of(model)).values():
        raise BadInput(f"model.init_from: {path} has null for one of the model's sizes.")
    check_limits(Job(model=model))
    return sizes


def _sizes(config: dict[str, Any], origin: str) -> Sizes:
    def require(name: str, value: Any, *supported: Any) -> None:
        if value not in supported:
            raise BadInput(
                f"model.init_from: {origin} has {name}={value!r}, which is not implemented "
                f"(only {', '.join(map(repr, supported))})."
            )

    kinds = {kind: features for features, (kind, _) in ARCHITECTURES.items()}
    kind = config.get("model_type", "")
    require("model_type", kind, *kinds)
    qk_norm, has_experts = kinds[kind]
    for architecture in config.get("architectures") or []:
        require("architectures", architecture, ARCHITECTURES[qk_norm, has_experts][1])

    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    settings = {**config, **rope}
    for name, only in ONLY_VALUES.items():
        if settings.get(name) is not None:
            require(name, settings[name], only)
    if not qk_norm:  # Qwen3 ignores it unless use_sliding_window is set
        require("sliding_window", config.get("sliding_window"), None)
    if kind == "qwen3_moe":
        require("norm_topk_prob", config.get("norm_topk_prob", False), True)
    rope_type = rope.get("rope_type", rope.get("type", "default"))
    require("rope_type", rope_type, "default", "llama3")
    if rope_type == "llama3":
        for name, only in LLAMA3_ROPE.items():
            require(name, rope[name], only)

    dim, n_heads = config["hidden_size"], config["num_attention_heads"]
    return Sizes(
        dim=dim,
        n_layers=config["num_hidden_layers"],
        n_heads=n_heads,
        n_kv_heads=config.get("num_key_value_heads") or n_heads,
        head_dim=config.get("head_dim") or dim // n_heads,
        ffn_dim=config["moe_intermediate_size" if kind == "qwen3_moe" else "intermediate_size"],
        vocab_size=config["vocab_size"],
        tie_embeddings=config.get("tie_word_embeddings") or False,
        qk_norm=qk_norm,
        norm_eps=config["rms_norm_eps"],
        rope_theta=float(settings.get("rope_theta", 1e6 if kind == "mixtral" else 1e4)),
        rope_factor=float(rope["factor"]) if rope_type == "llama3" else 1.0,
        n_experts=(config.get("num_experts") or config["num_local_experts"]) if has_experts else 0,
        top_k=config["num_experts_per_tok"] if has_experts else Sizes.top_k,
    )


def config_json(sizes: Sizes, context: int) -> dict[str, Any]:
    """In the spelling that transformers 4 and 5 both read."""
    kind, architecture = ARCHITECTURES[sizes.qk_norm, bool(sizes.n_experts)]
    config: dict[str, Any] = {
        "architectures": [architecture],
        "model_type": kind,
        "hidden_size": sizes.dim,
        "num_hidden_layers": sizes.n_layers,
        "num_attention_heads": sizes.n_heads,
        "num_key_value_heads": sizes.n_kv_heads,
        "head_dim": sizes.head_dim,
        "intermediate_size": sizes.ffn_dim,
        "vocab_size": sizes.vocab_size,
        "tie_word_embeddings": sizes.tie_embeddings,
        "hidden_act": "silu",
        "rms_norm_eps": sizes.norm_eps,
        "rope_theta": sizes.rope_theta,
        "max_position_embeddings": context,
    }
    if sizes.rope_factor != 1:
        config["rope_scaling"] = {"rope_type": "llama3", "factor": sizes.rope_factor, **LLAMA3_ROPE}
    if sizes.n_experts:
        config["num_experts_per_tok"] = sizes.top_k
    if kind == "mixtral":
        config |= {"num_local_experts": sizes.n_experts, "sliding_window": None}
    if kind == "qwen3_moe":
        config |= {
            "num_experts": sizes.n_experts,
            "moe_intermediate_size": sizes.ffn_dim,
            "norm_topk_prob": True,
        }
    return config
