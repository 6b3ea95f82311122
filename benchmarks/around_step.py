"""What surrounds the step on one device: saving, regrouping, memory figures and fp8's loss. Needs no Ray.

    python benchmarks/around_step.py [stall] [regroup] [memory] [fp8] [key=value ...]

The job is llama-1b on a GPU and the 34M model on a CPU, on the built-in corpus, with the settings given.
"""

import contextlib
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
from forge_ray.data.stream import Stream
from forge_ray.engine.engine import Engine, warm_up
from forge_ray.engine.fit import choose_micro_batch, device_bytes
from forge_ray.engine.process_group import ProcessGroup, open_store
from forge_ray.model.shape import resolve_model
from forge_ray.profiling.memory import GIB
from forge_ray.profiling.sampler import device_sampler

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda", 0) if ON_GPU else torch.device("cpu")
DEFAULTS = (
    "model.preset=llama-1b model.vocab_size=128256 data.seq_len=2048 train.global_batch=16 train.steps=300"
    if ON_GPU
    else "model.preset=llama-34m model.vocab_size=32000 data.seq_len=512 train.steps=300"
)


class Rank:
    """A group of one, built as a worker builds it."""

    def __init__(self, job):
        self._store = open_store("127.0.0.1")
        self.group = ProcessGroup(DEVICE, ("127.0.0.1", self._store.port))
        self.group.join(0, 1)
        self.job, self.stream, self.engine = job, Stream(job), Engine(job, DEVICE, 1)
        self.steps = 0

    def step(self, copy=None):
        self.steps += 1
        batch = self.stream.batch(self.steps, range(self.job.train.global_batch))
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
    """A step that follows a copy to host memory, against one that does not."""
    with training(job) as rank:
        began = time.perf_counter()
        file = ShardFile(rank.engine.state())
        file.capture()
        first = time.perf_counter() - began
        print(f"the first copy of {file.seal()[1].bytes / GIB:.1f} GiB, with its new buffer: {first:.3f} s")

        def save_and_step(copier):
            copier.capture(file)
            rank.step(copier.take_unfinished())

        for overlaps in (False, True):
            with contextlib.closing(Copier(DEVICE, overlaps=overlaps)) as copier:
                lost = [timed(save_and_step, copier) - timed(rank.step) for _ in range(7)]
            print(f"checkpoint.overlap={overlaps}: a later save stalls for {statistics.median(lost):.3f} s")


def regroup(job):
    """From an abort to the end of the next group's first step. The snapshot is in this process."""

    def until_aborted():
        with training(job) as rank:
            file = ShardFile(rank.engine.state())
            file.capture()
            data, receipt = file.seal()
            usual = statistics.median(timed(rank.step) for _ in range(3))
            aborted, graphs = time.perf_counter(), counters["stats"]["unique_graphs"]
            aborting = threading.Thread(target=rank.group.abort)
            aborting.start()
            aborting.join()
        return Source([receipt], lambda _, start, size: data[start : start + size]), usual, aborted, graphs

    def go_on(snapshot):
        with contextlib.closing(Rank(job)) as rank:
            Reader(snapshot).load(rank.engine.state())
            rank.step()
            return time.perf_counter()

    snapshot, usual, aborted, graphs = in_new_thread(until_aborted)
    seconds = in_new_thread(go_on, snapshot) - aborted
    new_graphs = counters["stats"]["unique_graphs"] - graphs
    print(f"a regroup and a step take {seconds:.2f} s, a step alone {usual:.2f} s; {new_graphs} new graphs")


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
    return updated(job, {"train.micro_batch": choose_micro_batch(job, 1, DEVICE.type, room)})


if __name__ == "__main__":
    os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "0"  # as in a worker
    parts = {part.__name__: part for part in (stall, regroup, memory, fp8)}
    chosen = [parts[each] for each in sys.argv[1:] if "=" not in each] or parts.values()
    the_job = make_job([each for each in sys.argv[1:] if "=" in each])
    print(f"{the_job.model.preset} on {DEVICE}, micro-batch {the_job.train.micro_batch}")
    in_new_thread(warm_up, the_job, DEVICE)
    for part in chosen:
        in_new_thread(part, the_job)
