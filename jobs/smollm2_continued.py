#!/usr/bin/env python
"""Continued training of SmolLM2-135M on 260 million tokens of your text.

Set data.path to a dataset prepared with --tokenizer HuggingFaceTB/SmolLM2-135M.
"""

from forge_ray import main
from forge_ray.config import Cluster, Data, Eval, Job, Model, Optimizer, Run, Train


def recipe() -> Job:
    return Job(
        run=Run(name="smollm2-continued"),
        model=Model(init_from="HuggingFaceTB/SmolLM2-135M"),
        data=Data(seq_len=2048),
        train=Train(steps=2_000, global_batch=64),
        optimizer=Optimizer(lr=3e-4, warmup_steps=100, weight_decay=0.01),
        eval=Eval(every_steps=200),
        cluster=Cluster(min_workers=1, max_workers=8),
    )


if __name__ == "__main__":
    main(recipe)
