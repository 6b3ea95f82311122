"""AdamW on a rank's shards, as plain tensors, with Muon for the blocks' matrices if the job asks."""

from itertools import chain
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from forge_ray.checkpoint.state import Shard
from forge_ray.config import Optimizer
from forge_ray.train.optimizers.muon import Muon

BETA1 = 0.9
EPSILON = 1e-8
CPU_VECTOR = 16  # floats


def squared_norm(tensors: list[Tensor]) -> Tensor:
    """Row by row, then in float64: the sharding does not matter, and a long float32 sum would drift."""
    rows = [torch.linalg.vector_norm(each, dim=-1) if each.ndim > 1 else each for each in tensors]
    return torch.cat([each.flatten() for each in rows]).double().square().sum()


def _in_whole_vectors(shard: Tensor) -> Tensor:
    """A CPU rounds differently past the last whole vector, so unequally sharded replicas would drift."""
    missing = -shard.numel() % CPU_VECTOR
    return nn.functional.pad(shard.flatten(), (0, missing)) if missing and shard.is_cpu else shard


class ShardedOptimizer:
    def __init__(
        self,
        settings: Optimizer,
        weights: dict[str, Shard],
        matrices: dict[str, tuple[int, ...]],
        group: dist.ProcessGroup,
        dtype: torch.dtype,
    ) -> None:
        """`weights` are the trainable ones. `matrices` names those that suit Muon, with their parts."""
        self.settings = settings
        matrices = matrices if settings.name == "muon" else {}
        self.muon = Muon({name: weights[name] for name in matrices}, matrices, group, dtype)
        self.weights = {name: weight for name, weight in weights.items() if name not in matrices}
        self.exp_avg = {name: torch.zeros_like(weight.local) for name, weight in self.weights.items()}
        self.exp_avg_sq = {name: torch.zeros_like(weight.local) for name, weight in self.weights.items()}
        self.updates = torch.zeros((), device=next(iter(weights.values())).local.device)
        self.shapes = {name: weight.shape for name, weight in weights.items()}

    def state(self) -> dict[str, Shard]:
        kinds = {"exp_avg": self.exp_avg, "exp_avg_sq": self.exp_avg_sq, "momentum": self.muon.momentum}
        return {"optimizer/updates": Shard(self.updates, ())} | {
            f"optimizer/{kind}/{name}": Shard(tensor, self.shapes[name])
            for kind, tensors in kinds.items()
            for name, tensor in tensors.items()
        }

    def step(self, gradients: dict[str, Tensor], divisor: Tensor, skip: Tensor, lr: float) -> None:
        """Apply `gradients / divisor`, or leave everything as it is where the device finds `skip` true."""
        self.updates += ~skip
        for decays in (True, False):  # norms and biases do not decay
            names = [
                name
                for name, weight in self.weights.items()
                if weight.local.numel() and (weight.local.ndim > 1) == decays
            ]
            if not names:
                continue
            shards = [
                [self.weights[name].local for name in names],
                *([kind[name] for name in names] for kind in (gradients, self.exp_avg, self.exp_avg_sq)),
            ]
            padded = [list(map(_in_whole_vectors, kind)) for kind in shards]
            torch._fused_adamw_(
                padded[0],
                padded[1],
                padded[2],
                padded[3],
                [],
                [self.updates] * len(names),
                lr=lr,
                beta1=BETA1,
                beta2=self.settings.beta2,
                weight_decay=self.settings.weight_decay if decays else 0.0,
                eps=EPSILON,
                amsgrad=False,
                maximize=False,
                grad_scale=divisor,
                found_inf=skip.float(),
            )
            for shard, copy in zip(chain(*shards), chain(*padded), strict=True):
                if copy is not shard:
                    shard.copy_(copy[: shard.numel()].view_as(shard))
        self.muon.step(gradients, divisor, skip, lr, self.settings.weight_decay)


def hidden_matrices(network: nn.Module, blocks: list[nn.Module]) -> dict[str, tuple[int, ...]]:
    """The blocks' linear maps by name, each with the rows of its parts. A router is more like a head."""
    inside: dict[Any, tuple[int, ...]] = {
        module.weight: getattr(module, "parts", (module.out_features,))
        for block in blocks
        for name, module in block.named_modules()
        if isinstance(module, nn.Linear) and module.weight.requires_grad and not name.endswith("router")
    }
    return {name: inside[weight] for name, weight in network.named_parameters() if weight in inside}
