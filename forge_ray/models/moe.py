"""A mixture of experts: top-k routing, grouped matmuls, no dropped tokens."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from forge_ray.models.args import ModelArgs
from forge_ray.models.kernels.grouped_matmul import grouped_matmul
from forge_ray.models.layers import Projection, swiglu

# Columns of a layer's routing statistics. They are per sequence, so no split of the batch changes them.
BALANCE_LOSS = 0  # 1 where the experts share the sequence evenly
Z_LOSS = 1
LOADS = slice(2, None)  # each expert's share of the sequence


@torch.library.custom_op("forge_ray::argsort", mutates_args=())
def _argsort(values: Tensor) -> Tensor:
    """Hidden from the compiler, which would make one graph for few tokens and another for many."""
    return values.argsort(stable=True)


_argsort.register_fake(lambda values: torch.empty_like(values))


class Experts(nn.Module):
    def __init__(self, sizes: ModelArgs) -> None:
        super().__init__()
        self.n_experts, self.top_k = sizes.n_experts, sizes.top_k
        self.router = Projection(sizes.dim, [sizes.n_experts])
        self.gate_up = Projection(sizes.dim, [sizes.ffn_dim] * 2 * sizes.n_experts)
        self.down = Projection(sizes.ffn_dim, [sizes.dim] * sizes.n_experts)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The output, and the routing statistics as [rows, 2 + n_experts]."""
        scores = F.linear(x.float(), self.router.weight.float()).float()  # bf16 would tie too many scores
        probabilities = scores.softmax(dim=-1)
        weights, chosen = probabilities.topk(self.top_k, dim=-1)
        weights = weights / weights.sum(dim=-1, keepdim=True)
        # Unlike bincount, this needs no answer from the device.
        counts = (chosen.flatten(1)[..., None] == torch.arange(self.n_experts, device=x.device)).sum(dim=1)

        by_expert = _argsort(chosen.flatten())
        ends = counts.sum(dim=0).cumsum(dim=0).int()
        routed = x.flatten(0, 1).index_select(0, by_expert // self.top_k)
        routed = self._grouped(swiglu(self._grouped(routed, self.gate_up, ends)), self.down, ends)
        by_token = routed.index_select(0, _argsort(by_expert)).view(*chosen.shape, -1)
        output = (by_token * weights[..., None].type_as(x)).sum(dim=2)

        loads = counts / (x.shape[1] * self.top_k)
        balance = self.n_experts * (loads * probabilities.mean(dim=1)).sum(dim=-1, keepdim=True)
        z_loss = scores.logsumexp(dim=-1).square().mean(dim=1, keepdim=True)
        return output, torch.cat([balance, z_loss, loads], dim=-1)

    def _grouped(self, x: Tensor, stacked: Projection, ends: Tensor) -> Tensor:
        weight = stacked.weight.unflatten(0, (self.n_experts, -1))
        return grouped_matmul(x.type_as(weight), weight, ends)
