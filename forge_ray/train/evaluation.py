"""Loss on held-out data. The same samples count, whatever the number of workers."""

from collections.abc import Mapping

import torch
import torch.distributed as dist

from forge_ray.data.batch import IGNORE, rank_rows
from forge_ray.data.stream import HeldOut
from forge_ray.train.device import micro_batches
from forge_ray.train.loss import LossModule


@torch.no_grad()
def evaluate(
    loss_module: LossModule,
    held_out: Mapping[str, HeldOut],
    limit: int | None,
    micro_batch: int,
    device: torch.device,
    group: dist.ProcessGroup | None = None,
) -> dict[str, float]:
    """Scores the first `limit` sequences of each dataset. `eval/loss` is the mean over all their tokens."""
    if not held_out:
        return {}
    rank, world_size = (group.rank(), group.size()) if group else (0, 1)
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
    if group:
        dist.all_reduce(sums, group=group)
    by_suffix = {"": sums.sum(dim=0)} | {f"/{name}": row for name, row in zip(held_out, sums, strict=True)}
    metrics = {}
    for suffix, (loss, tokens) in by_suffix.items():
        if tokens:
            metrics[f"eval/loss{suffix}"] = float(loss / tokens)
            metrics[f"eval/perplexity{suffix}"] = float((loss / tokens).exp())
    return metrics
