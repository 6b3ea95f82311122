"""Loss on held-out data. The same samples count, whatever the number of workers."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch

from forge_ray.data.batch import IGNORE, rank_rows
from forge_ray.data.stream import HeldOut
from forge_ray.train.device import micro_batches
from forge_ray.train.loss import LossModule


class Ranks(NamedTuple):
    rank: int
    world_size: int
    all_reduce: Callable[[torch.Tensor], object]


ALONE = Ranks(0, 1, lambda _: None)


@torch.no_grad()
def evaluate(
    loss_module: LossModule,
    held_out: Mapping[str, HeldOut],
    limit: int | None,
    micro_batch: int,
    device: torch.device,
    ranks: Ranks = ALONE,
) -> dict[str, float]:
    """Scores the first `limit` sequences of each dataset. `eval/loss` is the mean over all their tokens."""
    if not held_out:
        return {}
    rank, world_size = ranks.rank, ranks.world_size
    sums = torch.zeros(len(held_out), 2, dtype=torch.float64, device=device)
    loss_module.eval()
    for samples, (loss, tokens) in zip(held_out.values(), sums, strict=True):
        total = min(len(samples), limit or len(samples))
        for first in range(0, total, micro_batch * world_size):
            mine = rank_rows(min(micro_batch * world_size, total - first), rank, world_size)
            (rows,) = micro_batches(samples.batch(range(first + mine.start, first + mine.stop)), 1, device)
            loss += loss_module(rows.inputs, rows.targets, rows.documents).row_losses.sum()
            tokens += (rows.targets != IGNORE).sum()
    loss_module.train()
    ranks.all_reduce(sums)
    by_suffix = {"": sums.sum(dim=0)} | {f"/{name}": row for name, row in zip(held_out, sums, strict=True)}
    metrics = {}
    for suffix, (loss, tokens) in by_suffix.items():
        if tokens:
            metrics[f"eval/loss{suffix}"] = float(loss / tokens)
            metrics[f"eval/perplexity{suffix}"] = float((loss / tokens).exp())
    return metrics
