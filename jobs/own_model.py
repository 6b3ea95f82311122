#!/usr/bin/env python
"""Your own block in plain PyTorch: attention beside a gated MLP, with a learned scale on their sum."""

import torch
from torch import nn

from forge_ray import main
from forge_ray.config import Data, Job, Model, Run, Train
from forge_ray.model.layers import Attention

INITIAL_SCALE = 0.5


class ParallelBlock(nn.Module):
    def __init__(self, sizes, layer):
        super().__init__()
        self.norm = nn.LayerNorm(sizes.dim)
        self.attention = Attention(sizes)
        self.mlp = nn.Sequential(
            nn.Linear(sizes.dim, 2 * sizes.ffn_dim), nn.GLU(), nn.Linear(sizes.ffn_dim, sizes.dim)
        )
        self.scale = nn.Parameter(torch.full((sizes.dim,), INITIAL_SCALE / (layer + 1)))

    def forward(self, x, positions):
        normed = self.norm(x)
        return x + self.scale * (self.attention(normed, positions) + self.mlp(normed))


def recipe() -> Job:
    return Job(
        run=Run(name="own-model"),
        model=Model(preset="tiny", block=ParallelBlock),
        data=Data(seq_len=128),
        train=Train(steps=200, global_batch=8),
    )


if __name__ == "__main__":
    main(recipe)
