"""The examples of users' own functions through a kill, a drain and a join, against plain elastic Ray Train.

usage: python benchmarks/own_functions.py [--examples own_loop own_vision] [--sides ours plain] [--rounds 3]
"""

import argparse
import contextlib
import inspect
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1]))

from benchmarks.faults import CALM_SECONDS, NODES, Ours, Recipe, Scene, cost
from forge_ray.storage import Folder
from tests.support.cluster import LocalCluster
from tests.support.jobs import RunningJob
from tests.support.servers import CHECKOUT, running

EXAMPLES = ["own_loop", "own_vision"]
# BatchNorm's statistics depend on the number of workers, so the other example has no undisturbed twin.
EXACT_EXAMPLE = "own_loop"
FAULTS = [Scene.worker_killed, Scene.node_drained, Scene.node_joins]
MARK, MOST_MARKED_LINES = "  # elastic", 5
MOST_IDLE_RATIO, MOST_LOSS_DIFFERENCE = 1 / 10, 1e-4


def plain_steps(step_log, last_step, model, optimizer, **others):
    """Saves and restores as Ray Train's guide says, and logs each step as stock_recipe.py does.

    Its source is pasted into the example, so it has its own imports.
    """
    import json
    import os
    import tempfile
    import time
    from pathlib import Path

    import ray.train
    import torch.distributed as dist
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

    checkpoint_seconds = 8  # as in stock_recipe.py

    def state_dict(step):
        weights, moments = get_state_dict(model, optimizer)
        rest = {name: each.state_dict() for name, each in others.items()}
        return {"step": step, "model": weights, "optimizer": moments, **rest}

    done = 0
    if checkpoint := ray.train.get_checkpoint():
        with checkpoint.as_directory() as folder:
            dcp.load(saved := state_dict(0), checkpoint_id=folder)
        set_state_dict(model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"])
        for name, each in others.items():
            each.load_state_dict(saved[name])
        done = saved["step"]

    workers = [None] * dist.get_world_size()
    dist.all_gather_object(workers, {"pid": os.getpid(), "node_id": ray.get_runtime_context().get_node_id()})
    last_save = time.time()
    with Path(step_log).open("a", buffering=1) as log:
        for step in range(done + 1, last_step + 1):
            started = time.time()
            yield step
            now = time.time()
            if dist.get_rank() == 0:
                row = {"step": step, "time": now, "seconds": now - started, "workers": workers}
                print(json.dumps(row), file=log)
            dist.broadcast_object_list(is_due := [now - last_save > checkpoint_seconds])
            if is_due[0]:
                with tempfile.TemporaryDirectory() as folder:
                    dcp.save(state_dict(step), checkpoint_id=folder)
                    ray.train.report({"step": step}, ray.train.Checkpoint.from_directory(folder))
                last_save = time.time()


def plain_source(example, step_log):
    source = (CHECKOUT / f"jobs/{example}.py").read_text()
    assert source.count(MARK) <= MOST_MARKED_LINES
    changes = {
        # Plain Ray Train takes one report at each poll, so a report in every step would make a step last 2 s.
        "ray.train.report(": "dict(",
        "forge_ray.steps(": f"plain_steps({str(step_log)!r}, ",
        "forge_ray.ElasticTrainer(": "ray.train.torch.TorchTrainer(",
        "RunConfig(": "RunConfig(failure_config=ray.train.FailureConfig(max_failures=-1), "
        "checkpoint_config=ray.train.CheckpointConfig(num_to_keep=3), ",
        f"import forge_ray{MARK}": inspect.getsource(plain_steps),
    }
    for ours, plain in changes.items():
        assert source.count(ours) == 1, ours
        source = source.replace(ours, plain)
    assert "forge_ray" not in source
    return source


def start(stack, cluster, folder, script):
    options = [f"--storage={folder}", "--name=run", "--steps=1000000", f"--max-workers={len(cluster.nodes)}"]
    log = folder / "job.log"
    process = stack.enter_context(running([sys.executable, script, *options], log, env=cluster.env))
    return RunningJob(process, Folder(folder / "run"), log)


class Elastic(Ours):
    def __init__(self, stack, cluster, folder, example):
        self.job = start(stack, cluster, folder, CHECKOUT / f"jobs/{example}.py")


class Plain(Recipe):
    name = "plain Ray Train"

    def __init__(self, stack, cluster, folder, example):
        self._log, script = folder / "steps.jsonl", folder / "plain.py"
        self._log.touch()
        script.write_text(plain_source(example, self._log))
        self.job = start(stack, cluster, folder, script)


SIDES = {"ours": Elastic, "plain": Plain}


def through_faults(scene, rounds):
    """By fault, for each round: the seconds without a step, and whether the other workers kept their pids."""

    def pids():
        return {worker["pid"] for worker in scene.side.latest()[1]}

    spans = []
    for number, fault in enumerate(FAULTS * rounds):
        time.sleep(CALM_SECONDS + number % 7 * 0.37)  # at no fixed distance from a save
        began, before = time.time(), pids()
        fault(scene)
        scene.until_training_on(len(scene.cluster.nodes))
        spans.append((fault.__name__, began, time.time(), len(before & pids()) == NODES - 1))
    steps, costs = scene.side.steps(), defaultdict(list)
    for name, began, ended, kept_pids in spans:
        costs[name].append((cost(steps, began, ended)[0], kept_pids))
    return costs


def undisturbed_losses(example, last_step):
    """On one worker."""
    with contextlib.ExitStack() as stack:
        cluster = stack.enter_context(LocalCluster(1))
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))
        job = Elastic(stack, cluster, folder, example).job
        job.until(lambda: job.status()["step"] >= last_step, "the undisturbed run", timeout=1200)
        return job.losses()


def compare(example, sides, rounds):
    idle, losses = {}, None
    for side in sides:
        with contextlib.ExitStack() as stack:
            scene = Scene(stack, side, example)
            for fault, each_round in through_faults(scene, rounds).items():
                seconds, kept_pids = zip(*each_round, strict=True)
                idle[side, fault] = np.median(seconds)
                print(
                    f"{example}, {side.name}, {fault}: idle {np.round(seconds, 2)} s, "
                    f"survivors kept their pids in {sum(kept_pids)} of {rounds}",
                    flush=True,
                )
            if side is Elastic and example == EXACT_EXAMPLE:
                losses = scene.side.job.losses()
    if {Elastic, Plain} <= set(sides):
        for fault in FAULTS:
            ours, plain = idle[Elastic, fault.__name__], idle[Plain, fault.__name__]
            print(
                f"{example}, {fault.__name__}: median idle {ours:.2f} s against {plain:.1f} s, "
                f"ratio {ours / plain:.3f} (target: at most {MOST_IDLE_RATIO})",
                flush=True,
            )
    if losses:
        assert list(losses) == list(range(1, len(losses) + 1)), "the history has a gap"
        expected = undisturbed_losses(example, len(losses))
        difference = max(abs(loss - expected[step]) for step, loss in losses.items())
        print(
            f"{example}: over {len(losses)} steps the losses are within {difference:.1e} of an undisturbed "
            f"run's (target: {MOST_LOSS_DIFFERENCE:.0e})",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--examples", nargs="+", choices=EXAMPLES, default=EXAMPLES)
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=list(SIDES))
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    for name in arguments.examples:
        compare(name, [SIDES[each] for each in arguments.sides], arguments.rounds)
