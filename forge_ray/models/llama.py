"""Llama, with optional QK-norm and experts."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from forge_ray.models.args import ModelArgs
from forge_ray.models.attention import Documents, has_flash
from forge_ray.models.context_parallel import own_tokens
from forge_ray.models.layers import Attention, FeedForward, Positions, Projection, rotary_table
from forge_ray.models.moe import Experts


class Block(nn.Module):
    def __init__(self, sizes: ModelArgs, layer: int) -> None:
        super().__init__()
        self.attention_norm = nn.RMSNorm(sizes.dim, sizes.norm_eps)
        self.attention = Attention(sizes)
        self.ffn_norm = nn.RMSNorm(sizes.dim, sizes.norm_eps)
        self.ffn = Experts(sizes) if sizes.n_experts else FeedForward(sizes)

    def forward(self, x: Tensor, positions: Positions) -> Tensor | tuple[Tensor, Tensor]:
        """With experts, their routing statistics come second."""
        x = x + self.attention(self.attention_norm(x), positions)
        update = self.ffn(self.ffn_norm(x))
        return (x + update[0], update[1]) if isinstance(update, tuple) else x + update


class Llama(nn.Module):
    def __init__(self, sizes: ModelArgs, make_block: Callable[[ModelArgs, int], nn.Module] = Block) -> None:
        super().__init__()
        self.sizes, self.has_custom_blocks = sizes, make_block is not Block
        self.embedding = nn.Embedding(sizes.vocab_size, sizes.dim)
        self.blocks = nn.ModuleList(make_block(sizes, layer) for layer in range(sizes.n_layers))
        self.norm = nn.RMSNorm(sizes.dim, sizes.norm_eps)
        self.head = None if sizes.tie_embeddings else Projection(sizes.dim, [sizes.vocab_size])

    @property
    def head_weight(self) -> Tensor:
        return (self.head or self.embedding).weight

    def features(
        self, tokens: Tensor, documents: Documents | None = None, team_size: int = 1
    ) -> tuple[Tensor, Tensor | None]:
        """What the head reads, and any routing statistics as [rows, layers, 2 + n_experts].

        In a team, `tokens` are this rank's part of each sequence, and `documents` cover all of it.
        """
        x = self.embedding(tokens)
        mask = starts = None
        if documents:
            starts = documents.starts if has_flash(x, self.sizes.head_dim) else None
            # A user's block may read the mask itself.
            mask = documents.mask(x.dtype) if starts is None or self.has_custom_blocks else None
        cos, sin = rotary_table(self.sizes, seq_len := team_size * tokens.shape[1], tokens.device)
        if team_size > 1:
            cos, sin = (each[own_tokens(seq_len, team_size)].clone() for each in (cos, sin))
        positions = Positions(cos, sin, mask, starts, team_size)
        routing = []
        for block in self.blocks:
            x = block(x, positions)
            if isinstance(x, tuple):
                x, statistics = x
                routing.append(statistics)
        return self.norm(x), torch.stack(routing, dim=1) if routing else None

    def forward(self, tokens: Tensor, documents: Tensor | None = None) -> Tensor:
        """All logits at once. Training never makes them: see train/loss.py."""
        return (
            self.features(tokens, None if documents is None else Documents.of(documents))[0]
            @ self.head_weight.T
        )
