"""The model families: for each, its layers, its config.json and its tensors' names in Hugging Face.

To add a family, add its spec to FAMILIES. Needs no torch.
"""

import math
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

from forge_ray.models.args import ModelArgs

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


class Layers(NamedTuple):
    """Which of the options of llama.py's block a family uses."""

    qk_norm: bool = False
    experts: bool = False


class TensorNames(NamedTuple):
    """Hugging Face's names within a block. The defaults are Llama's."""

    attention_norm: str = "input_layernorm"
    q: str = "self_attn.q_proj"
    k: str = "self_attn.k_proj"
    v: str = "self_attn.v_proj"
    out: str = "self_attn.o_proj"
    q_norm: str = "self_attn.q_norm"
    k_norm: str = "self_attn.k_norm"
    ffn_norm: str = "post_attention_layernorm"
    ffn: str = "mlp"  # the rest are within this, or within each of its experts
    gate: str = "gate_proj"
    up: str = "up_proj"
    down: str = "down_proj"


@dataclass(frozen=True)
class Family:
    """What sets a family apart. hf/config.py has the keys of config.json that all families share."""

    model_type: str
    architecture: str
    layers: Layers
    tensor_names: TensorNames = field(default_factory=TensorNames)
    # By model arg, its keys in config.json. Any of them is read, and the first is written.
    config_keys: dict[str, tuple[str, ...]] = field(default_factory=dict)
    defaults: dict[str, Any] = field(default_factory=dict)  # what a key means when it is absent
    required: dict[str, Any] = field(default_factory=dict)  # the only value of a key that we implement
    written: dict[str, Any] = field(default_factory=dict)  # what every export states


FAMILIES = [
    Family("llama", "LlamaForCausalLM", Layers(), required={"sliding_window": None}),
    # Qwen3 ignores sliding_window unless use_sliding_window is set.
    Family("qwen3", "Qwen3ForCausalLM", Layers(qk_norm=True)),
    Family(
        "mixtral",
        "MixtralForCausalLM",
        Layers(experts=True),
        TensorNames(ffn="block_sparse_moe", gate="w1", up="w3", down="w2"),
        config_keys={"top_k": ("num_experts_per_tok",), "n_experts": ("num_local_experts", "num_experts")},
        defaults={"rope_theta": 1e6},
        required={"sliding_window": None},
        written={"sliding_window": None},
    ),
    Family(
        "qwen3_moe",
        "Qwen3MoeForCausalLM",
        Layers(qk_norm=True, experts=True),
        config_keys={
            "top_k": ("num_experts_per_tok",),
            "n_experts": ("num_experts", "num_local_experts"),
            "ffn_dim": ("moe_intermediate_size",),
        },
        defaults={"norm_topk_prob": False},
        required={"norm_topk_prob": True},
        written={"norm_topk_prob": True},
    ),
]


def family_of(args: ModelArgs, model_type: str | None = None) -> Family:
    """The first with these layers, or the one of `model_type` among them. They share their tensor names."""
    alike = [family for family in FAMILIES if family.layers == Layers(args.qk_norm, bool(args.n_experts))]
    return next((family for family in alike if family.model_type == model_type), alike[0])


class HFTensor(NamedTuple):
    name: str
    shape: tuple[int, ...]


def hf_tensors(args: ModelArgs) -> dict[str, list[HFTensor]]:
    """By the name of each of our parameters, the Hugging Face tensors that it stacks by rows.

    Stacking makes one matmul of q, k and v, and lets experts shard evenly over any number of ranks.
    """
    table = (args.vocab_size, args.dim)
    parts = {"embedding.weight": [HFTensor(EMBEDDING, table)]}
    for layer in range(args.n_layers):
        for ours, theirs in _block(args).items():
            parts[f"blocks.{layer}.{ours}.weight"] = [
                HFTensor(f"model.layers.{layer}.{name}.weight", shape) for name, shape in theirs
            ]
    parts["norm.weight"] = [HFTensor("model.norm.weight", (args.dim,))]
    if not args.tie_embeddings:
        parts["head.weight"] = [HFTensor(HEAD, table)]
    return parts


@cache
def block_parameters(args: ModelArgs) -> int:
    return sum(math.prod(part.shape) for parts in _block(args).values() for part in parts)


def _block(args: ModelArgs) -> dict[str, list[HFTensor]]:
    names = family_of(args).tensor_names
    dim, queries, keys = args.dim, args.n_heads * args.head_dim, args.n_kv_heads * args.head_dim
    parts = {
        "attention_norm": [HFTensor(names.attention_norm, (dim,))],
        "attention.qkv": [
            HFTensor(names.q, (queries, dim)),
            HFTensor(names.k, (keys, dim)),
            HFTensor(names.v, (keys, dim)),
        ],
        "attention.out": [HFTensor(names.out, (dim, queries))],
        "ffn_norm": [HFTensor(names.ffn_norm, (dim,))],
    }
    if args.qk_norm:
        parts["attention.q_norm"] = [HFTensor(names.q_norm, (args.head_dim,))]
        parts["attention.k_norm"] = [HFTensor(names.k_norm, (args.head_dim,))]

    experts = [f"{names.ffn}.experts.{index}" for index in range(args.n_experts)] or [names.ffn]
    if args.n_experts:
        parts["ffn.router"] = [HFTensor(f"{names.ffn}.gate", (args.n_experts, dim))]
    parts["ffn.gate_up"] = [
        HFTensor(f"{expert}.{name}", (args.ffn_dim, dim))
        for expert in experts
        for name in (names.gate, names.up)
    ]
    parts["ffn.down"] = [HFTensor(f"{expert}.{names.down}", (dim, args.ffn_dim)) for expert in experts]
    return parts
