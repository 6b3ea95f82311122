#!/usr/bin/env python
"""A mixture of experts, 2 of 16 per token, with Muon: 5 billion tokens on 1 to 8 GPUs. Set data.path."""

from forge_ray import main
from forge_ray.config import Cluster, Data, Eval, Job, Model, Optimizer, Run, Train


def recipe() -> Job:
    return Job(
        run=Run(name="moe-small"),
        model=Model(preset="moe-small"),
        data=Data(seq_len=2048),
        train=Train(steps=10_000, global_batch=256),
        optimizer=Optimizer(name="muon", lr=2e-3, warmup_steps=500),
        eval=Eval(every_steps=500),
        cluster=Cluster(min_workers=1, max_workers=8),
    )


TRIAL = {
    "run.name": "moe-small-trial",
    "train.steps": 30,
    "train.global_batch": 8,
    "optimizer.warmup_steps": 10,
    "eval.every_steps": None,
}

if __name__ == "__main__":
    main(recipe, trial=TRIAL)
