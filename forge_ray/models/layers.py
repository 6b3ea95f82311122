"""The pieces of a Llama block. Users' own blocks reuse them, and call the model args `sizes`."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from forge_ray.models.args import (
    ROPE_HIGH_FREQUENCY_FACTOR,
    ROPE_LOW_FREQUENCY_FACTOR,
    ROPE_ORIGINAL_CONTEXT,
    ModelArgs,
)
from forge_ray.models.attention import attend
from forge_ray.models.context_parallel import attend_in_team

INIT_STD = 0.02


class Positions(NamedTuple):
    """Where each token stands, and what it may attend to."""

    cos: Tensor  # [seq_len, 1, head_dim / 2], float32
    sin: Tensor
    mask: Tensor | None  # [rows, 1, seq_len, seq_len], added to the scores; None: causal
    starts: Tensor | None = None  # of documents, which flash attention takes in place of the mask
    team_size: int = 1  # the ranks that share each sequence; cos and sin are for this rank's tokens


def rotary_table(sizes: ModelArgs, seq_len: int, device: torch.device) -> tuple[Tensor, Tensor]:
    exponents = torch.arange(0, sizes.head_dim, 2, dtype=torch.float32, device=device) / sizes.head_dim
    frequencies = 1.0 / sizes.rope_theta**exponents
    if sizes.rope_factor != 1:
        # Waves too long for the original context slow down by the factor; short ones stay; the rest blend.
        turns = frequencies * ROPE_ORIGINAL_CONTEXT / (2 * math.pi)
        low, high = ROPE_LOW_FREQUENCY_FACTOR, ROPE_HIGH_FREQUENCY_FACTOR
        frequencies = torch.lerp(
            frequencies / sizes.rope_factor, frequencies, ((turns - low) / (high - low)).clamp(0, 1)
        )
    angles = torch.arange(seq_len, dtype=torch.float32, device=device)[:, None, None] * frequencies
    return angles.cos(), angles.sin()


def rotate(x: Tensor, positions: Positions) -> Tensor:
    """x is [rows, seq_len, heads, head_dim]. Halves pair up as in Hugging Face, so no weight is permuted."""
    first, second = x.chunk(2, dim=-1)
    cos, sin = positions.cos, positions.sin
    return torch.cat(
        [(first * cos - second * sin).type_as(x), (second * cos + first * sin).type_as(x)], dim=-1
    )


class Projection(nn.Linear):
    """Several matrices on one input, stacked by rows. Muon treats each of the `parts` on its own."""

    def __init__(self, in_features: int, parts: Sequence[int]) -> None:
        super().__init__(in_features, sum(parts), bias=False)
        self.parts = tuple(parts)

    def reset_parameters(self) -> None:
        if not self.weight.is_meta:
            nn.init.normal_(self.weight, std=INIT_STD)


class Attention(nn.Module):
    def __init__(self, sizes: ModelArgs) -> None:
        super().__init__()
        self.head_dim = sizes.head_dim
        self.heads = [sizes.n_heads, sizes.n_kv_heads, sizes.n_kv_heads]
        self.qkv = Projection(sizes.dim, [count * sizes.head_dim for count in self.heads])
        self.out = Projection(sizes.n_heads * sizes.head_dim, [sizes.dim])
        self.q_norm = nn.RMSNorm(sizes.head_dim, sizes.norm_eps) if sizes.qk_norm else nn.Identity()
        self.k_norm = nn.RMSNorm(sizes.head_dim, sizes.norm_eps) if sizes.qk_norm else nn.Identity()

    def forward(self, x: Tensor, positions: Positions) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (-1, self.head_dim)).split(self.heads, dim=2)
        q, k = rotate(self.q_norm(q), positions), rotate(self.k_norm(k), positions)
        if positions.team_size > 1:
            mixed = attend_in_team(q, k, v, positions.mask, positions.starts, positions.team_size)
            return self.out(mixed.flatten(2))
        v = v.contiguous()  # a view would keep the unrotated q and k alive until backward
        return self.out(attend(q, k, v, positions.mask, positions.starts).flatten(2))


def swiglu(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, dim=-1)
    return F.silu(gate) * up


class FeedForward(nn.Module):
    def __init__(self, sizes: ModelArgs) -> None:
        super().__init__()
        self.gate_up = Projection(sizes.dim, [sizes.ffn_dim] * 2)
        self.down = Projection(sizes.ffn_dim, [sizes.dim])

    def forward(self, x: Tensor) -> Tensor:
        return self.down(swiglu(self.gate_up(x)))
