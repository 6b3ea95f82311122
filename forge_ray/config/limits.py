"""How far a setting may go in a job that is to run.

The sections themselves take more, so that a stored run opens whatever it was given.
"""

import re

from forge_ray.config.job import Job
from forge_ray.config.parse import flatten
from forge_ray.config.section import leaves
from forge_ray.errors import BadInput

LARGEST_NUMBER = 1e30  # float32 must hold it
MOST = {
    "model.dim": 2**17,
    "model.n_layers": 2**10,
    "model.n_heads": 2**12,
    "model.n_kv_heads": 2**12,
    "model.head_dim": 2**17,
    "model.ffn_dim": 2**20,
    "model.vocab_size": 2**24,
    "model.n_experts": 2**10,
    "data.seq_len": 2**24,
    "data.cache_gb": 10**6,
    "train.steps": 10**12,
    "train.global_batch": 2**20,
    "train.micro_batch": 2**20,
    "train.context_parallel": 2**12,
    "cluster.min_workers": 2**14,
    "cluster.cpus_per_worker": 2**10,
    "cluster.wait_seconds": 10**9,
    "metrics.window": 10**6,
}
LEAST = {
    "model.norm_eps": 1e-30,
    "model.rope_theta": 1,
    "cluster.cpus_per_worker": 0.001,
    "metrics.peak_tflops": 1e-6,
}
MOST_TOKENS_PER_STEP = 2**28
LONGEST_TEXT = 4096
CODE_FIELDS = ("model.source", "model.modules")
CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f-\x9f]")


def check_limits(job: Job) -> None:
    for key, setting in flatten(job).items():
        for value in [] if key in CODE_FIELDS else leaves(setting):
            if isinstance(value, str):
                _check_text(key, value)
            elif value is not None:
                _check_number(key, value)
    if (tokens := job.train.global_batch * job.data.seq_len) > MOST_TOKENS_PER_STEP:
        raise BadInput(
            f"train.global_batch times data.seq_len is {tokens:,} tokens a step, "
            f"and the limit is {MOST_TOKENS_PER_STEP:,}. Lower one of them."
        )


def _check_text(key: str, text: str) -> None:
    if len(text) > LONGEST_TEXT:
        raise BadInput(f"{key} has {len(text):,} characters, and the limit is {LONGEST_TEXT:,}.")
    if CONTROL_CHARACTER.search(text):
        raise BadInput(
            f"{key}: {text!r} has a control character. In TOML, put a path with backslashes in single quotes."
        )


def _check_number(key: str, number: float) -> None:
    if number > (most := MOST.get(key, LARGEST_NUMBER)):
        raise BadInput(f"{key} is {number:,}, and it can be at most {most:,}.")
    if number < (least := LEAST.get(key, 0)):
        raise BadInput(f"{key} is {number}, and it must be at least {least}.")
