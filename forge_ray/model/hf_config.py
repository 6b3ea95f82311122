"""Hugging Face's config.json, in and out, and where a published model's files are."""

from pathlib import Path
from typing import Any

import orjson

from forge_ray.errors import BadInput
from forge_ray.model.sizes import (
    ROPE_HIGH_FREQUENCY_FACTOR,
    ROPE_LOW_FREQUENCY_FACTOR,
    ROPE_ORIGINAL_CONTEXT,
    Sizes,
)

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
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


def is_folder(origin: str) -> bool:
    return Path(origin).expanduser().is_dir()


def find_file(origin: str, name: str, *, download: bool = True) -> Path | None:
    """A file of a local or Hub model. None where the model has no such file."""
    if is_folder(origin):
        path = Path(origin).expanduser() / name
        return path if path.is_file() else None

    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    try:
        # The cache comes first: every rank asks, and none should wait on the network for a file that it has.
        if (cached := try_to_load_from_cache(origin, name)) or not download:
            return Path(cached) if isinstance(cached, str) else None
        return Path(hf_hub_download(origin, name))
    except errors.RemoteEntryNotFoundError:
        return None
    except (OSError, errors.HFValidationError) as error:
        raise BadInput(
            f"model.init_from: {origin} is not a folder or a run, and the Hub did not give its {name} "
            f"({type(error).__name__}). Check the name, the network and HF_TOKEN."
        ) from None


def read_sizes(origin: str) -> Sizes:
    if not (path := find_file(origin, "config.json")):
        raise BadInput(f"model.init_from: {origin} has no config.json. Give a Hugging Face model or a run.")
    try:
        sizes = _sizes(orjson.loads(path.read_bytes()), origin)
    except (KeyError, TypeError, AttributeError, orjson.JSONDecodeError) as error:
        raise BadInput(f"model.init_from: {path} is damaged or lacks a setting: {error}") from None
    if is_folder(origin):  # those of a Hub model are fetched where they are needed
        weight_files(origin)
    return sizes


def weight_files(origin: str) -> list[Path]:
    # Offline, the Hub cannot say that a cached model in several files has no single one.
    if single := find_file(origin, SINGLE_FILE, download=not find_file(origin, INDEX_FILE, download=False)):
        return [single]
    if not (index := find_file(origin, INDEX_FILE)):
        raise BadInput(f"model.init_from: {origin} has no {SINGLE_FILE}. Only safetensors weights are read.")
    paths = []
    for name in sorted(set(orjson.loads(index.read_bytes())["weight_map"].values())):
        if not (path := find_file(origin, name)):
            raise BadInput(f"model.init_from: {origin} lacks {name}, which its index lists.")
        paths.append(path)
    return paths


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
        tie_embeddings=config.get("tie_word_embeddings", False),
        qk_norm=qk_norm,
        norm_eps=config["rms_norm_eps"],
        rope_theta=float(settings.get("rope_theta", 1e6 if kind == "mixtral" else 1e4)),
        rope_factor=float(rope["factor"]) if rope_type == "llama3" else 1.0,
        n_experts=(config.get("num_experts") or config["num_local_experts"]) if has_experts else 0,
        top_k=config["num_experts_per_tok"] if has_experts else Sizes.top_k,
    )


def config_json(sizes: Sizes, seq_len: int) -> dict[str, Any]:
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
        "max_position_embeddings": seq_len,
    }
    if sizes.rope_factor != 1:
        config["rope_scaling"] = {"rope_type": "llama3", "factor": sizes.rope_factor, **LLAMA3_ROPE}
        # transformers wants it above the original context.
        config["max_position_embeddings"] = max(seq_len, int(ROPE_ORIGINAL_CONTEXT * sizes.rope_factor))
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
