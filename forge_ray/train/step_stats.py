"""A step's statistics: added up on the device, summed over ranks once, read when someone asks."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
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
    exchange_sec: float | None  # between replicas, with the wait for the last one to begin
    sent_bytes: int | None  # to other replicas
    source_loss_sums: list[float]  # over all ranks, as are the fields below
    source_tokens: list[int]
    extra: dict[str, float]


class Totals(NamedTuple):
    """A step's sums over all ranks, still on the device, and this rank's own counts."""

    sums: dict[str, Tensor]
    own_loss_tokens: int
    own_tokens: int

    @property
    def tokens(self) -> Tensor:
        return self.sums["tokens"].sum()

    @property
    def norm(self) -> Tensor:
        """Of the mean gradient."""
        return self.sums["norm"]

    @property
    def is_skipped(self) -> Tensor:
        return _is_skipped(self.sums)


class StepStats:
    """Everything that ranks must add up in a step. All tensors are float64."""

    def __init__(self, n_sources: int, device: torch.device) -> None:
        self._device, self._counted, self._tokens = device, np.zeros(n_sources), 0
        self._sums = {"losses": torch.zeros(n_sources, dtype=torch.float64, device=device)}

    def count(self, batch: Batch) -> None:
        self._counted += np.bincount(batch.sources, (batch.targets != IGNORE).sum(axis=1), len(self._counted))
        self._tokens += batch.inputs.size

    def add(self, output: LossOutput, sources: Tensor) -> None:
        self._sums["losses"].index_add_(0, sources, output.row_losses)
        if output.routing is not None:
            self._sums["routing"] = self._sums.get("routing", 0) + output.routing.double()

    def all_reduce(self, squared_norm: Tensor, all_reduce: Callable[[Tensor], object]) -> Totals:
        """This rank's own sums stay as they are, since a step that is cut short is reduced again."""
        tokens = to_device(torch.from_numpy(self._counted.copy()), self._device)
        own = self._sums | {"tokens": tokens, "squared_norm": squared_norm}
        all_reduce(flat := _flatten(own))
        sums = _unflatten(flat, own)
        sums |= {
            "local_loss": own["losses"].sum(),
            "norm": sums["squared_norm"].sqrt() / sums["tokens"].sum(),
        }
        return Totals(sums, int(self._counted.sum()), self._tokens)


class Waits(NamedTuple):
    compute: list[Interval]
    copy: list[Interval]
    exchange: list[Interval]


class PendingStep:
    """A step that the device may still be working on."""

    def __init__(
        self, step: int, lr: float, totals: Totals, clock: DeviceClock, waits: Waits, sent_bytes: int | None
    ) -> None:
        self.step, self._lr, self._totals, self._clock = step, lr, totals, clock
        self._waits, self._sent_bytes = waits, sent_bytes
        flat = _flatten(totals.sums)
        self._on_host = flat.to("cpu", non_blocking=True)
        self._end = DeviceEvent(flat.device)
        self._result: StepResult | None = None

    def wait(self) -> StepResult:
        self._result = self._result or self._read(self._clock.wait_for(self._end))
        return self._result

    def _read(self, ended: float) -> StepResult:
        totals, waits, sums = self._totals, self._waits, _unflatten(self._on_host, self._totals.sums)
        tokens, own = sums["tokens"].sum(), totals.own_loss_tokens
        return StepResult(
            step=self.step,
            ended=ended,
            loss=float(sums["losses"].sum() / tokens),
            local_loss=float(sums["local_loss"]) / own if own else math.nan,
            loss_tokens=own,
            tokens=totals.own_tokens,
            grad_norm=float(sums["norm"]),
            lr=self._lr,
            skipped=bool(_is_skipped(sums)),
            compute_sec=seconds_in(waits.compute) if totals.own_tokens else None,
            copy_wait_sec=seconds_in(waits.copy),
            exchange_sec=seconds_in(waits.exchange) if waits.exchange else None,
            sent_bytes=self._sent_bytes,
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
