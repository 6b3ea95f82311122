#!/usr/bin/env python
"""Llama 3.2 1B's shape from scratch: 21 billion tokens on 1 to 8 GPUs."""

from forge_ray import main
from forge_ray.config import Cluster, Data, Eval, Job, Metrics, Model, Optimizer, Run, Train


def recipe() -> Job:
    return Job(
        run=Run(name="llama-1b"),
        model=Model(preset="llama-1b"),
        data=Data(seq_len=2048),
        train=Train(steps=40_000, global_batch=256),
        optimizer=Optimizer(lr=6e-4, warmup_steps=2_000),
        eval=Eval(every_steps=1_000),
        cluster=Cluster(min_workers=1, max_workers=8),
        metrics=Metrics(enable_wandb=True),
    )


TRIAL = {
    "run.name": "llama-1b-trial",
    "train.steps": 30,
    "train.global_batch": 8,
    "optimizer.warmup_steps": 10,
    "eval.every_steps": None,
}

if __name__ == "__main__":
    main(recipe, trial=TRIAL)
