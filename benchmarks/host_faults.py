"""`llama-135m` on three test hosts at 10 Gbit/s, through faults at random moments. Run it through faults.py.

Time lost is wall time beyond what the steps usually take on the workers that are left. The hosts share this
machine's cores, so a newcomer's warm-up slows the others down; a join is counted from its regroup.
"""

import contextlib
import itertools
import os
import random
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

from forge_ray.metrics.history import timeline
from tests.support.hosts import HEAD, Network
from tests.support.jobs import FORGE_RAY, start_job
from tests.support.servers import running, wait_for

HOSTS, GBIT, NOTICE_SECONDS = 3, 10, 2
LAYERS = 30
PEER = Path(__file__).with_name("torchft_peer.py")
PACED = """
import time
import ray
from forge_ray.model.llama import Block

class Paced(Block):
    def forward(self, x, *arguments):
        time.sleep({seconds} * len(x) * ray.is_initialized())
        return super().forward(x, *arguments)
"""


class Scene:
    def __init__(self, stack, options):
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))
        self.network = stack.enter_context(Network(folder))
        self.each, self.draw = options.workers_per_host, random.Random(0)
        for _ in range(HOSTS):
            self.add_host()
        settings = [
            "model.preset=llama-135m",
            "train.steps=1000000",
            f"cluster.max_workers={HOSTS * self.each}",
        ]
        if options.step_seconds:  # by sleeping, as if each host had a device of its own
            rows = 2 * HOSTS * self.each
            (folder / "paced.py").write_text(PACED.format(seconds=options.step_seconds / 2 / LAYERS))
            settings += [
                f"model.block={folder}/paced.py:Paced",
                "train.compile=false",
                f"train.global_batch={rows}",
            ]
        command = [*self.network.head.enter, *FORGE_RAY, "train"]
        self.job = stack.enter_context(
            start_job(folder, *settings, *options.set, env=self.network.env, command=command)
        )
        self.settle(HOSTS * self.each, timeout=900)

    def add_host(self):
        self.network.add_host(cpus=self.each).limit(GBIT)

    def steps(self):
        """Each one's number, end, attempt and world size, and whether it was kept."""
        line = timeline(self.job.run, ["cluster/world_size"])
        columns = [line[name] for name in ("step", "time", "attempt", "cluster/world_size")]
        return list(zip(*(each[line.is_step] for each in [*columns, line.is_kept]), strict=True))

    def settle(self, workers, count=3, timeout=600):
        """Waits for some steps of one group of that size, made after this call."""
        began = time.time()

        def has_settled():
            time.sleep(0.5)
            last = self.steps()[-count:]
            is_one_group = len({(attempt, size) for _, _, attempt, size, _ in last}) == 1
            return len(last) == count and is_one_group and last[0][3] == workers and last[0][1] > began

        self.job.until(has_settled, f"{workers} workers train", timeout)

    def strike(self, fault):
        """At a random moment of a step, on the oldest host. Returns when, once all hosts train again."""
        ends = [ended for _, ended, *_ in self.steps()]
        time.sleep(self.draw.uniform(0, ends[-1] - ends[-2]))
        victim, other, *_ = self.network.hosts
        everyone, began = HOSTS * self.each, time.time()
        if fault == "link":
            with victim.cut_from(other):
                self.settle(everyone - self.each)
        elif fault == "kill":
            os.kill(min(victim.worker_pids()), signal.SIGKILL)
            self.settle(everyone - 1, count=1)
        else:
            if fault == "drain":
                self.network.drain(victim, NOTICE_SECONDS)
                time.sleep(NOTICE_SECONDS)
            victim.vanish()
            self.settle(everyone - self.each)
            self.add_host()
        self.settle(everyone)
        return began


def regroups(steps):
    """For each: when the next step ended, its world size, the seconds lost and the steps redone."""
    usual = defaultdict(list)
    for before, after in itertools.pairwise(steps):
        if before[2] == after[2]:
            usual[after[3]].append(after[1] - before[1])
    pace = {size: statistics.median(seconds) for size, seconds in usual.items()}
    found = []
    for before, after in itertools.pairwise(steps):
        if before[2] != after[2]:
            redone = before[0] + 1 - after[0]
            step = pace.get(after[3], min(pace.values()))
            found.append((after[1], after[3], after[1] - before[1] - step * (1 - redone), int(redone)))
    return pace, found


