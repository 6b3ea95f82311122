#!/usr/bin/env python
"""Llama 3.1 8B's shape from scratch: 168 billion tokens on 8 to 64 GPUs of 80 GB. Set data.path."""

from forge_ray import main
from forge_ray.config import Checkpoint, Cluster, Data, Eval, Job, Metrics, Model, Optimizer, Run, Train


def recipe() -> Job:
    return Job(
        run=Run(name="llama-8b"),
        model=Model(preset="llama-8b"),
        data=Data(seq_len=4096),
        train=Train(steps=80_000, global_batch=512),
        optimizer=Optimizer(lr=3e-4, warmup_steps=2_000),
        eval=Eval(every_steps=1_000),
        cluster=Cluster(min_workers=8, max_workers=64),
        checkpoint=Checkpoint(keep_every=10_000),
        metrics=Metrics(enable_wandb=True),
    )


TRIAL = {
    "run.name": "llama-8b-trial",
    "train.steps": 30,
    "train.global_batch": 64,
    "optimizer.warmup_steps": 10,
    "eval.every_steps": None,
}

if __name__ == "__main__":
    main(recipe, trial=TRIAL)
