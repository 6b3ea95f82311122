#!/usr/bin/env python
"""Llama 3.1 8B's shape at 32,768 tokens: 10 billion tokens on 8 to 64 GPUs of 80 GB, four to a sequence.

Set data.path, and model.init_from to extend the context of a trained model.
"""

from forge_ray import main
from forge_ray.config import Cluster, Data, Eval, Job, Metrics, Model, Optimizer, Run, Train


def recipe() -> Job:
    return Job(
        run=Run(name="llama-8b-32k"),
        model=Model(preset="llama-8b"),
        data=Data(seq_len=32_768, mask_documents=True),
        train=Train(steps=5_000, global_batch=64, context_parallel=4),
        optimizer=Optimizer(lr=3e-5, warmup_steps=200),
        eval=Eval(every_steps=500, sequences=64),
        cluster=Cluster(min_workers=8, max_workers=64),
        metrics=Metrics(enable_wandb=True),
    )


TRIAL = {
    "run.name": "llama-8b-32k-trial",
    "train.steps": 30,
    "train.global_batch": 8,
    "optimizer.warmup_steps": 10,
    "eval.every_steps": None,
}

if __name__ == "__main__":
    main(recipe, trial=TRIAL)
