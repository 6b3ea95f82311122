#!/usr/bin/env python
"""DCLM's 1B-1x setting: 1.44 billion parameters on 28.8 billion tokens. Set data.path.

Prepare the data with the GPT-NeoX tokenizer. Our model differs from DCLM's in these ways:
RMSNorm for its LayerNorm, QK-norm over each head, and the initial weights of docs/models.md.
"""

from forge_ray import main
from forge_ray.config import Cluster, Data, Eval, Job, Metrics, Model, Optimizer, Run, Train


def recipe() -> Job:
    return Job(
        run=Run(name="dclm-1b"),
        model=Model(preset="dclm-1b", vocab_size=50_432),
        data=Data(seq_len=2048),
        train=Train(steps=54_923, global_batch=256, z_loss=1e-4),
        optimizer=Optimizer(
            lr=3e-3, schedule="cosine", warmup_steps=5_000, final_lr_share=0.01, weight_decay=0.033
        ),
        eval=Eval(every_steps=1_000),
        cluster=Cluster(min_workers=1, max_workers=16),
        metrics=Metrics(enable_wandb=True),
    )


TRIAL = {
    "run.name": "dclm-1b-trial",
    "train.steps": 30,
    "train.global_batch": 8,
    "optimizer.warmup_steps": 10,
    "eval.every_steps": None,
}

if __name__ == "__main__":
    main(recipe, trial=TRIAL)
