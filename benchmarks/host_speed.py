"""What the network, a slow worker and saving cost on three test hosts, and how well a plan predicts a step.

    python -m benchmarks.host_speed [traffic] [slow_link] [protection] [unequal] [plan] [--against CHECKOUT]

CHECKOUT is another version of forge-ray, which then runs the same jobs.
"""

import argparse
import contextlib
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

from benchmarks.host_faults import GBIT, HOSTS
from forge_ray.config import Job, Model
from forge_ray.metrics.history import timeline
from forge_ray.models.shape import parameter_count, resolve_model
from forge_ray.runs import latest_submission
from forge_ray.train.device import compute_dtype
from forge_ray.train.layout import WorkerSpec, choose_layout, workers_like
from tests.support.hosts import Network
from tests.support.jobs import FORGE_RAY, start_job
from tests.support.servers import CHECKOUT, running, wait_for

PEER = Path(__file__).with_name("fsdp_peer.py")
SMALL = {"preset": "llama-135m", "vocab_size": 320}
LARGE = {"preset": "llama-135m", "vocab_size": 49_152, "tie_embeddings": False}
DTYPE = compute_dtype(Job(model=resolve_model(Model(**SMALL), 1)), torch.device("cpu"))
DTYPE_NAME = str(DTYPE).removeprefix("torch.")
SEQ_LEN = 128
ROW_SECONDS = 0.1
# Two cores cannot give three workers a speed each, so they sleep as if they had devices of their own.
PACED = f"""
import os, time
import ray
from forge_ray.model.llama import Block

class Paced(Block):
    def forward(self, x, *arguments):
        slowdown = 2 if os.uname().nodename == "host2" else 1
        time.sleep({ROW_SECONDS} * slowdown * len(x) * ray.is_initialized())
        return super().forward(x, *arguments)
"""


def all_reduce_bytes(model):
    """What one host sends in a ring all-reduce of the gradients."""
    return DTYPE.itemsize * parameter_count(resolve_model(Model(**model), 1)) * 2 * (HOSTS - 1) / HOSTS


@contextlib.contextmanager
def three_hosts(checkout=CHECKOUT):
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,
        Network(folder, PYTHONPATH=str(checkout)) as network,
    ):
        for _ in range(HOSTS):
            network.add_host(cpus=1, object_store_bytes=2500 << 20).limit(GBIT)
        yield Path(folder), network


@contextlib.contextmanager
def training(checkout, model, *settings):
    with three_hosts(checkout) as (folder, network):
        settings = [
            *(f"model.{name}={value}" for name, value in model.items()),
            *f"cluster.min_workers={HOSTS} cluster.max_workers={HOSTS} train.dtype={DTYPE_NAME}".split(),
            *f"train.steps=1000000 data.seq_len={SEQ_LEN} metrics.log_interval=1".split(),
            *settings,
        ]
        command = [*network.head.enter, "env", f"--chdir={checkout}", *FORGE_RAY, "train"]
        with start_job(folder, *settings, env=network.env, command=command) as job:
            job.until(lambda: step_ends(job), "the first step", 900)
            yield network, job


def accumulating(count):
    """Uncompiled, as the peer is."""
    return [f"train.global_batch={count * HOSTS}", "train.micro_batch=1", "train.compile=false"]


def step_ends(job):
    time.sleep(0.5)  # the cores are the workers'
    line = timeline(job.run)
    return list(line["time"][line.is_step])


def watch(host, read_ends, steps):
    """The median seconds of the next whole steps, and the bytes that the host sent in each."""

    def after(count):
        return len(wait_for(lambda: len(ends := read_ends()) >= count and ends, "more steps", 900))

    first = after(len(read_ends()) + 1)
    sent = host.sent_bytes()
    last = after(first + steps)
    sent = host.sent_bytes() - sent
    return statistics.median(np.diff(read_ends()[first - 1 : last])), sent / (last - first)


def traffic(_):
    for count, steps in ((1, 30), (16, 4)):
        with training(CHECKOUT, SMALL, *accumulating(count)) as (network, job):
            _, sent = watch(network.hosts[0], lambda: step_ends(job), steps)
        share = sent / all_reduce_bytes(SMALL)
        print(f"{count} micro-batch(es): {sent / 1e6:.0f} MB a step, {share:.2f} all-reduces", flush=True)


