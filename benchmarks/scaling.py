"""One rank's memory and work in a replica of 8 to 1,024 ranks, on a fake process group and fake tensors.

Nothing is allocated, computed or sent. Work is the number of calls to forge-ray's own functions.

    python benchmarks/scaling.py [--preset llama-8b] [--ranks 8 64 1024]
"""

import argparse
import cProfile
import pstats
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensorMode, unset_fake_temporarily
from torch.distributed._tools.mem_tracker import MemTracker
from torch.testing._internal.distributed.fake_pg import FakeStore

from forge_ray.config import Data, Job, Model, Train
from forge_ray.data.batch import Batch
from forge_ray.models.shape import resolve_model
from forge_ray.train import parallelize
from forge_ray.train.engine import Engine
from forge_ray.train.memory import device_bytes


class Figures(NamedTuple):
    peak_bytes: int
    estimated_bytes: int
    build_calls: int
    step_calls: int


def simulate(job, world_size):
    tokens = np.zeros((job.train.global_batch // world_size, job.data.seq_len), np.int64)
    batch = Batch(tokens, tokens, tokens[:, 0])
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=world_size)
    real_mesh = unset_fake_temporarily()(parallelize.make_mesh)  # a mesh reads its own table of ranks
    try:
        with (
            FakeTensorMode(allow_non_fake_inputs=True),
            mock.patch.object(parallelize, "make_mesh", real_mesh),
        ):
            with cProfile.Profile() as building:
                engine = Engine(job, torch.device("cpu"), 1)
            with cProfile.Profile() as stepping:
                engine.step(1, batch)
            tracker = Tracker()
            tracker.track_external(*(shard.local for shard in engine.state().tensors.values()))
            with tracker:
                engine.step(2, batch)
    finally:
        dist.destroy_process_group()
    estimate = device_bytes(job, world_size, job.train.micro_batch, "cpu")
    peak = tracker.get_tracker_snapshot("peak")[torch.device("cpu")]["Total"]
    return Figures(peak, estimate, own_calls(building), own_calls(stepping))


def own_calls(profile):
    return sum(
        figures[0] for (file, _, _), figures in pstats.Stats(profile).stats.items() if "/forge_ray/" in file
    )


class Tracker(MemTracker):
    """Only the total: the accounts by module allow neither FSDP's parameters nor a second micro-batch."""

    def _pre_fw_hook(self, *_):
        pass

    _post_fw_hook = _pre_bw_hook = _post_bw_hook = _pre_fw_hook


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--preset", default="llama-8b")
    parser.add_argument("--ranks", type=int, nargs="+", default=[8, 64, 256, 1024])
    parser.add_argument("--seq-len", type=int, default=4096)
    parser.add_argument("--recompute", action="store_true", help="activation checkpointing")
    options = parser.parse_args()
    model = resolve_model(Model(preset=options.preset), 128_256)
    print("ranks  tracked GiB  estimated GiB  ratio  calls to build  calls a step")
    for world_size in options.ranks:
        train = Train(
            global_batch=world_size,
            micro_batch=1,
            dtype="bfloat16",
            compile=False,
            activation_checkpointing=options.recompute,
        )
        peak, estimate, build, step = simulate(
            Job(model=model, data=Data(seq_len=options.seq_len), train=train), world_size
        )
        memory = f"{peak / 2**30:11.2f}  {estimate / 2**30:13.2f}  {estimate / peak:5.2f}"
        print(f"{world_size:5}  {memory}  {build:14}  {step:12}", flush=True)


if __name__ == "__main__":
    main()
