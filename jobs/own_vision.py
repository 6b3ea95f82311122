#!/usr/bin/env python
"""A small image classifier with BatchNorm under DDP. The marked lines make it elastic."""

import argparse
from pathlib import Path

import ray.train.torch
import torch
import torch.nn.functional as F
from torch import nn

import forge_ray  # elastic

ROWS_PER_WORKER, CLASSES, SIDE = 32, 10, 16


def load_batch(step: int, rank: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Images and their labels. Each class is one pattern under heavy noise."""
    patterns = torch.randn(CLASSES, 3, SIDE, SIDE, generator=torch.Generator().manual_seed(0))
    generator = torch.Generator().manual_seed(hash((step, rank)))
    labels = torch.randint(CLASSES, (ROWS_PER_WORKER,), generator=generator)
    return patterns[labels] + 4 * torch.randn(ROWS_PER_WORKER, 3, SIDE, SIDE, generator=generator), labels


def convolution(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, 3, stride=2, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()
    )


def train(config: dict) -> None:
    rank, device = ray.train.get_context().get_world_rank(), ray.train.torch.get_device()

    torch.manual_seed(0)
    head = nn.Linear(32 * (SIDE // 4) ** 2, CLASSES)
    model = nn.Sequential(convolution(3, 16), convolution(16, 32), nn.Flatten(), head)
    model = ray.train.torch.prepare_model(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)

    state = {"model": model, "optimizer": optimizer}
    for step in forge_ray.steps(config["steps"], **state):  # elastic
        images, labels = load_batch(step, rank)
        loss = F.cross_entropy(model(images.to(device)), labels.to(device))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        ray.train.report({"step": step, "loss": loss.item()})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--storage", default=str(Path.home() / "forge-runs"))
    parser.add_argument("--name", default="own-vision")
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--min-workers", type=int, default=1)
    parser.add_argument("--max-workers", type=int, default=2)
    parser.add_argument("--gpu", action="store_true", help="give each worker a GPU")
    args = parser.parse_args()
    workers = (args.min_workers, args.max_workers)
    forge_ray.ElasticTrainer(  # elastic
        train,
        train_loop_config={"steps": args.steps},
        scaling_config=ray.train.ScalingConfig(num_workers=workers, use_gpu=args.gpu),
        run_config=ray.train.RunConfig(name=args.name, storage_path=args.storage),
    ).fit()