def hosts(options):
    with contextlib.ExitStack() as stack:
        scene, struck = Scene(stack, options), []
        first, (sent, step) = (
            scene.network.hosts[0],
            (scene.network.hosts[0].sent_bytes(), scene.steps()[-1][0]),
        )
        scene.settle(HOSTS * scene.each, count=5)
        per_step = (first.sent_bytes() - sent) / (scene.steps()[-1][0] - step)
        print(f"a host sends {per_step / 1e6:.0f} MB a step", flush=True)
        for fault in options.faults * options.rounds:
            struck.append((fault, scene.strike(fault)))
        pace, found = regroups(scene.steps())
        print("".join(line + "\n" for line in scene.job.log.splitlines() if line.startswith("[")))
    print(
        "usual step: " + ", ".join(f"{seconds:.2f} s on {size:.0f}" for size, seconds in sorted(pace.items()))
    )
    costs = defaultdict(list)
    for (fault, began), (_, until) in itertools.pairwise([*struck, ("", time.time())]):
        *shrinking, joining = [each for each in found if began < each[0] < until]
        costs[fault].append((sum(each[2] for each in shrinking), sum(each[3] for each in shrinking)))
        costs["join"].append(joining[2:])
    for fault, each in costs.items():
        lost, redone = zip(*each, strict=True)
        listed = ", ".join(f"{seconds:.1f}" for seconds in lost)
        print(
            f"{fault:7} median {statistics.median(lost):.1f} s lost ({listed}), {sum(redone)} step(s) redone"
        )


def hosts_soak(options):
    """A fault every 30 s: a host vanishes, one joins, a worker is killed, a host is drained, one joins."""
    with contextlib.ExitStack() as stack:
        scene = Scene(stack, options)
        began, cycle = time.time(), ["vanish", "join", "kill", "drain", "join"]
        for number, fault in zip(range(options.seconds // 30), itertools.cycle(cycle)):
            time.sleep(max(0, began + 15 + 30 * number - time.time()))
            victim = scene.network.hosts[0]
            if fault == "join":
                scene.add_host()
            elif fault == "kill":
                os.kill(min(victim.worker_pids()), signal.SIGKILL)
            else:
                if fault == "drain":
                    scene.network.drain(victim, NOTICE_SECONDS)
                    time.sleep(NOTICE_SECONDS)
                victim.vanish()
        time.sleep(max(0, began + options.seconds - time.time()) + 2)
        line = timeline(scene.job.run)
    chosen = line.is_step & line.is_kept & (line["time"] > began) & (line["time"] < began + options.seconds)
    wall = line["time"][chosen][-1] - line["time"][chosen][0] + line["seconds"][chosen][0]
    print(f"{chosen.sum()} steps kept in {wall:.0f} s, goodput {line['seconds'][chosen].sum() / wall:.1%}")


def hosts_strain(options):
    """Busy cores and 1% packet loss throughout, and each minute one host is cut off for a second."""
    with contextlib.ExitStack() as stack:
        scene = Scene(stack, options)
        everyone, began, blips = [scene.network.head, *scene.network.hosts], time.time(), 0
        for _ in range(os.cpu_count()):
            stack.enter_context(running([sys.executable, "-c", "while True: pass"], os.devnull))
        for host in everyone:
            host.lose_packets(1)
        while time.time() < began + options.seconds:
            time.sleep(scene.draw.uniform(45, 75))
            with everyone[blips % len(everyone)].cut_off():
                time.sleep(1)
            blips += 1
        scene.settle(HOSTS * scene.each)
        steps = [ended for _, ended, *_ in scene.steps() if ended > began]
        found = [event for event in scene.job.events("fault", "regroup") if event["time"] > began]
    print(
        f"{len(steps)} steps and {blips} blips in {steps[-1] - began:.0f} s: {len(found)} faults or regroups"
    )
    for event in found:
        print(f"  at {event['time'] - began:.0f} s: {event['message']}")


def torchft(options):
    """TORCHFT_PYTHON names a Python that has torchft 0.2.0 and transformers. It has no build for 3.14."""
    for timeout in options.timeouts:
        lost = [_torchft_loses(timeout, random.Random(seed)) for seed in range(options.rounds)]
        listed = ", ".join(f"{seconds:.1f}" for seconds in lost)
        print(
            f"torchft, timeout {timeout:g} s: median {statistics.median(lost):.1f} s lost ({listed})",
            flush=True,
        )


def _torchft_loses(timeout, draw):
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))
        network = stack.enter_context(Network(folder))
        for number, host in enumerate([network.head, *(network.add_host() for _ in range(HOSTS))]):
            role = [str(timeout), str(folder / f"{number}.steps")] if number else []
            host.limit(GBIT)
            command = [*host.enter, os.environ["TORCHFT_PYTHON"], PEER, f"{HEAD}:29510", *role]
            stack.enter_context(
                running(command, folder / f"{number}.log", env=network.env, stdin=subprocess.DEVNULL)
            )

        def ends(size, since=0.0):
            file = folder / f"{HOSTS}.steps"
            rows = [line.split() for line in file.read_text().split("\n")[:-1]] if file.exists() else []
            return [float(ended) for count, ended in rows if int(count) == size and float(ended) > since]

        wait_for(lambda: len(ends(HOSTS)) >= 3, "torchft to train", 600)
        time.sleep(draw.uniform(0, ends(HOSTS)[-1] - ends(HOSTS)[-2]))
        began = time.time()
        network.hosts[0].vanish()
        wait_for(lambda: len(ends(HOSTS - 1, began)) >= 4, "torchft to go on", 600)
        after = ends(HOSTS - 1, began)
        return after[0] - ends(HOSTS)[-1] - statistics.median(b - a for a, b in itertools.pairwise(after))
