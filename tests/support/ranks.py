"""Plain gloo processes that last for the whole test run, and training on them. No Ray."""

import multiprocessing
import os
import tempfile
import traceback
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from functools import cache
from types import SimpleNamespace

import numpy as np
import torch
import torch.distributed as dist

from forge_ray.checkpoint.state import shard_rows
from forge_ray.config import Job
from forge_ray.data.batch import IGNORE, Batch, rank_rows
from forge_ray.data.stream import Stream
from forge_ray.models.shape import resolve_model
from forge_ray.train.engine import Engine

CPU = torch.device("cpu")
VOCABULARY = 257
SMALL = {
    "model": {"dim": 32, "ffn_dim": 48},
    "data": {"seq_len": 24},
    "train": {"steps": 30, "dtype": "float32"},
    "optimizer": {"lr": 1e-3, "warmup_steps": 5},
}


def small_job(**sections):
    job = Job(**{name: SMALL.get(name, {}) | sections.get(name, {}) for name in {*SMALL, *sections}})
    return job.model_copy(update={"model": resolve_model(job.model, VOCABULARY)})


def uneven_batch(job, step, rows):
    """Real text from two sources, with a different number of counted tokens in each row."""
    batch = Stream(job).batch(step, rows)
    numbers = np.array(rows, np.int64)
    targets = np.where(np.arange(job.data.seq_len) < 2 * numbers[:, None], IGNORE, batch.targets)
    return Batch(batch.inputs, targets, numbers % 2, batch.documents)


def train(job, steps, start=None, device=CPU):
    """On the current group. `start` and the returned `state` hold whole tensors."""
    engine = Engine(job, device, 2)
    state = engine.state()  # taken first, so that views which go stale show
    if start is None:
        engine.initialize()
    for name, whole in (start or {}).items():
        rows = shard_rows(len(whole), state.index, state.count) if whole.ndim else None
        state.tensors[name].local.copy_(
            torch.from_numpy(whole if rows is None else whole[rows.start : rows.stop])
        )
    team, teams = dist.get_rank() // job.train.context_parallel, job.train.teams(dist.get_world_size())
    mine = rank_rows(job.train.global_batch, team, teams) if team < teams else range(0)
    stream, pending, evaluations = Stream(job), [], []
    for step in steps:
        pending.append(engine.step(step, uneven_batch(job, step, mine)))
        if job.eval.every_steps and step % job.eval.every_steps == 0:
            evaluations.append(engine.evaluate({"text": stream.held_out(stream.names[0])}))
    results = [each.wait() for each in pending]
    shards = [None] * dist.get_world_size()
    dist.all_gather_object(shards, {name: shard.local.cpu().numpy() for name, shard in state.tensors.items()})
    engine.close()
    whole = {
        name: np.concatenate([each[name] for each in shards[: state.count]]) if first.ndim else first
        for name, first in shards[0].items()
    }
    losses = [result.loss for result in results]
    return SimpleNamespace(
        results=results, losses=losses, state=whole, evaluations=evaluations, count=state.count
    )


def on_ranks(processes, function, *args, backend="gloo", **kwargs):
    """Each rank's result. `processes` is a count, or which of the processes takes each rank."""
    chosen = [_process(index) for index in (range(processes) if isinstance(processes, int) else processes)]
    with tempfile.TemporaryDirectory() as folder:
        for rank, pipe in enumerate(chosen):
            pipe.send((backend, f"file://{folder}/store", rank, len(chosen), function, args, kwargs))
        answers = [pipe.recv() for pipe in chosen]
    failures = [failure for _, failure in answers if failure]
    assert not failures, "\n".join(failures)
    return [result for result, _ in answers]


def start_process(function, *args):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])  # torch is imported once for all of them
    context.Process(target=function, args=args, daemon=True).start()


@cache
def _process(index):
    ours, theirs = multiprocessing.Pipe()
    start_process(_serve, theirs)
    return ours


def _serve(pipe):
    torch.set_num_threads(1)
    while True:
        request = pipe.recv()
        with ThreadPoolExecutor(1) as thread:  # as in a worker, each group has a new thread
            pipe.send(thread.submit(_in_group, *request).result())


def _in_group(backend, address, rank, world_size, function, args, kwargs):
    torch.set_num_threads(1)
    _leave_group()  # only now, or a quick rank could break a slow one's last collective
    try:
        if backend == "nccl":
            if torch.cuda.device_count() == 1:  # NCCL lets ranks share a GPU only as other hosts
                os.environ["NCCL_HOSTID"] = str(os.getpid())
            torch.cuda.set_device(rank % torch.cuda.device_count())
        if backend:
            dist.init_process_group(backend, address, timedelta(seconds=120), world_size, rank)
        return function(*args, **kwargs), None
    except Exception:
        _leave_group()
        return None, traceback.format_exc()
    finally:
        if backend == "nccl":  # its ranks must leave together
            _leave_group()


def _leave_group():
    if dist.is_initialized():
        dist.destroy_process_group()
