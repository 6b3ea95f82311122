"""forge-ray and Ray Train's documented elastic recipe through the same faults, on three one-worker nodes.

usage: python benchmarks/faults.py [start] [single] [soak] [overhead] [compiled]
       python benchmarks/faults.py [hosts] [hosts_soak] [hosts_strain] [torchft]

The last four run a larger model on test hosts with a real network; see host_faults.py.
"""

import argparse
import contextlib
import itertools
import json
import os
import signal
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1]))

from benchmarks.host_faults import hosts, hosts_soak, hosts_strain, torchft
from forge_ray.checkpoint.cadence import FIRST_SNAPSHOTS
from forge_ray.metrics.history import timeline
from tests.support.cluster import LocalCluster
from tests.support.jobs import start_job
from tests.support.servers import running, wait_for

NODES = 3
NOTICE_SECONDS = 10
CALM_SECONDS = 3
ENDLESS = "train.steps=1000000"
MODEL_100M = "model.dim=768 model.n_layers=16 model.n_heads=12 model.n_kv_heads=4 model.ffn_dim=2048"
TOKENS_PER_STEP = 8 * 128


class Step(NamedTuple):
    number: int
    ended: float
    seconds: float
    group: object
    world_size: int


class Ours:
    name = "forge-ray"

    def __init__(self, stack, cluster, folder, *settings):
        defaults = [ENDLESS, "metrics.enable_mlflow=true", *settings]
        self.job = stack.enter_context(start_job(folder, *defaults, env=cluster.env))

    def latest(self):
        status = self.job.status()
        return status["step"], status["workers"]

    def steps(self):
        line = timeline(self.job.run)
        sizes = {event["attempt"]: event["world_size"] for event in self.job.events("start", "regroup")}
        columns = (line[name][line.is_step] for name in ("step", "time", "seconds", "attempt"))
        return [
            Step(int(n), ended, seconds, a, sizes.get(a))
            for n, ended, seconds, a in zip(*columns, strict=True)
        ]


class Recipe:
    name = "recipe"

    def __init__(self, stack, cluster, folder):
        self._log = folder / "steps.jsonl"
        self._log.touch()
        command = [sys.executable, Path(__file__).with_name("stock_recipe.py"), folder]
        stack.enter_context(running(command, folder / "recipe.log", env=cluster.env))

    def latest(self):
        with self._log.open("rb") as log:
            log.seek(max(0, self._log.stat().st_size - 2000))
            lines = log.read().split(b"\n")
        last = json.loads(lines[-2]) if len(lines) > 2 else {"step": 0, "workers": []}
        return last["step"], last["workers"]

    def steps(self):
        rows = map(json.loads, self._log.read_text().split("\n")[:-1])
        return [
            Step(r["step"], r["time"], r["seconds"], r["workers"][0]["pid"], len(r["workers"])) for r in rows
        ]


class Scene:
    """One side on a cluster of its own. Faults strike the nodes in turn, oldest first."""

    def __init__(self, stack, side, *settings, **node_options):
        self.cluster = stack.enter_context(LocalCluster(NODES, **node_options))
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))
        self.submitted = time.time()
        self.side = side(stack, self.cluster, folder, *settings)
        self._harmed = set()
        self._turn = itertools.count()
        self.until_training_on(NODES)

    def until_training_on(self, count, timeout=600):
        first_seen = {}

        def is_training():
            time.sleep(0.4)  # the cores are the workers'
            step, workers = self.side.latest()
            pids = frozenset(worker["pid"] for worker in workers)
            first_seen[pids] = min(first_seen.get(pids, step), step)
            return len(pids) == count and not pids & self._harmed and step > first_seen[pids]

        wait_for(is_training, f"{self.side.name} to train on {count}", timeout)

    def _harm(self, node_id):
        """The node's worker. In the soak there may be none, while the recipe is still starting one."""
        pids = [worker["pid"] for worker in self.side.latest()[1] if worker["node_id"] == node_id]
        self._harmed.update(pids)
        return pids

    def _oldest(self):
        self._harm(node_id := next(iter(self.cluster.nodes)))
        return node_id

    def _signal_a_worker(self, number):
        for pid in self._harm(list(self.cluster.nodes)[next(self._turn) % len(self.cluster.nodes)]):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)

    def worker_killed(self):
        self._signal_a_worker(signal.SIGKILL)

    def worker_frozen(self):
        self._signal_a_worker(signal.SIGSTOP)

    def node_killed(self):
        self.cluster.kill_node(self._oldest())

    def node_drained(self):
        self.cluster.drain_node(node_id := self._oldest(), NOTICE_SECONDS)
        time.sleep(NOTICE_SECONDS)
        self.cluster.kill_node(node_id)

    def node_joins(self):
        self.cluster.add_node()

    def node_silent(self):
        self.cluster.freeze_node(node_id := self._oldest())
        self.until_training_on(NODES - 1)
        self.cluster.kill_node(node_id)


