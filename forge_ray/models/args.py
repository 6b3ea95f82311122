"""The model args, which describe an architecture with nothing left unset, and the presets."""

from dataclasses import dataclass, fields
from typing import Any

from forge_ray.config import Model

# Llama 3's RoPE scaling. Every published model has these three values and differs only in the factor.
ROPE_ORIGINAL_CONTEXT = 8192
ROPE_LOW_FREQUENCY_FACTOR = 1.0
ROPE_HIGH_FREQUENCY_FACTOR = 4.0


@dataclass(frozen=True)
class ModelArgs:
    dim: int
    n_layers: int
    n_heads: int
    n_kv_heads: int
    head_dim: int
    ffn_dim: int
    vocab_size: int
    tie_embeddings: bool = False
    qk_norm: bool = False
    norm_eps: float = 1e-5
    rope_theta: float = 10_000.0
    rope_factor: float = 1.0
    n_experts: int = 0
    top_k: int = 2


ARG_FIELDS = tuple(field.name for field in fields(ModelArgs))


def model_args(model: Model) -> ModelArgs:
    """`model` must be resolved."""
    return ModelArgs(**{name: getattr(model, name) for name in ARG_FIELDS})


def _preset(
    dim: int, n_layers: int, n_heads: int, n_kv_heads: int, ffn_dim: int, **more: Any
) -> dict[str, Any]:
    return dict(dim=dim, n_layers=n_layers, n_heads=n_heads, n_kv_heads=n_kv_heads, ffn_dim=ffn_dim, **more)


PRESETS = {
    "tiny": _preset(64, 2, 4, 2, 192),
    "llama-34m": _preset(384, 6, 6, 2, 1024),
    "llama-135m": _preset(576, 30, 9, 3, 1536, tie_embeddings=True, rope_theta=100_000.0),
    "llama-1b": _preset(2048, 16, 32, 8, 8192, tie_embeddings=True, rope_theta=500_000.0, rope_factor=32.0),
    "llama-3b": _preset(3072, 28, 24, 8, 8192, tie_embeddings=True, rope_theta=500_000.0, rope_factor=32.0),
    "llama-8b": _preset(4096, 32, 32, 8, 14336, rope_theta=500_000.0, rope_factor=8.0),
    "dclm-1b": _preset(2048, 24, 16, 16, 5632, qk_norm=True),
    "moe-small": _preset(768, 12, 12, 4, 1024, qk_norm=True, n_experts=16, top_k=2),
}
