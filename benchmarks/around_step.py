"""What surrounds the step on one device: saving, regrouping, memory figures and fp8's loss. Needs no Ray.

    python -m benchmarks.around_step [stall] [regroup] [memory] [fp8] [key=value ...]

The job is llama-1b on a GPU and the 34M model on a CPU, on the built-in corpus, with the settings given.
"""

import contextlib
import multiprocessing
import os
import statistics
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import torch
from torch._dynamo.utils import counters

from forge_ray.checkpoint.catalog import Source
from forge_ray.checkpoint.copier import Copier
from forge_ray.checkpoint.reader import Reader
from forge_ray.checkpoint.shard_file import ShardFile
from forge_ray.config import Job
from forge_ray.config.parse import parse_assignments, updated
from forge_ray.data.batch import rank_rows
from forge_ray.data.stream import Stream
from forge_ray.elastic.status import CUDA_ENVIRONMENT
from forge_ray.elastic.worker.gpu_check import check_gpus, keep_nccl_log
from forge_ray.elastic.worker.process_group import Aborted, ProcessGroup, open_store
from forge_ray.models.shape import resolve_model
from forge_ray.profiling.memory import GIB
from forge_ray.profiling.sampler import device_sampler
from forge_ray.train.engine import Engine, warm_up
from forge_ray.train.layout import WorkerSpec, choose_layout
from forge_ray.train.memory import device_bytes

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda", int(os.environ.get("PEER_GPU", 0))) if ON_GPU else torch.device("cpu")
DEFAULTS = (
    "model.preset=llama-1b model.vocab_size=128256 data.seq_len=2048 train.global_batch=16 train.steps=300"
    if ON_GPU
    else "model.preset=llama-34m model.vocab_size=32000 data.seq_len=512 train.steps=300"
)


class Rank:
    """Built as a worker builds it. Alone, unless it is given the address of a group's store."""

    def __init__(self, job, port=None, rank=0, world_size=1):
        self._store = None if port else open_store("127.0.0.1")
        self.group = ProcessGroup(DEVICE, ("127.0.0.1", port or self._store.port))
        self.control = self.group.join(rank, world_size)
        if world_size > 1 and ON_GPU:
            print(check_gpus(self.group, self.control, DEVICE))
        else:
            self.group.connect()
        self.job, self.stream, self.engine = job, Stream(job), Engine(job, DEVICE, 1)
        self.rows, self.steps = rank_rows(job.train.global_batch, rank, world_size), 0

    def step(self, copy=None):
        self.steps += 1
        batch = self.stream.batch(self.steps, self.rows)
        return self.engine.step(self.steps, batch, copy=copy).wait()

    def close(self):
        self.engine.close()
        self.group.leave()


@contextlib.contextmanager
def training(job):
    with contextlib.closing(Rank(job)) as rank:
        rank.engine.initialize()
        for _ in range(3):
            rank.step()
        yield rank


def in_new_thread(function, *arguments):
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(function, *arguments).result()


def timed(work, *arguments):
    began = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - began


def stall(job):
    """Steps beside the pinning of a buffer and beside a copy to it, against steps alone."""
    with training(job) as rank:
        usual = statistics.median(timed(rank.step) for _ in range(3))
        for overlaps in (True, False):
            copier = Copier(DEVICE, overlaps=overlaps)
            file, pinning = copier.file_for(rank.engine.state()), []
            while not copier.is_ready:
                pinning.append(timed(rank.step) - usual)

            def save_and_step(copier=copier, file=file):
                copier.capture(file)
                rank.step(copier.take_unfinished())

            first, *later = (timed(save_and_step) - usual for _ in range(4))
            size, released = file.seal()[1].bytes / GIB, timed(copier.close)
            print(
                f"overlap={overlaps}, {size:.1f} GiB, steps of {usual:.2f} s: a first save stalls "
                f"for {first:.3f} s and a later one for {statistics.median(later):.3f} s. Pinning takes "
                f"{sum(pinning):.2f} s from {len(pinning)} steps, and unpinning {released:.2f} s."
            )


def peer(job, port):
    """Takes steps until it is killed."""
    os.environ.pop("NCCL_DEBUG", None)  # its file is the other process's
    if ON_GPU:
        torch.cuda.set_device(DEVICE)
    rank = Rank(job, port, 1, 2)
    rank.engine.initialize()
    while True:
        rank.step()