CYCLE = [Scene.worker_killed, Scene.node_drained, Scene.node_joins, Scene.node_killed, Scene.node_joins]
# The recipe waits out a 10-minute health check for these, so only our side takes them.
FREEZES = [Scene.worker_frozen, Scene.node_silent, Scene.node_joins]


def kept(steps):
    result = []
    for step in steps:
        while result and result[-1].number >= step.number:
            result.pop()
        result.append(step)
    return result


def cost(steps, began, ended):
    """Every regroup that a fault leads to counts, so a killed worker's includes its replacement's joining."""
    idle = redone = 0
    for index, (before, after) in enumerate(itertools.pairwise(steps)):
        if before.group != after.group and began < after.ended < ended:
            idle += after.ended - before.ended
            redone += sum(step.seconds for step in kept(steps[: index + 1]) if step.number >= after.number)
    in_use = next(
        (step.ended - began for step in steps if step.ended > began and step.world_size == NODES), 0
    )
    return idle, redone, in_use


def start(options):
    """With a core for the head and one for a node, since real ones share none."""
    cores, seconds = os.sched_getaffinity(0), []
    head, node = sorted(cores)[:2]
    for _ in range(options.rounds):
        with contextlib.ExitStack() as stack:
            stack.callback(os.sched_setaffinity, 0, cores)
            os.sched_setaffinity(0, {head})
            cluster = stack.enter_context(LocalCluster())
            os.sched_setaffinity(0, {node})
            cluster.add_node()
            os.sched_setaffinity(0, {head})
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))
            submitted, side = time.time(), Ours(stack, cluster, folder, *options.set)
            side.job.until(lambda side=side: "[start]" in side.job.log, "the start")
            seconds.append(wait_for(side.steps, "the first step")[0].ended - submitted)
    print(f"first step after {np.median(seconds):.1f} s: {np.round(seconds, 1)}", flush=True)


def single(options):
    costs = defaultdict(list)
    for side, faults in ((Recipe, CYCLE), (Ours, CYCLE + FREEZES))[options.no_recipe :]:
        with contextlib.ExitStack() as stack:
            scene, spans = Scene(stack, side, *options.set * (side is Ours)), []
            for number, fault in enumerate((faults * options.rounds)[:-1]):
                time.sleep(CALM_SECONDS + number % 7 * 0.37)  # at no fixed distance from a save
                began = time.time()
                fault(scene)
                scene.until_training_on(len(scene.cluster.nodes))
                spans.append((fault.__name__, began, time.time()))
            steps = scene.side.steps()
        print(f"{side.name}: first step {steps[0].ended - scene.submitted:.1f} s after the start", flush=True)
        for name, began, ended in spans:
            costs[name, side].append(cost(steps, began, ended))
            print(f"  {name}: {np.round(costs[name, side][-1], 2)}", flush=True)
    print("\nmedians: seconds without a step, and seconds of work redone")
    for name in dict.fromkeys(fault.__name__ for fault in CYCLE + FREEZES):
        idle, redone, in_use = np.median(costs[name, Ours], axis=0)
        line = f"{name:14} forge-ray {idle:5.1f} s, {redone:.1f} s redone"
        if costs[name, Recipe]:
            their_idle, their_redone, their_use = np.median(costs[name, Recipe], axis=0)
            line += f" | recipe {their_idle:5.1f} s, {their_redone:.1f} s redone | 1/{their_idle / idle:.0f}"
            line += f" | in use after {in_use:.1f} s and {their_use:.1f} s" if name == "node_joins" else ""
        print(line, flush=True)


