"""Tokens per second and MFU of the bare engine, beside transformers' Llama under FSDP2. Needs no Ray.

    python benchmarks/throughput.py                    # llama-1b on a GPU, the 34M model on a CPU
    python benchmarks/throughput.py --gpus 1 2 4 8 --only ours
    python benchmarks/throughput.py --only ours ours-fp8 ours-gathered ours-cudnn

Each contender has its own processes. All compute in bf16 over float32 weights and fused AdamW, with clipping.
They are set up first and then take turns, so that a machine whose speed drifts treats all alike.
On GPUs, where they would not fit side by side, they run one after another.
"""

import argparse
import contextlib
import statistics
import tempfile
import time

import numpy as np
import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.attention import SDPBackend, sdpa_kernel

from forge_ray.config import Data, Job, Model, Train
from forge_ray.data.batch import Batch
from forge_ray.engine.device import keep_freed_memory
from forge_ray.engine.engine import Engine
from forge_ray.metrics.peaks import listed_peak
from forge_ray.model.hf_config import config_json
from forge_ray.model.shape import flops_per_token, resolve_model
from forge_ray.model.sizes import sizes_of

ON_GPU = torch.cuda.is_available()
OUR_SETTINGS = {
    "ours": {},
    "ours-eager": {"compile": False},
    "ours-fp8": {"fp8": True},
    "ours-gathered": {"reshard": False},
    "ours-recomputed": {"activation_checkpointing": True},
    "ours-cudnn": {},
}
PEERS = ["transformers-eager", "transformers-compiled"]
WARM_UP_STEPS = 4
synchronize = torch.cuda.synchronize if ON_GPU else torch.cpu.synchronize


def our_step(name, job, device, tokens):
    job = job.model_copy(update={"train": job.train.model_copy(update=OUR_SETTINGS[name])})
    engine = Engine(job, device, n_sources=1)
    engine.initialize()
    batch = Batch(tokens, np.roll(tokens, -1, axis=1), np.zeros(len(tokens), np.int64))

    def step():
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION) if name == "ours-cudnn" else contextlib.nullcontext():
            engine.step(1, batch)

    return step


def transformers_step(name, job, device, tokens):
    from transformers import LlamaConfig, LlamaForCausalLM

    with device:
        model = LlamaForCausalLM(LlamaConfig(**config_json(sizes_of(job.model), job.data.seq_len)))
    if name == "transformers-compiled":
        model.loss_function = torch.compile(model.loss_function)
        for module in [*model.model.layers, model.model.norm]:
            module.compile()
    mesh = dist.init_device_mesh(device.type, (dist.get_world_size(),))
    precision = MixedPrecisionPolicy(torch.bfloat16, reduce_dtype=torch.float32)
    for module in [*model.model.layers, model]:
        fully_shard(module, mesh=mesh, mp_policy=precision)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    ids = torch.from_numpy(tokens).to(device)

    def step():
        model(input_ids=ids, labels=ids, use_cache=False).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return step


def timed(function, repeats):
    """Seconds for each call."""
    synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        function()
    synchronize()
    return (time.perf_counter() - start) / repeats


def serve(name, job, rank, world_size, store, pipe):
    """Times a number of steps whenever the pipe asks."""
    device = torch.device("cuda", rank) if ON_GPU else torch.device("cpu")
    if ON_GPU:
        torch.cuda.set_device(device)
    elif name != "transformers-eager":  # that one runs as its users run it
        keep_freed_memory()
    dist.init_process_group("nccl" if ON_GPU else "gloo", f"file://{store}", rank=rank, world_size=world_size)
    shape = (job.train.micro_batch, job.data.seq_len)
    tokens = np.random.default_rng(rank).integers(job.model.vocab_size, size=shape)
    step = (transformers_step if name in PEERS else our_step)(name, job, device, tokens)
    while steps := pipe.recv():
        if ON_GPU:
            torch.cuda.reset_peak_memory_stats()
        seconds = timed(step, steps)
        pipe.send(
            (seconds, torch.cuda.max_memory_allocated(), torch.cuda.memory_allocated())
            if ON_GPU
            else (seconds,)
        )
    dist.destroy_process_group()


@contextlib.contextmanager
def contender(name, job, world_size):
    """A function from a number of steps to rank 0's figures."""
    context = mp.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder:
        pipes, processes = [], []
        for rank in range(world_size):
            ours, theirs = context.Pipe()
            processes.append(
                context.Process(target=serve, args=(name, job, rank, world_size, f"{folder}/store", theirs))
            )
            processes[-1].start()
            theirs.close()
            pipes.append(ours)

        def run(steps):
            for pipe in pipes:
                pipe.send(steps)
            return [pipe.recv() for pipe in pipes][0]  # noqa: RUF015 - every rank must be heard

        try:
            run(WARM_UP_STEPS)
            yield run
        finally:
            for process in processes:
                process.kill()
                process.join()


def measure(names, job, world_size, turns, steps):
    figures = {name: [] for name in names}
    with contextlib.ExitStack() as stack:
        runners = {name: stack.enter_context(contender(name, job, world_size)) for name in names}
        for _ in range(turns):
            for name, run in runners.items():
                figures[name].append(run(steps))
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
    parser.add_argument("--rows", type=int, default=4 if ON_GPU else 8, help="sequences per device and step")
    parser.add_argument("--gpus", type=int, nargs="+", default=[1], help="worker counts to measure")
    parser.add_argument("--only", nargs="+", choices=[*OUR_SETTINGS, *PEERS], default=["ours", *PEERS])
    parser.add_argument("--turns", type=int, default=5)
    options = parser.parse_args()

    model = resolve_model(Model(preset=options.preset), options.vocab_size)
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
        train = Train(global_batch=options.rows * world_size, micro_batch=options.rows, dtype="bfloat16")
        job = Job(model=model, data=Data(seq_len=options.seq_len), train=train)
        for names in [[name] for name in options.only] if ON_GPU else [options.only]:
            try:
                results = measure(names, job, world_size, options.turns, steps=5 if ON_GPU else 1)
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
