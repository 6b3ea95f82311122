#!/usr/bin/env python
"""A transformers model under FSDP2, with your own loss and loader. The marked lines make it elastic."""

import argparse
from pathlib import Path

import ray.train.torch
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.fsdp import fully_shard
from transformers import LlamaConfig, LlamaForCausalLM

import forge_ray  # elastic

BATCH, LENGTH = 16, 64
SIZES = {"hidden_size": 64, "intermediate_size": 192, "num_hidden_layers": 2, "num_attention_heads": 4}


def load_batch(text: torch.Tensor, step: int) -> torch.Tensor:
    """It depends only on the step, so a restart or a resize changes no batch."""
    windows = text.unfold(0, LENGTH + 1, 1)
    return windows[torch.randint(len(windows), (BATCH,), generator=torch.Generator().manual_seed(step))]


def train(config: dict) -> None:
    context, device = ray.train.get_context(), ray.train.torch.get_device()
    rank, world_size = context.get_world_rank(), context.get_world_size()
    text = torch.tensor(list(Path(torch.__file__).read_bytes()))

    torch.manual_seed(0)
    model = LlamaForCausalLM(LlamaConfig(vocab_size=256, use_cache=False, **SIZES))
    mesh = dist.init_device_mesh(device.type, (world_size,))
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, config["steps"])

    state = {"model": model, "optimizer": optimizer, "schedule": schedule}
    for step in forge_ray.steps(config["steps"], **state):  # elastic
        rows = load_batch(text, step)[rank::world_size].to(device)
        logits, targets = model(rows[:, :-1]).logits, rows[:, 1:]
        # Workers may have unequal numbers of rows, so each takes its share of the whole batch's mean.
        share = F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="sum") / (BATCH * LENGTH)
        (share * world_size).backward()  # FSDP divides the gradients by the world size
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        dist.all_reduce(loss := share.detach())
        ray.train.report({"step": step, "loss": loss.item(), "tokens": targets.numel()})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--storage", default=str(Path.home() / "forge-runs"))
    parser.add_argument("--name", default="own-loop")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--min-workers", type=int, default=1)
    parser.add_argument("--max-workers", type=int, default=2)
    parser.add_argument("--gpu", action="store_true", help="give each worker a GPU")
    args = parser.parse_args()
    if args.max_workers > BATCH:
        parser.error(f"--max-workers is above the batch's {BATCH} rows")
    workers = (args.min_workers, args.max_workers)
    forge_ray.ElasticTrainer(  # elastic
        train,
        train_loop_config={"steps": args.steps},
        scaling_config=ray.train.ScalingConfig(num_workers=workers, use_gpu=args.gpu),
        run_config=ray.train.RunConfig(name=args.name, storage_path=args.storage),
    ).fit()