def soak(options):
    tokens = {}
    for side in (Ours,) if options.no_recipe else (Ours, Recipe):
        with contextlib.ExitStack() as stack:
            scene = Scene(stack, side, *options.set * (side is Ours))
            began = time.time()
            for number, fault in zip(range(options.seconds // 30), itertools.cycle(CYCLE)):
                time.sleep(max(0, began + 15 + 30 * number - time.time()))
                fault(scene)
            time.sleep(max(0, began + options.seconds - time.time()))
            time.sleep(2)  # for the journal
            steps = [step for step in kept(scene.side.steps()) if 0 < step.ended - began <= options.seconds]
            if side is Ours and options.report:
                from forge_ray.commands.report import report

                report(scene.side.job.run, options.report)
        tokens[side] = len(steps) * TOKENS_PER_STEP
        goodput = sum(step.seconds for step in steps) / options.seconds
        print(
            f"{side.name}: {tokens[side]:,} tokens kept in {options.seconds} s, goodput {goodput:.1%}",
            flush=True,
        )
    if Recipe in tokens:
        print(f"ratio {tokens[Ours] / max(1, tokens[Recipe]):.1f}")


def overhead(options):
    """Steps within reach of a save against the others, in one run that lasts past its first checkpoint."""
    runs = {"tiny": (75, 0.3, ["checkpoint.every_seconds=30"]), "100M": (680, 12, MODEL_100M.split())}
    for name in options.models:
        seconds, reach, settings = runs[name]
        settings = [*settings, "train.sharding=full", "metrics.log_interval=1", "metrics.enable_mlflow=false"]
        with contextlib.ExitStack() as stack:
            scene = Scene(stack, Ours, *settings, object_store_memory=2500 * 2**20)
            time.sleep(seconds)
            line = timeline(scene.side.job.run, ["time/checkpoint_sec"])
            durable = [event["time"] - event["seconds"] for event in scene.side.job.events("checkpoint")]
        in_last_group = line.is_step & (line["attempt"] == line["attempt"][line.is_step].max())
        ended, stall = (line[each][in_last_group] for each in ("time", "time/checkpoint_sec"))
        began, length, stall = ended[:-1], np.diff(ended), stall[1:]
        saves = began[stall > 2e-4]
        since_save = began[:, None] - saves
        within_reach = (since_save >= 0) & (since_save < reach)
        quiet = length[~within_reach.any(axis=1)].mean()
        costs = (length - quiet) @ within_reach
        is_durable = np.array([any(abs(each - other) < quiet / 2 for other in durable) for each in saves])
        snapshots, snapshot_costs = saves[~is_durable], costs[~is_durable]
        later = began >= snapshots[FIRST_SNAPSHOTS]
        print(
            f"{name}: {len(snapshots)} snapshots and {len(durable)} checkpoint(s) in {length.sum():.0f} s "
            f"cost {1 - quiet / length.mean():.1%}, and {1 - quiet / length[later].mean():.1%} "
            f"from the third snapshot on\n"
            f"  a step takes {quiet:.3f} s; the first two snapshots cost {snapshot_costs[:2].round(3)} s, "
            f"later ones {snapshot_costs[2:].mean():.3f} s, checkpoints {costs[is_durable].round(3)} s\n"
            f"  longest stall {stall[later].max():.3f} s; work at risk: median "
            f"{np.median(np.diff(snapshots[1:])):.1f} s, at most {np.diff(snapshots).max():.1f} s",
            flush=True,
        )


def compiled(_):
    with contextlib.ExitStack() as stack:
        os.environ["TORCH_TRACE"] = traces = stack.enter_context(tempfile.TemporaryDirectory())
        stack.callback(os.environ.pop, "TORCH_TRACE")
        scene = Scene(stack, Ours, "train.compile=true")

        def compilations():
            return sum(file.read_text().count('"dynamo_start"') for file in Path(traces).iterdir())

        before, began = compilations(), time.time()
        for count in (2, 1):
            scene.node_killed()
            scene.until_training_on(count)
        idle = cost(scene.side.steps(), began, time.time())[0]
        print(f"{before} compilations at the start, {compilations() - before} in two regroups ({idle:.1f} s)")


if __name__ == "__main__":
    on_hosts = (hosts, hosts_soak, hosts_strain, torchft)
    parts = {part.__name__: part for part in (start, single, soak, overhead, compiled, *on_hosts)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=int, default=600, help="of a soak or the strain")
    parser.add_argument("--models", nargs="+", default=["tiny", "100M"], help="for the overhead")
    parser.add_argument("--no-recipe", action="store_true", help="run only our side")
    parser.add_argument("--faults", nargs="+", default=["vanish", "kill", "drain", "link"], help="on hosts")
    parser.add_argument(
        "--step-seconds", type=float, help="on hosts: pace the steps, as a larger batch would"
    )
    parser.add_argument("--workers-per-host", type=int, default=1)
    parser.add_argument("--timeouts", nargs="+", type=float, default=[5, 2], help="torchft's")
    parser.add_argument(
        "--set", nargs="+", default=[], metavar="KEY=VALUE", help="more settings for our side"
    )
    parser.add_argument("--report", type=Path, help="where to write our soak's report")
    arguments = parser.parse_args()
    for part in arguments.parts:
        parts[part](arguments)
