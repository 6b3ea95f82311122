"""Every recipe and preset on five kinds of GPU: peak memory against the estimate, and waits for the host.

    make null-gpu
    tests/cuda/null_gpu/run .venv .venv/bin/python -m benchmarks.cards [--cards T4] [--jobs tiny]

It runs on the stand-in driver, whose allocator and choice of kernels are torch's own. Nothing is computed.
"""

import argparse
import json
import os
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist

from forge_ray.config import Job
from forge_ray.config.parse import parse_assignments, updated
from forge_ray.data.batch import Batch
from forge_ray.elastic.status import CUDA_ENVIRONMENT, Machine
from forge_ray.elastic.worker.gpu_check import describe_gpu
from forge_ray.errors import BadInput
from forge_ray.models.args import PRESETS
from forge_ray.models.shape import resolve_model
from forge_ray.train.admission import Admission
from forge_ray.train.engine import Engine
from forge_ray.train.layout import choose_layout, with_recomputation_settled, workers_like
from forge_ray.train.memory import GIB
from tests.cuda.driver import driver

CHECKOUT = Path(__file__).parents[1]
CARDS = {
    "T4": "Tesla T4,7,5,14.6",
    "L4": "NVIDIA L4,8,9,22.0",
    "A100": "NVIDIA A100-SXM4-40GB,8,0,39.4",
    "H100": "NVIDIA H100 80GB HBM3,9,0,79.2",
    "B200": "NVIDIA B200,10,0,178.4",
}
RECIPES = [
    "tiny",
    "own_model",
    "smollm2_continued",
    "moe_small",
    "llama_1b",
    "dclm_1b",
    "llama_8b",
    "llama_8b_32k",
]
# Recipes get a vocabulary like GPT-2's, and presets Llama 3's.
RECIPE_VOCABULARY, PRESET_VOCABULARY = 49_152, 128_256


def job_named(name):
    """A recipe or a preset, and any settings after it."""
    name, *settings = name.split()
    if name.endswith(".py"):
        job, vocabulary = import_module(f"jobs.{name.removesuffix('.py')}").recipe(), RECIPE_VOCABULARY
    else:
        job = updated(Job(), {"model.preset": name, "data.seq_len": 2048, "train.global_batch": 64})
        vocabulary = PRESET_VOCABULARY
    job = updated(job, parse_assignments(settings))
    if name in ("tiny.py", "own_model.py"):  # they read the built-in corpus
        vocabulary = 257
    return job.model_copy(update={"model": resolve_model(job.model, vocabulary)})


def measure(job):
    """The third step as rank 0 of `min_workers` on one node, or the refusal."""
    machine = Machine("node", "host", "", 0, **describe_gpu(0))
    try:
        job, spec = Admission(job).check(machine, job.cluster.min_workers)
    except BadInput as refusal:
        return {"refusal": str(refusal)}
    job, workers = with_recomputation_settled(job, [spec]), job.cluster.min_workers
    layout = choose_layout(job, workers_like(spec, workers))
    micro_batch, estimate = layout.micro_batches[0], layout.device_bytes
    job = updated(job, {"train.micro_batch": micro_batch, "train.reshard": layout.replicas[0].reshards})
    # Two full micro-batches, and a shorter one if the job has any. More would add nothing new.
    rows = job.train.rows_per_rank(workers)
    rows = min(rows, 3 * micro_batch - 1 if rows % micro_batch else 2 * micro_batch)
    tokens = np.zeros((rows, job.data.seq_len), np.int64)
    documents = (tokens + np.arange(job.data.seq_len) // 500) if job.data.mask_documents else None
    torch.backends.cuda.enable_math_sdp(False)  # so that needing it is an error
    torch.compiler.reset()
    device = torch.device("cuda", 0)
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=workers, device_id=device)
    engine = Engine(updated(job, {"train.global_batch": rows * job.train.teams(workers)}), device, 1)
    for step in (1, 2, 3):
        torch.cuda.reset_peak_memory_stats()
        waits = driver.syncs
        engine.step(step, Batch(tokens, tokens, tokens[:, 0], documents)).wait()
    figures = {"peak": torch.cuda.max_memory_allocated(), "waits": driver.syncs - waits}
    engine.close()
    dist.destroy_process_group()
    return figures | {"estimate": estimate, "micro_batch": micro_batch, "dtype": job.train.dtype}


def on_card(card, names):
    """Each job's figures, from a process of the card's own."""
    command, variables = (
        [sys.executable, "-m", "benchmarks.cards", "--here", *names],
        {"NULL_GPU": CARDS[card]} | CUDA_ENVIRONMENT,
    )
    with subprocess.Popen(
        command, env=os.environ | variables, cwd=CHECKOUT, stdout=subprocess.PIPE
    ) as process:
        yield from zip(names, map(json.loads, process.stdout), strict=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--cards", nargs="+", choices=CARDS, default=CARDS)
    parser.add_argument("--jobs", nargs="+", default=[*(f"{name}.py" for name in RECIPES), *PRESETS])
    parser.add_argument("--here", nargs="+", help=argparse.SUPPRESS)
    options = parser.parse_args()
    for name in options.here or []:
        print(json.dumps(measure(job_named(name))), flush=True)
    names = [name + mask for name in options.jobs for mask in ("", " data.mask_documents=true")]
    for card in [] if options.here else options.cards:
        for name, found in on_card(card, names):
            line = found.get("refusal") or (
                f"{found['dtype']}, micro-batch {found['micro_batch']}: peak {found['peak'] / GIB:.2f} GiB, "
                f"estimate {found['estimate'] / found['peak'] - 1:+.1%}, {found['waits']} wait(s)"
            )
            print(f"{card:5}{name:48}{line}", flush=True)


if __name__ == "__main__":
    main()