def slow_link(options):
    """The link is slowed until an all-reduce takes as long as our step does at full rate."""

    def measure(name, network, read_ends, steps):
        for host in network.hosts:
            host.limit(gbit)
        seconds, sent = watch(network.hosts[0], read_ends, steps)
        rate = 4 * HOSTS * SEQ_LEN / seconds
        print(f"{name}: {rate:.0f} tokens/s, {seconds:.1f} s and {sent / 1e6:,.0f} MB a step", flush=True)

    with training(CHECKOUT, LARGE, *accumulating(4)) as (network, job):
        unhindered, _ = watch(network.hosts[0], lambda: step_ends(job), 3)
        gbit = all_reduce_bytes(LARGE) * 8 / 1e9 / unhindered
        print(f"a step takes {unhindered:.1f} s at {GBIT} Gbit/s, so the link gets {gbit:.2f} Gbit/s")
        measure("forge-ray", network, lambda: step_ends(job), 3)
    if options.against:
        with training(options.against, LARGE, *accumulating(4)) as (network, job):
            measure(options.against, network, lambda: step_ends(job), 2)
    with three_hosts() as (folder, network), contextlib.ExitStack() as stack:
        (log := folder / "ends").touch()
        for rank, host in enumerate(network.hosts):
            command = [*host.enter, sys.executable, PEER, network.hosts[0].address, rank, DTYPE_NAME, log]
            stack.enter_context(
                running(command, folder / f"{rank}.log", env=network.env, stdin=subprocess.DEVNULL)
            )
        wait_for(log.read_text, "the peer's first step", 900)
        measure("transformers", network, lambda: [float(each) for each in log.read_text().split()], 2)


def protection(options):
    """Saves are brought closer than their default 600 s, to see several. The share is for the default."""
    for checkout in filter(None, [CHECKOUT, options.against]):
        with training(checkout, SMALL, "checkpoint.every_seconds=40") as (network, job):
            most, began = 0, time.time()
            while time.time() < began + options.seconds:
                time.sleep(10)
                most = max(most, sum(each.memory_full_info().pss for each in network.hosts[0].processes()))
            ends, saves = np.array(step_ends(job)), job.events("checkpoint")
        print(f"{checkout}: a host's processes hold at most {most / 2**30:.2f} GiB", flush=True)
        if checkout == CHECKOUT:
            spans = np.array([(save["time"] - save["seconds"], save["time"]) for save in saves])
            is_beside = ((ends[1:, None] > spans[:, 0]) & (ends[:-1, None] < spans[:, 1])).any(axis=1)
            quiet = np.diff(ends)[~is_beside].mean()
            cost = (np.diff(ends)[is_beside] - quiet).sum() / len(saves)
            print(
                f"  {len(saves)} checkpoints beside steps of {quiet:.2f} s cost {cost:.2f} s each: ", end=""
            )
            print(f"{cost / 600:.2%} of throughput", flush=True)


def unequal(_):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "paced.py").write_text(PACED)
        model, losses = {"n_layers": 1, "block": f"{folder}/paced.py:Paced"}, []
        for follows in ("true", "false"):
            settings = ["train.dtype=float32", "train.global_batch=32", f"train.rows_follow_speed={follows}"]
            with training(CHECKOUT, model, *settings) as (network, job):
                watch(network.hosts[0], lambda: step_ends(job), 4)
                seconds, _ = watch(network.hosts[0], lambda: step_ends(job), 8)
                losses.append(list(job.losses().values())[:14])
            share = 32 / seconds / (2.5 / ROW_SECONDS)
            print(f"rows_follow_speed={follows}: {share:.0%} of the sum of the workers' rates", flush=True)
    print(f"the losses differ by at most {np.abs(np.subtract(*losses)).max():.1e}")


def plan(_):
    """The plan is given the MFU of the same job at the full rate, as a user would take it from a trial."""
    workers = workers_like(WorkerSpec("node", "cpu", 8 << 30, peak_tflops=1), HOSTS)
    sharded = ["train.sharding=full", "checkpoint.snapshots=false"]
    cases = [({"preset": "llama-34m"}, []), ({"preset": "llama-34m", "n_experts": 4}, sharded), (SMALL, [])]
    for model, settings in cases:
        with training(CHECKOUT, model, *accumulating(2), *settings) as (network, job):
            stored = latest_submission(job.run).job()
            seconds, _ = watch(network.hosts[0], lambda: step_ends(job), 5)
            at_peak = choose_layout(stored, workers, GBIT, mfu=1)
            mfu = at_peak.compute_seconds / (seconds - at_peak.network_seconds)
            for gbit in (3, 1, 0.3):
                for host in network.hosts:
                    host.limit(gbit)
                seconds, _ = watch(network.hosts[0], lambda: step_ends(job), 3)
                predicted = choose_layout(stored, workers, gbit, mfu).step_seconds
                name = f"{parameter_count(stored.model) / 1e6:.0f}M at {gbit} Gbit/s"
                print(f"{name}: {seconds:.2f} s, predicted {predicted / seconds - 1:+.0%}", flush=True)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (traffic, slow_link, protection, unequal, plan)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--against", type=Path, metavar="CHECKOUT")
    parser.add_argument("--seconds", type=int, default=140, help="of each run for the protection")
    arguments = parser.parse_args()
    for part in arguments.parts:
        parts[part](arguments)
