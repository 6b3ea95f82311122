"""Ray Train's documented elastic recipe at its default settings, around the same model and step as ours.

usage: stock_recipe.py FOLDER. It runs until it is killed, and logs its workers and steps in FOLDER.
"""

import json
import os
import sys
import tempfile
import time
from pathlib import Path

import ray
import ray.train
import torch
from ray.train.torch import TorchTrainer

# About 8 s of the tiny model. Saving more often than Ray Train polls its workers (2 s) would stall them.
CHECKPOINT_STEPS = 100


def train(config):
    from forge_ray.checkpoint.state import shard_rows
    from forge_ray.config import Job, Model, Train
    from forge_ray.data.batch import rank_rows
    from forge_ray.data.stream import Stream
    from forge_ray.models.shape import resolve_model
    from forge_ray.train.device import keep_freed_memory
    from forge_ray.train.engine import Engine

    context = ray.train.get_context()
    rank, world_size = context.get_world_rank(), context.get_world_size()
    keep_freed_memory()
    job = Job(model=resolve_model(Model(), 257), train=Train(steps=10**6, micro_batch=8))
    stream, engine = Stream(job), Engine(job, torch.device("cpu"), 1)
    tensors, first = engine.state().tensors, 1
    if checkpoint := ray.train.get_checkpoint():
        with checkpoint.as_directory() as folder:
            saved = [torch.load(file) for file in sorted(Path(folder).glob("*.pt"))]
        first = saved[0]["step"] + 1
        for name, shard in tensors.items():
            if shard.shape:
                rows = shard_rows(shard.shape[0], rank, world_size)
                shard.local.copy_(torch.cat([each[name] for each in saved])[rows.start : rows.stop])
            else:
                shard.local.copy_(saved[0][name])
    else:
        engine.initialize()

    workers = [None] * world_size
    me = {"pid": os.getpid(), "node_id": ray.get_runtime_context().get_node_id()}
    torch.distributed.all_gather_object(workers, me)
    rows = rank_rows(job.train.global_batch, rank, world_size)
    with (Path(config["folder"]) / "steps.jsonl").open("a", buffering=1) as log:
        for step in range(first, job.train.steps):
            started = time.time()
            engine.step(step, stream.batch(step, rows)).wait()
            if rank == 0:
                now = time.time()
                print(
                    json.dumps({"step": step, "time": now, "seconds": now - started, "workers": workers}),
                    file=log,
                )
            if step % CHECKPOINT_STEPS == 0:
                with tempfile.TemporaryDirectory() as folder:
                    shards = {name: shard.local.clone() for name, shard in tensors.items()}
                    torch.save({"step": step, **shards}, f"{folder}/{rank:03d}.pt")
                    ray.train.report({"step": step}, ray.train.Checkpoint.from_directory(folder))


if __name__ == "__main__":
    TorchTrainer(
        train,
        train_loop_config={"folder": sys.argv[1]},
        scaling_config=ray.train.ScalingConfig(num_workers=(1, 3)),
        run_config=ray.train.RunConfig(
            storage_path=sys.argv[1],
            failure_config=ray.train.FailureConfig(max_failures=-1),
            checkpoint_config=ray.train.CheckpointConfig(num_to_keep=3),
        ),
    ).fit()
