"""What the network and the protection of the state cost when nothing fails, on three test hosts.

    python -m benchmarks.host_speed [traffic] [slow_link] [protection] [--against CHECKOUT]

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

from benchmarks.host_faults import GBIT, HOSTS
from forge_ray.config import Model
from forge_ray.metrics.history import timeline
from forge_ray.models.shape import parameter_count, resolve_model
from tests.support.hosts import Network
from tests.support.jobs import FORGE_RAY, start_job
from tests.support.servers import CHECKOUT, running, wait_for

PEER = Path(__file__).with_name("fsdp_peer.py")
SMALL = {"preset": "llama-135m", "vocab_size": 320}
LARGE = {"preset": "llama-135m", "vocab_size": 49_152, "tie_embeddings": False}
SEQ_LEN = 128


def all_reduce_bytes(model):
    """What one host sends in a ring all-reduce of bf16 gradients."""
    return 2 * parameter_count(resolve_model(Model(**model), 1)) * 2 * (HOSTS - 1) / HOSTS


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
            *(f"model.{name}={str(value).lower()}" for name, value in model.items()),
            *f"cluster.min_workers={HOSTS} cluster.max_workers={HOSTS} train.dtype=bfloat16".split(),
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
            command = [*host.enter, sys.executable, PEER, network.hosts[0].address, rank, log]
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


if __name__ == "__main__":
    parts = {part.__name__: part for part in (traffic, slow_link, protection)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--against", type=Path, metavar="CHECKOUT")
    parser.add_argument("--seconds", type=int, default=140, help="of each run for the protection")
    arguments = parser.parse_args()
    for part in arguments.parts:
        parts[part](arguments)
