"""Causal attention in bf16 on a CPU, where torch's fused kernel leaves most of the matmul rate unused.

Queries go in tiles, each against the keys up to its end. Weights are made again for the backward pass, so
memory is linear in the length. As a custom operator, the loop stays out of compiled graphs.
"""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

TILE = 128


def _tiles(q: Tensor, k: Tensor) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """For each tile: its positions, its scaled queries, and their weights over the keys."""
    length, group = q.shape[1], q.shape[2] // k.shape[1]
    future = torch.full((TILE, TILE), -math.inf, dtype=q.dtype).triu(1).repeat_interleave(group, dim=0)
    for start in range(0, length, TILE):
        stop = min(start + TILE, length)
        queries = _grouped(q[:, start:stop], k.shape[1]) * q.shape[-1] ** -0.5
        scores = queries @ k[:, :, :stop].mT
        scores[..., start:] += future[: scores.shape[2], : stop - start]
        yield slice(start, stop), queries, scores.softmax(dim=-1)


def _grouped(x: Tensor, kv_heads: int) -> Tensor:
    """[rows, tile, heads, dim] as [rows, kv_heads, tile * group, dim]: a group's heads share one matmul."""
    return x.unflatten(2, (kv_heads, -1)).transpose(1, 2).flatten(2, 3)


def _ungroup_into(target: Tensor, x: Tensor) -> None:
    target.unflatten(2, (x.shape[1], -1)).copy_(x.unflatten(2, (target.shape[1], -1)).transpose(1, 2))


@torch.library.custom_op("forge_ray::causal_attention", mutates_args=())
def causal_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """All are [rows, seq_len, heads, head_dim]; k and v may have fewer heads."""
    k, v = k.transpose(1, 2).contiguous(), v.transpose(1, 2).contiguous()
    output = q.new_empty(q.shape)
    for tile, _, weights in _tiles(q, k):
        _ungroup_into(output[:, tile], weights @ v[:, :, : tile.stop])
    return output


@torch.library.custom_op("forge_ray::causal_attention_backward", mutates_args=())
def _gradients(d_output: Tensor, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    k, v = k.transpose(1, 2).contiguous(), v.transpose(1, 2).contiguous()
    d_q, d_k, d_v = q.new_empty(q.shape), torch.zeros(k.shape), torch.zeros(v.shape)
    for tile, queries, weights in _tiles(q, k):
        d_mixed = _grouped(d_output[:, tile], k.shape[1])
        d_scores = torch._softmax_backward_data(d_mixed @ v[:, :, : tile.stop].mT, weights, -1, q.dtype)
        _ungroup_into(d_q[:, tile], d_scores @ k[:, :, : tile.stop] * q.shape[-1] ** -0.5)
        d_k[:, :, : tile.stop] += d_scores.mT @ queries
        d_v[:, :, : tile.stop] += weights.mT @ d_mixed
    return d_q, d_k.transpose(1, 2).to(q.dtype).contiguous(), d_v.transpose(1, 2).to(q.dtype).contiguous()


def _keep_inputs(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


causal_attention.register_fake(lambda q, k, v: q.new_empty(q.shape))
_gradients.register_fake(lambda _, *inputs: tuple(each.new_empty(each.shape) for each in inputs))
causal_attention.register_autograd(
    lambda ctx, d_output: _gradients(d_output, *ctx.saved_tensors), setup_context=_keep_inputs
)