def regroup(job):
    """A peer is killed in the middle of a step, and the survivor goes on alone from state in host memory.

    With one GPU both share it, and NCCL is told that they are two hosts.
    """
    with training(job) as rank:
        file = ShardFile(rank.engine.state())
        file.capture()
        data, receipt = file.seal()
        del file
        alone = timed(rank.step)
    snapshot = Source([receipt], lambda _, start, size: data[start : start + size])
    store, times = open_store("127.0.0.1"), {}
    os.environ.update({"PEER_GPU": "1"} if torch.cuda.device_count() > 1 else {"NCCL_HOSTID": "peer"})
    other = multiprocessing.get_context("spawn").Process(target=peer, args=(job, store.port), daemon=True)
    other.start()
    os.environ.pop("NCCL_HOSTID", None)

    def kill(group):
        other.kill()
        times["killed"] = time.perf_counter()
        group.abort()  # as the supervisor does when Ray reports the death

    def until_killed():
        with contextlib.closing(Rank(job, store.port, 0, 2)) as rank:
            rank.engine.initialize()
            rank.step()
            threading.Timer(timed(rank.step) / 2, kill, [rank.group]).start()
            with contextlib.suppress(RuntimeError, Aborted):
                while True:
                    rank.step()
                    rank.group.check()
        times["left"] = time.perf_counter()

    def go_on():
        with contextlib.closing(Rank(job)) as rank:
            Reader(snapshot).load(rank.engine.state())
            times["restored"] = time.perf_counter()
            loss = rank.step().loss
            times["stepped"] = time.perf_counter()
            return loss

    in_new_thread(until_killed)
    graphs = counters["stats"]["unique_graphs"]
    loss, killed = in_new_thread(go_on), times.pop("killed")
    marks = ", ".join(f"{what} at {at - killed:.2f} s" for what, at in times.items())
    print(
        f"after the kill: {marks}; "
        f"a step takes {alone:.2f} s; loss {loss:.3f}; "
        f"{counters['stats']['unique_graphs'] - graphs} new graphs"
    )


def memory(job):
    sample = device_sampler(DEVICE)
    with training(job) as rank:
        sample()
        rank.step()
        print(*(f"{name} {value:.2f}" for name, value in sample().items() if name.endswith("_gb")), sep="\n")
        if ON_GPU:
            uuid = f"GPU-{torch.cuda.get_device_properties(DEVICE).uuid}"
            query = ["nvidia-smi", f"--id={uuid}", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
            print(f"nvidia-smi: {float(subprocess.check_output(query)) / 1024:.2f} GiB used")
        else:
            print(
                f"ps: {int(subprocess.check_output(['ps', '-o', 'rss=', str(os.getpid())])) / 2**20:.2f} GiB"
            )
    print(
        f"estimated peak of tensors: {device_bytes(job, 1, job.train.micro_batch, DEVICE.type) / GIB:.2f} GiB"
    )


def fp8(job):
    losses = []
    for is_on in (False, True):
        with training(updated(job, {"train.fp8": is_on})) as rank:
            curve = [rank.step().loss for _ in range(rank.steps, job.train.steps)]
        losses.append(statistics.fmean(curve[-len(curve) // 5 :]))
    plain, rounded = losses
    print(
        f"mean loss over the last fifth of {job.train.steps} steps: "
        f"{plain:.4f} without fp8, {rounded:.4f} with ({rounded / plain - 1:+.2%})"
    )


def make_job(settings):
    job = updated(Job(), parse_assignments(DEFAULTS.split()) | parse_assignments(settings))
    job = job.model_copy(update={"model": resolve_model(job.model, 257)})
    room = torch.cuda.mem_get_info(DEVICE)[1] if ON_GPU else psutil.virtual_memory().available
    layout = choose_layout(job, [WorkerSpec("here", DEVICE.type, room)])
    return updated(job, {"train.micro_batch": layout.micro_batches[0]})


if __name__ == "__main__":
    os.environ.update(CUDA_ENVIRONMENT)
    keep_nccl_log()
    parts = {part.__name__: part for part in (stall, regroup, memory, fp8)}
    chosen = [parts[each] for each in sys.argv[1:] if "=" not in each] or parts.values()
    the_job = make_job([each for each in sys.argv[1:] if "=" in each])
    print(f"{the_job.model.preset} on {DEVICE}, micro-batch {the_job.train.micro_batch}")
    in_new_thread(warm_up, the_job, DEVICE)
    for part in chosen:
        in_new_thread(part, the_job)
