"""What the service costs around the step, and whether its numbers agree with a clock outside it.

usage: python benchmarks/end_to_end.py [commands] [clock] [service] [checkpoint]
"""

import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1]))

from forge_ray.cli.job_file import job_from_arguments
from forge_ray.commands.plan import make_plan
from forge_ray.metrics.history import history
from forge_ray.runs import submit
from forge_ray.storage import Folder
from tests.support.jobs import FORGE_RAY, forge_ray
from tests.support.ray_head import ray_head

MODEL_34M = "model.preset=llama-34m model.vocab_size=32000 data.seq_len=512 train.micro_batch=8"
STEPS, WARM_STEPS = 24, 4


def timed(work):
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def commands(_):
    for arguments in (
        ["--help"],
        ["train", "train.stpes=1"],
        ["train", "model.preset=llama-8b", "--dry-run"],
    ):
        seconds = statistics.median(timed(lambda: forge_ray(*arguments)) for _ in range(5))  # noqa: B023
        print(f"forge-ray {' '.join(arguments)}: {seconds:.2f} s")


def clock(folder):
    """The reported rates against the times at which the log's lines reach this process."""
    for micro_batch, steps in ((8, 800), (2, 400)):
        settings = [f"run.name={micro_batch}", f"train.micro_batch={micro_batch}", f"train.steps={steps}"]
        command = [*FORGE_RAY, "train", f"run.storage={folder}", "cluster.max_workers=1", *settings]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as job:
            seen = [time.time() for line in job.stdout if re.match(r"step +\d", line)]
        rates = [row["train/tokens_per_sec"] for row in history(Folder(folder / str(micro_batch)))]
        claimed = np.cumsum([10 * 8 * 128 / rate for rate in rates])
        slope = np.polyfit(claimed[2:-1], seen[2:-1], 1)[0]  # a fit, since lines come in batches
        print(f"micro-batch {micro_batch}: the reported rate is {slope:.2%} of tokens over wall time")


def bare_step_seconds(settings):
    import torch
    import torch.distributed as dist

    from forge_ray.engine.engine import Engine, warm_up

    plan, device = make_plan(job_from_arguments(settings)), torch.device("cpu")
    torch.set_num_threads(2)
    warm_up(plan.job, device)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    engine = Engine(plan.job, device, 1)
    engine.initialize()
    ends = [engine.step(step, plan.stream.batch(step, range(8))).wait().ended for step in range(1, STEPS + 1)]
    engine.close()
    dist.destroy_process_group()
    return np.diff(ends)[WARM_STEPS:].mean()


def service(folder):
    settings = [
        *MODEL_34M.split(),
        f"train.steps={STEPS}",
        f"run.storage={folder}",
        "cluster.cpus_per_worker=2",
    ]
    before = bare_step_seconds([*settings, "run.name=bare"])
    with ray_head(folder) as ray:
        trackers = ["metrics.enable_wandb=true", "metrics.enable_tensorboard=true"]
        assert ray("job", "submit", "jobs/tiny.py", *settings, *trackers).returncode == 0
    bare = (before + bare_step_seconds([*settings, "run.name=bare"])) / 2
    served = np.diff([row["time"] for row in history(Folder(folder / "tiny"), every_step=True)])[
        WARM_STEPS:
    ].mean()
    print(f"a step: {served:.3f} s submitted, {bare:.3f} s bare ({before:.3f} before): {bare / served:.1%}")


def checkpoint(folder):
    """1.2 GB of state, beside one plain file of that size. Both reads come from the page cache."""
    import torch

    from forge_ray.checkpoint.catalog import Entry, shard_name
    from forge_ray.checkpoint.reader import Reader
    from forge_ray.checkpoint.shard_file import ShardFile
    from forge_ray.checkpoint.state import Shard, State

    state = State({f"model/{n}": Shard(torch.rand(2000, 1000), (2000, 1000)) for n in range(150)}, 0, 1)
    submission, file = submit(Folder(folder), {}), ShardFile(state)
    entry = Entry.new(submission, 1, 1)
    file.capture()
    payload = file.seal()[0]

    def save():
        file.capture()
        data, receipt = file.seal()
        entry.folder.write(shard_name(0), data.data)
        entry.commit(submission, [receipt])

    def write():
        with (folder / "plain").open("wb") as plain:
            plain.write(payload.data)
            os.fsync(plain.fileno())

    def read():
        with (folder / "plain").open("rb") as plain:
            plain.readinto(payload.data)

    for name, ours, plain in (
        ("save", save, write),
        ("load", lambda: Reader(entry.source()).load(state), read),
    ):
        ours_seconds, plain_seconds = np.median([(timed(ours), timed(plain)) for _ in range(3)], axis=0)
        print(f"{name}: {1.2 / ours_seconds:.2f} GB/s, {plain_seconds / ours_seconds:.0%} of the plain rate")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (commands, clock, service, checkpoint)}
    for chosen in sys.argv[1:] or parts:
        with tempfile.TemporaryDirectory() as scratch:
            parts[chosen](Path(scratch))
