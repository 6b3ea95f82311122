"""Each expert's matmul on its own rows, without telling the host how many rows each has.

Torch has a kernel for that only in bf16 on Hopper and Blackwell, and elsewhere waits for the counts. There,
each expert's rows are padded to whole tiles of one size, which a batched matmul takes.
"""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

HOPPER, BLACKWELL = 9, 10
# Each pass takes as many tiles as there are experts, so it copies their weights once. One pass is padding.
PASSES = 6


def grouped_matmul(x: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    """x is [rows, in], in runs by expert that stop at `ends`. Weights are [experts, out, in]."""
    if x.is_cuda:
        generation = torch.cuda.get_device_capability(x.device)[0]
        if x.dtype != torch.bfloat16 or generation not in (HOPPER, BLACKWELL):
            return tiled_matmul(x, weights, ends)
        if generation == BLACKWELL:  # where the kernel leaves the gradient of an expert without rows unset
            weights = torch.where((ends > F.pad(ends[:-1], (1, 0)))[:, None, None], weights, 0)
    return F.grouped_mm(x, weights.mT, offs=ends)


class _Tiles:
    def __init__(self, rows: int, ends: Tensor) -> None:
        count, ends = len(ends), ends.long()
        self.shape = (PASSES, count, size := -(-rows // (count * (PASSES - 1))))
        starts = F.pad(ends[:-1], (1, 0))
        tile_ends = ((ends - starts + size - 1) // size).cumsum(0)
        row, tile = (torch.arange(length, device=ends.device) for length in (rows, PASSES * count))
        shifts = F.pad(tile_ends[:-1], (1, 0)) * size - starts
        self.slots = row + shifts[torch.searchsorted(ends, row, right=True)]
        self.experts = (
            torch.searchsorted(tile_ends, tile, right=True).clamp(max=count - 1).view(PASSES, count)
        )

    def passes(self, *tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
        """Each pass's experts, and its tiles of each tensor."""
        padded = [each.new_zeros(*self.shape, each.shape[1]) for each in tensors]
        for tiles, rows in zip(padded, tensors, strict=True):
            tiles.flatten(0, 2).index_copy_(0, self.slots, rows)
        return zip(self.experts, *padded, strict=True)


@torch.library.custom_op("forge_ray::tiled_matmul", mutates_args=())
def tiled_matmul(x: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    tiles = _Tiles(len(x), ends)
    output = x.new_empty(*tiles.shape, weights.shape[1])
    for (experts, inputs), products in zip(tiles.passes(x), output, strict=True):
        torch.bmm(inputs, weights[experts].mT, out=products)
    return output.flatten(0, 2)[tiles.slots]


@torch.library.custom_op("forge_ray::tiled_weight_gradient", mutates_args=())
def _weight_gradient(d_output: Tensor, x: Tensor, ends: Tensor) -> Tensor:
    gradient = x.new_zeros(len(ends), d_output.shape[1], x.shape[1])
    for experts, d_outputs, inputs in _Tiles(len(x), ends).passes(d_output, x):
        # Unlike index_add, this sums in the same order every time.
        owners = torch.arange(len(ends), device=x.device)[:, None] == experts
        gradient.flatten(1).addmm_(owners.type_as(x), (d_outputs.mT @ inputs).flatten(1))
    return gradient


def _backward(ctx: Any, d_output: Tensor) -> tuple[Tensor, Tensor, None]:
    x, weights, ends = ctx.saved_tensors
    return tiled_matmul(d_output, weights.mT, ends), _weight_gradient(d_output, x, ends), None


tiled_matmul.register_fake(lambda x, weights, _: x.new_empty(x.shape[0], weights.shape[1]))
_weight_gradient.register_fake(
    lambda d_output, x, ends: x.new_empty(len(ends), d_output.shape[1], x.shape[1])
)
tiled_matmul.register_autograd(
    _backward, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs)
)
