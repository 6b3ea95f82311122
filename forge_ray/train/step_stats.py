"""A step's statistics: added up on the device, summed over ranks once, read when someone asks."""

import math
from dataclasses import dataclass

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from forge_ray.data.batch import IGNORE, Batch
from forge_ray.models import moe
from forge_ray.profiling.timer import DeviceClock, DeviceEvent, Interval, seconds_in
from forge_ray.train.device import to_device
from forge_ray.train.loss import LossOutput


@dataclass(frozen=True)
class StepResult:
    step: int
    ended: float  # Unix time on the device
    loss: float  # mean over all ranks' counted tokens
    local_loss: float  # NaN on a rank with no counted token
    loss_tokens: int  # this rank's counted tokens
    tokens: int  # this rank's processed tokens
    grad_norm: float  # before clipping
    lr: float
    skipped: bool
    compute_sec: float | None  # in this rank's blocks and loss, never in a collective
    copy_wait_sec: float  # that the device stood still for a copy of the state
    source_loss_sums: list[float]  # over all ranks, as are the fields below
    source_tokens: list[int]
    extra: dict[str, float]


class StepStats:
    """Everything that ranks must add up in a step. All tensors are float64."""

    def __init__(self, batch: Batch, n_sources: int, device: torch.device) -> None:
        counted = np.bincount(batch.sources, (batch.targets != IGNORE).sum(axis=1), n_sources)
        self.loss_tokens, self.tokens = int(counted.sum()), batch.inputs.size
        tokens = to_device(torch.from_numpy(counted).double(), device)
        self.sums = {"tokens": tokens, "losses": torch.zeros_like(tokens)}

    def add(self, output: LossOutput, sources: Tensor) -> None:
        self.sums["losses"].index_add_(0, sources, output.row_losses)
        if output.routing is not None:
            self.sums["routing"] = self.sums.get("routing", 0) + output.routing.double()

    def all_reduce(self, squared_norm: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The global token count, the mean gradient's norm, and whether to skip the step."""
        local_loss = self.sums["losses"].sum()
        self.sums["squared_norm"] = squared_norm
        flat = _flatten(self.sums)
        dist.all_reduce(flat)
        self.sums = _unflatten(flat, self.sums)
        tokens = self.sums["tokens"].sum()
        norm = self.sums["squared_norm"].sqrt() / tokens
        self.sums |= {"local_loss": local_loss, "norm": norm}
        return tokens, norm, _is_skipped(self.sums)


class PendingStep:
    """A step that the device may still be working on."""

    def __init__(
        self,
        step: int,
        lr: float,
        stats: StepStats,
        clock: DeviceClock,
        *,
        compute: list[Interval],
        copy_wait: list[Interval],
    ) -> None:
        self.step, self.lr, self.stats, self.clock = step, lr, stats, clock
        self.compute, self.copy_wait = compute, copy_wait
        flat = _flatten(stats.sums)
        self.on_host = flat.to("cpu", non_blocking=True)
        self.end = DeviceEvent(flat.device)

    def wait(self) -> StepResult:
        ended = self.clock.wait_for(self.end)
        stats, sums = self.stats, _unflatten(self.on_host, self.stats.sums)
        tokens = sums["tokens"].sum()
        return StepResult(
            step=self.step,
            ended=ended,
            loss=float(sums["losses"].sum() / tokens),
            local_loss=float(sums["local_loss"]) / stats.loss_tokens if stats.loss_tokens else math.nan,
            loss_tokens=stats.loss_tokens,
            tokens=stats.tokens,
            grad_norm=float(sums["norm"]),
            lr=self.lr,
            skipped=bool(_is_skipped(sums)),
            compute_sec=seconds_in(self.compute) if stats.tokens else None,
            copy_wait_sec=seconds_in(self.copy_wait),
            source_loss_sums=sums["losses"].tolist(),
            source_tokens=sums["tokens"].long().tolist(),
            extra=_routing_metrics(sums["routing"] / tokens) if "routing" in sums else {},
        )


def _is_skipped(sums: dict[str, Tensor]) -> Tensor:
    return ~(sums["norm"] + sums["losses"].sum()).isfinite()


def _routing_metrics(routing: Tensor) -> dict[str, float]:
    loads = routing[:, moe.LOADS]
    return {
        "moe/aux_loss": float(routing[:, moe.BALANCE_LOSS].mean()),
        "moe/router_z_loss": float(routing[:, moe.Z_LOSS].mean()),
        # The worst layer's: 1 is even, and 0.5 means that its busiest expert has twice the mean load.
        "moe/expert_balance": float((loads.mean(dim=1) / loads.amax(dim=1)).min()),
    }


def _flatten(tensors: dict[str, Tensor]) -> Tensor:
    return torch.cat([tensor.flatten() for tensor in tensors.values()])


def _unflatten(flat: Tensor, like: dict[str, Tensor]) -> dict[str, Tensor]:
    pieces = flat.split([tensor.numel() for tensor in like.values()])
    return {name: piece.view(like[name].shape) for name, piece in zip(like, pieces, strict=True)}
