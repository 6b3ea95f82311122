"""Cross-entropy that makes a few logits at a time, and the module that gives a micro-batch's loss."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from forge_ray.config import Job
from forge_ray.data.batch import IGNORE
from forge_ray.models import moe
from forge_ray.models.attention import Documents
from forge_ray.models.shape import is_custom
from forge_ray.profiling.timer import Stopwatch
from forge_ray.train.layout import tokens_per_chunk
from forge_ray.train.parallelize import compile_for_any_rows

Kernel = Callable[[Tensor, Tensor, float], tuple[Tensor, Tensor]]


class LossOutput(NamedTuple):
    objective: Tensor  # summed over counted tokens, with the auxiliary losses
    row_losses: Tensor  # [rows], float64: the cross-entropy, summed over each row's counted tokens
    routing: Tensor | None  # [layers, 2 + n_experts], each row weighted by its counted tokens


def token_losses(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Each token's cross-entropy and log-partition, both 0 where it does not count."""
    counted = targets != IGNORE
    log_partition = logits.float().logsumexp(dim=-1)
    correct = logits.gather(-1, targets.clamp(min=0)[..., None])[..., 0]
    return (log_partition - correct) * counted, log_partition * counted


def losses_and_gradient(logits: Tensor, targets: Tensor, z_loss: float) -> tuple[Tensor, Tensor]:
    """The gradient is that of the summed cross-entropy plus `z_loss` times the squared log-partitions."""
    losses, log_partition = token_losses(logits, targets)
    gradient = (logits - log_partition[:, None]).exp_()
    if z_loss:
        gradient *= 1 + 2 * z_loss * log_partition[:, None]
    is_target = torch.arange(logits.shape[1], device=logits.device) == targets[:, None]
    gradient = torch.where(targets[:, None] != IGNORE, gradient - is_target.float(), 0)
    return losses, gradient.type_as(logits)


class _HeadLoss(torch.autograd.Function):
    """Takes each chunk's gradients while its logits exist, so they are neither kept nor made twice."""

    @staticmethod
    def forward(
        ctx: Any, features: Tensor, head: Tensor, targets: Tensor, z_loss: float, kernel: Kernel
    ) -> tuple[Tensor, Tensor]:
        features_gradient, head_gradient = torch.empty_like(features), torch.empty_like(head)
        losses = torch.empty_like(targets, dtype=torch.float32)
        size = tokens_per_chunk(len(head), head.device.type)
        for start in range(0, len(targets), size):
            chunk = slice(start, start + size)
            inputs = features[chunk]
            losses[chunk], gradient = kernel(inputs @ head.T, targets[chunk].clone(), z_loss)
            torch.mm(gradient, head, out=features_gradient[chunk])
            head_gradient.addmm_(gradient.T, inputs, beta=1 if start else 0)
            del gradient
        ctx.gradients = features_gradient, head_gradient
        ctx.mark_non_differentiable(losses)
        return losses.sum(), losses

    @staticmethod
    def backward(ctx: Any, scale: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        gradients, ctx.gradients = ctx.gradients, None
        return *(gradient.mul_(scale) for gradient in gradients), None, None, None


class LossModule(nn.Module):
    """FSDP's root: the loss is inside its forward, where the head's weight is whole."""

    def __init__(
        self, network: Any, job: Job, dtype: torch.dtype, stopwatch: Stopwatch, compiles: bool = False
    ) -> None:
        super().__init__()
        self.network, self.job, self.dtype, self.stopwatch = network, job, dtype, stopwatch
        self.kernel: Kernel = compile_for_any_rows(losses_and_gradient) if compiles else losses_and_gradient

    def forward(self, inputs: Tensor, targets: Tensor, documents: Documents | None) -> LossOutput:
        model, train, routing = self.job.model, self.job.train, None
        # A user's code may mix float32 tensors with bf16 ones.
        mixes = is_custom(model) and self.dtype != torch.float32
        with torch.autocast(inputs.device.type, torch.bfloat16, enabled=mixes):
            if model.module:
                logits = self.network(inputs) if documents is None else self.network(inputs, documents.ids)
            else:
                # Evaluation keeps no activations, so it needs no team.
                team_size = train.context_parallel if torch.is_grad_enabled() else 1
                features, routing = self.network.features(inputs, documents, team_size)
        with self.stopwatch.running():
            if model.module:
                losses, log_partition = token_losses(logits, targets)
                objective = losses.sum() + train.z_loss * log_partition.square().sum()
            else:
                objective, losses = self._head_loss(features.to(self.dtype).flatten(0, 1), targets.flatten())
        if routing is not None:
            routing = (routing * (targets != IGNORE).sum(dim=1)[:, None, None]).sum(dim=0)
            objective = objective + train.balance_loss * routing[:, moe.BALANCE_LOSS].mean()
            objective = objective + train.router_z_loss * routing[:, moe.Z_LOSS].mean()
            routing = routing.detach()
        return LossOutput(
            objective, losses.detach().view_as(targets).sum(dim=1, dtype=torch.float64), routing
        )

    def _head_loss(self, features: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        head = self.network.head_weight
        if torch.is_grad_enabled():
            return _HeadLoss.apply(features, head, targets, self.job.train.z_loss, self.kernel)
        size = tokens_per_chunk(len(head), head.device.type)
        chunks = zip(features.split(size), targets.split(size), strict=True)
        losses = torch.cat([token_losses(inputs @ head.T, wanted)[0] for inputs, wanted in chunks])
        return losses.sum(), losses
