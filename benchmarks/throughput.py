"""Tokens per second and MFU of the bare engine, beside its peers. Needs no Ray.

    python -m benchmarks.throughput                    # llama-1b on a GPU, the 34M model on a CPU
    python -m benchmarks.throughput --gpus 1 2 4 8 --only ours
    python -m benchmarks.throughput --only ours-masked ours-fp8 torchtitan torchtitan-fp8 --profile

Each contender has its own processes. All compute in bf16 over float32 weights and fused AdamW, with clipping.
They are set up first and then take turns, so that a machine whose speed drifts treats all alike.
On GPUs, where they would not fit side by side, they run one after another.
"""

import argparse
import contextlib
import os
import statistics
import time

import numpy as np
import torch
import torch.distributed as dist
import torch.multiprocessing as mp

from benchmarks.peers import PEERS
from forge_ray.config import Data, Job, Model, Train
from forge_ray.config.parse import updated
from forge_ray.data.batch import Batch
from forge_ray.elastic.status import CUDA_ENVIRONMENT
from forge_ray.metrics.data_sheets import listed_peak
from forge_ray.models.shape import flops_per_token, resolve_model
from forge_ray.train.device import keep_freed_memory
from forge_ray.train.engine import Engine
from forge_ray.train.layout import WorkerSpec, choose_layout
from tests.support.servers import free_port

ON_GPU = torch.cuda.is_available()
OUR_SETTINGS = {
    "ours": {},
    "ours-eager": {"train.compile": False},
    "ours-fp8": {"train.fp8": True},
    "ours-masked": {"data.mask_documents": True},
    "ours-gathered": {"train.reshard": False},
    "ours-recomputed": {"train.activation_checkpointing": True},
}
WARM_UP_STEPS = 2 if ON_GPU else 4
synchronize = torch.cuda.synchronize if ON_GPU else torch.cpu.synchronize


def our_step(name, job, device, tokens, document_tokens):
    job = updated(job, OUR_SETTINGS[name])
    if ON_GPU:
        room = torch.cuda.get_device_properties(device).total_memory
        layout = choose_layout(job, [WorkerSpec("here", "cuda", room)] * dist.get_world_size())
        job = updated(job, {"train.micro_batch": layout.micro_batches[0]})
    engine = Engine(job, device, n_sources=1)
    engine.initialize()
    documents = None
    if job.data.mask_documents:
        documents = (np.random.default_rng(0).random(tokens.shape) < 1 / document_tokens).cumsum(axis=1)
    batch = Batch(tokens, np.roll(tokens, -1, axis=1), np.zeros(len(tokens), np.int64), documents)
    return lambda: engine.step(1, batch)


def timed(function, repeats):
    """Seconds for each call."""
    synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        function()
    synchronize()
    return (time.perf_counter() - start) / repeats


def print_kernels(step):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        timed(step, 1)
    kernels = sorted(profile.key_averages(), key=lambda kernel: -kernel.self_device_time_total)
    print(f"{sum(kernel.self_device_time_total for kernel in kernels) / 1000:8.1f} ms in a step's kernels")
    for kernel in kernels[:40]:
        print(f"{kernel.self_device_time_total / 1000:8.1f} ms {kernel.count:5} x {kernel.key[:150]}")


def serve(name, job, options, variables, pipe):
    """Times a number of steps whenever the pipe asks."""
    os.environ.update(variables)
    rank = int(variables["RANK"])
    device = torch.device("cuda", rank) if ON_GPU else torch.device("cpu")
    if ON_GPU:
        torch.cuda.set_device(device)
    elif name != "transformers-eager":  # that one runs as its users run it
        keep_freed_memory()
    dist.init_process_group("nccl" if ON_GPU else "gloo")
    tokens = np.random.default_rng(rank).integers(job.model.vocab_size, size=(options.rows, job.data.seq_len))
    if name in PEERS:
        micro_batch = min(options.rows, options.peer_micro_batch)
        step = PEERS[name](job, device, torch.from_numpy(tokens).split(micro_batch))
    else:
        step = our_step(name, job, device, tokens, options.document_tokens)
    timed(step, WARM_UP_STEPS)
    if options.profile and rank == 0:
        print_kernels(step)
    elif options.profile:
        step()
    print(end="", flush=True)
    while steps := pipe.recv():
        if ON_GPU:
            torch.cuda.reset_peak_memory_stats()
        seconds = timed(step, steps)
        pipe.send(
            (seconds, torch.cuda.max_memory_allocated(), torch.cuda.memory_allocated())
            if ON_GPU
            else (seconds,)
        )


