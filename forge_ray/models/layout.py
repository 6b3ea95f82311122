"""Every parameter of the built-in models, as Hugging Face tensors stacked by rows.

Stacking makes one matmul of q, k and v, and lets experts shard evenly over any number of ranks.
"""

import math
from functools import cache
from typing import NamedTuple

from forge_ray.models.sizes import Sizes

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


class Part(NamedTuple):
    name: str  # in Hugging Face's files
    shape: tuple[int, ...]


def layout(sizes: Sizes) -> dict[str, list[Part]]:
    table = (sizes.vocab_size, sizes.dim)
    parts = {"embedding.weight": [Part(EMBEDDING, table)]}
    for layer in range(sizes.n_layers):
        for ours, theirs in _block(sizes).items():
            parts[f"blocks.{layer}.{ours}.weight"] = [
                Part(f"model.layers.{layer}.{name}.weight", shape) for name, shape in theirs
            ]
    parts["norm.weight"] = [Part("model.norm.weight", (sizes.dim,))]
    if not sizes.tie_embeddings:
        parts["head.weight"] = [Part(HEAD, table)]
    return parts


@cache
def block_parameters(sizes: Sizes) -> int:
    return sum(math.prod(part.shape) for parts in _block(sizes).values() for part in parts)


def _block(sizes: Sizes) -> dict[str, list[Part]]:
    dim, queries, keys = sizes.dim, sizes.n_heads * sizes.head_dim, sizes.n_kv_heads * sizes.head_dim
    parts = {
        "attention_norm": [Part("input_layernorm", (dim,))],
        "attention.qkv": [
            Part("self_attn.q_proj", (queries, dim)),
            Part("self_attn.k_proj", (keys, dim)),
            Part("self_attn.v_proj", (keys, dim)),
        ],
        "attention.out": [Part("self_attn.o_proj", (dim, queries))],
        "ffn_norm": [Part("post_attention_layernorm", (dim,))],
    }
    if sizes.qk_norm:
        parts["attention.q_norm"] = [Part("self_attn.q_norm", (sizes.head_dim,))]
        parts["attention.k_norm"] = [Part("self_attn.k_norm", (sizes.head_dim,))]

    ffn, gate, up, down = "mlp", "gate_proj", "up_proj", "down_proj"
    if sizes.n_experts and not sizes.qk_norm:  # Mixtral's names
        ffn, gate, up, down = "block_sparse_moe", "w1", "w3", "w2"
    experts = [f"{ffn}.experts.{index}" for index in range(sizes.n_experts)] or [ffn]
    if sizes.n_experts:
        parts["ffn.router"] = [Part(f"{ffn}.gate", (sizes.n_experts, dim))]
    parts["ffn.gate_up"] = [
        Part(f"{expert}.{name}", (sizes.ffn_dim, dim)) for expert in experts for name in (gate, up)
    ]
    parts["ffn.down"] = [Part(f"{expert}.{down}", (dim, sizes.ffn_dim)) for expert in experts]
    return parts
