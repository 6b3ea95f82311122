"""Tokens and time that Muon needs to reach AdamW's final held-out loss, each at its best learning rate.

    python benchmarks/convergence.py [--data DATASET] [--steps 240] [--results FILE]

Every run has a whole schedule, decay included. Muon's is shortened until it falls short of AdamW's loss, and
the crossing is interpolated. With --results, finished runs are kept and a second call goes on from there.
"""

import argparse
import json
import time
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist

from forge_ray.config import Data, Job, Model, Optimizer, Train
from forge_ray.data.stream import Stream
from forge_ray.models.shape import resolve_model
from forge_ray.train.device import keep_freed_memory
from forge_ray.train.engine import Engine

MODEL = Model(dim=128, n_layers=4, n_heads=4, n_kv_heads=2, ffn_dim=384)
ROWS, SEQ_LEN = 32, 128
FIRST_RATES = {"adamw": 2e-3, "muon": 8e-3}
SHORTER = (0.5, 0.35, 0.25)
DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")


def train(data, name, lr, steps):
    """The held-out loss, and seconds: of the processor on a CPU, of the wall on a GPU."""
    job = Job(
        data=Data(path=data, seq_len=SEQ_LEN),
        train=Train(steps=steps, global_batch=ROWS, compile=True),
        optimizer=Optimizer(name=name, lr=lr, warmup_steps=steps // 10),
    )
    stream = Stream(job)
    engine = Engine(job.model_copy(update={"model": resolve_model(MODEL, stream.vocab_size)}), DEVICE, 1)
    engine.initialize()
    clock = time.process_time if DEVICE.type == "cpu" else time.perf_counter
    engine.step(1, stream.batch(1, range(ROWS))).wait()  # compiles
    start = clock()
    for step in range(2, steps + 1):
        pending = engine.step(step, stream.batch(step, range(ROWS)))
    pending.wait()
    seconds = (clock() - start) * steps / (steps - 1)
    loss = engine.evaluate({"text": stream.held_out(stream.names[0])})["eval/loss"]
    engine.close()
    return loss, seconds


def best_rate(loss_at, rate):
    """Double or halve until both neighbours are worse."""
    while (better := min((rate, rate / 2, rate * 2), key=loss_at)) != rate:
        rate = better
    return rate


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "--data", help="a prepared dataset with a held-out split; default: the built-in corpus"
    )
    parser.add_argument("--steps", type=int, default=240)
    parser.add_argument("--results", type=Path)
    options = parser.parse_args()
    known = json.loads(options.results.read_text()) if options.results and options.results.exists() else {}
    keep_freed_memory()
    dist.init_process_group(
        "gloo" if DEVICE.type == "cpu" else "nccl", store=dist.HashStore(), rank=0, world_size=1
    )

    def run(name, lr, steps=options.steps):
        key = f"{options.data or 'built-in'}: {name}, lr {lr:g}, {steps} steps"
        if key not in known:
            known[key] = train(options.data, name, lr, steps)
            print(f"{key}: loss {known[key][0]:.4f} in {known[key][1]:.1f} s", flush=True)
            if options.results:
                options.results.write_text(json.dumps(known, indent=1))
        return known[key]

    best = {name: best_rate(lambda lr, name=name: run(name, lr)[0], lr) for name, lr in FIRST_RATES.items()}
    target, adamw_seconds = run("adamw", best["adamw"])
    tokens = options.steps * ROWS * SEQ_LEN
    print(f"AdamW, lr {best['adamw']:g}: loss {target:.4f} after {tokens:,} tokens and {adamw_seconds:.1f} s")
    curve = [(*run("muon", best["muon"]), options.steps)]
    for share in SHORTER:
        if curve[-1][0] <= target:
            steps = round(share * options.steps)
            curve.append((*run("muon", best["muon"], steps), steps))
    losses, seconds, steps = zip(*curve, strict=True)
    if losses[0] > target:
        print(f"Muon, lr {best['muon']:g}: only {losses[0]:.4f} after as many tokens")
    else:
        needed, took = np.interp(target, losses, steps), np.interp(target, losses, seconds)
        print(
            f"Muon, lr {best['muon']:g}: the same loss after {needed * ROWS * SEQ_LEN:,.0f} tokens and "
            f"{took:.1f} s: {options.steps / needed:.2f}x fewer tokens, {adamw_seconds / took:.2f}x less time"
        )
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