@contextlib.contextmanager
def contender(name, job, world_size, options):
    """A function from a number of steps to rank 0's figures."""
    context, pipes, processes = mp.get_context("spawn"), [], []
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": str(world_size)}
    if name in OUR_SETTINGS:
        shared |= CUDA_ENVIRONMENT
    for rank in range(world_size):
        ours, theirs = context.Pipe()
        variables = shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)}
        processes.append(context.Process(target=serve, args=(name, job, options, variables, theirs)))
        processes[-1].start()
        theirs.close()
        pipes.append(ours)

    def run(steps):
        for pipe in pipes:
            pipe.send(steps)
        return [pipe.recv() for pipe in pipes][0]  # noqa: RUF015 - every rank must be heard

    try:
        run(1)
        yield run
    finally:
        for process in processes:
            process.kill()
            process.join()


def measure(names, job, world_size, options):
    figures = {name: [] for name in names}
    with contextlib.ExitStack() as stack:
        runners = {name: stack.enter_context(contender(name, job, world_size, options)) for name in names}
        for _ in range(options.turns):
            for name, run in runners.items():
                figures[name].append(run(2 if ON_GPU else 1))
    return {
        name: [statistics.median(column) for column in zip(*rows, strict=True)]
        for name, rows in figures.items()
    }


def matmul_flops():
    matrix = torch.randn(
        (8192 if ON_GPU else 2048,) * 2, dtype=torch.bfloat16, device="cuda" if ON_GPU else "cpu"
    )
    return 2 * len(matrix) ** 3 / min(timed(lambda: matrix @ matrix.T, 5) for _ in range(5))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--preset", default="llama-1b" if ON_GPU else "llama-34m")
    parser.add_argument("--vocab-size", type=int, default=128_256 if ON_GPU else 32_000)
    parser.add_argument("--seq-len", type=int, default=2048 if ON_GPU else 512)
    parser.add_argument("--rows", type=int, default=64 if ON_GPU else 8, help="sequences per device and step")
    parser.add_argument("--micro-batch", type=int, help="ours; by default the largest that fits")
    parser.add_argument("--peer-micro-batch", type=int, default=8)
    parser.add_argument("--layers", type=int, help="in place of the preset's")
    parser.add_argument("--document-tokens", type=float, default=1000, help="mean length, for ours-masked")
    parser.add_argument("--profile", action="store_true", help="list the GPU's kernels by their time")
    parser.add_argument("--gpus", type=int, nargs="+", default=[1], help="worker counts to measure")
    usual = ["ours", "transformers-eager", "transformers-compiled"]
    parser.add_argument("--only", nargs="+", choices=[*OUR_SETTINGS, *PEERS], default=usual)
    parser.add_argument("--turns", type=int, default=5)
    options = parser.parse_args()

    model = resolve_model(Model(preset=options.preset, n_layers=options.layers), options.vocab_size)
    flops, matmul = flops_per_token(model, options.seq_len), matmul_flops()
    device = torch.cuda.get_device_name() if ON_GPU else f"CPU, {torch.get_num_threads()} threads"
    print(
        f"{options.preset}, {options.rows} x {options.seq_len} tokens per device, torch {torch.__version__}"
    )
    print(f"{device}: measured bf16 matmul at {matmul / 1e12:.3f} TFLOP/s")
    for world_size in options.gpus:
        if ON_GPU and world_size > torch.cuda.device_count():
            print(f"{world_size} GPUs: not measured, since this machine has {torch.cuda.device_count()}")
            continue
        train = Train(
            global_batch=options.rows * world_size, micro_batch=options.micro_batch, dtype="bfloat16"
        )
        job = Job(model=model, data=Data(seq_len=options.seq_len), train=train)
        for names in [[name] for name in options.only] if ON_GPU else [options.only]:
            try:
                results = measure(names, job, world_size, options)
            except (EOFError, ConnectionError):
                print(f"{world_size} x {', '.join(names)}: failed, see above")
                continue
            for name, (seconds, *memory) in results.items():
                rate = options.rows * options.seq_len / seconds
                line = f"{world_size} x {name:22} {rate:9,.0f} tokens/s per device"
                line += f", {rate * flops / matmul:.0%} of matmul"
                if peak := listed_peak(device):
                    line += f", MFU {rate * flops / (peak * 1e12):.1%}"
                if memory:
                    most, resting = np.divide(memory, 2**30)
                    line += f", peak {most:.1f} GiB, {most - resting:.1f} above resting"
                print(line, flush=True)


if __name__ == "__main__":
    main()
