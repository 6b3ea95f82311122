#!/usr/bin/env python
"""A very small Llama on the built-in corpus. It trains on a laptop in under a minute."""

from forge_ray import main
from forge_ray.config import Data, Job, Model, Run, Train


def recipe() -> Job:
    return Job(
        run=Run(name="tiny"),
        model=Model(preset="tiny"),
        data=Data(seq_len=128),
        train=Train(steps=200, global_batch=8),
    )


if __name__ == "__main__":
    main(recipe)
