"""Muon on sharded matrices: momentum stays sharded, and each rank orthogonalizes some whole matrices."""

import itertools
import math
from collections import defaultdict

import torch
import torch.distributed as dist
from torch import Tensor

from forge_ray.checkpoint.state import Shard

MOMENTUM = 0.95
# Keller Jordan's quintic Newton-Schulz iteration, which leaves singular values near 1.
COEFFICIENTS = (3.4445, -4.7750, 2.0315)
ITERATIONS = 5
# Updates are scaled to the size of AdamW's, so that one learning rate and weight decay serve both.
UPDATE_RMS = 0.2


def orthogonalize(matrices: Tensor) -> Tensor:
    """For [count, rows, columns]."""
    tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.mT if tall else matrices
    x = x / torch.linalg.matrix_norm(x.float(), keepdim=True).clamp(min=1e-20).type_as(x)
    a, b, c = COEFFICIENTS
    for _ in range(ITERATIONS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.mT if tall else x


class Muon:
    def __init__(
        self,
        weights: dict[str, Shard],
        parts: dict[str, tuple[int, ...]],
        group: dist.ProcessGroup,
        dtype: torch.dtype,
    ) -> None:
        self.weights, self.parts, self.group, self.dtype = weights, parts, group, dtype
        self.momentum = {name: torch.zeros_like(weight.local) for name, weight in weights.items()}
        alike = defaultdict(list)
        for name, weight in weights.items():
            alike[weight.shape].append(name)
        # Rank i makes the update of each bucket's i-th matrix.
        self.buckets = [
            names[start : start + group.size()]
            for names in alike.values()
            for start in range(0, len(names), group.size())
        ]
        if weights and (local := next(iter(weights.values())).local).is_cuda:
            # NCCL makes its buffers for this at the first use. After a step, torch may hold all memory.
            sent, received = local.new_zeros(2, group.size())
            dist.all_to_all_single(received, sent, group=group)

    def step(
        self, gradients: dict[str, Tensor], divisor: Tensor, skip: Tensor, lr: float, weight_decay: float
    ) -> None:
        applies = (~skip).float()
        for names in self.buckets:
            rows, columns = self.weights[names[0]].shape
            shards = divisor.new_zeros((len(names), -(-rows // self.group.size()), columns), dtype=self.dtype)
            for name, padded in zip(names, shards, strict=True):
                gradient = (gradients[name] / divisor).masked_fill_(skip, 0)
                self.momentum[name].lerp_(gradient, (1 - MOMENTUM) * applies)
                padded[: len(gradient)] = gradient.lerp_(self.momentum[name], MOMENTUM)  # Nesterov
            for name, update in zip(names, self._orthogonalized(names, shards), strict=True):
                weight = self.weights[name].local
                weight.mul_(1 - lr * weight_decay * applies).addcmul_(
                    update[: len(weight)], applies, value=-lr
                )

    def _orthogonalized(self, names: list[str], shards: Tensor) -> Tensor:
        rank, count = self.group.rank(), self.group.size()
        has_one = rank < len(names)
        to_owners, from_all = [1] * len(names) + [0] * (count - len(names)), [int(has_one)] * count
        whole = shards.new_empty((count * has_one, *shards.shape[1:]))
        dist.all_to_all_single(whole, shards, from_all, to_owners, group=self.group)
        if has_one:
            start, columns = 0, whole.shape[-1]
            for rows, run in itertools.groupby(self.parts[names[rank]]):
                stop = start + rows * len(list(run))
                matrices = whole.view(-1, columns)[start:stop].view(-1, rows, columns)
                matrices.copy_(orthogonalize(matrices) * (UPDATE_RMS * math.sqrt(max(rows, columns))))
                start = stop
        dist.all_to_all_single(shards, whole, to_owners, from_all, group=self.group)
        return shards
