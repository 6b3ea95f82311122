"""Runs the controller through seeded schedules of faults in a simulated cluster, and times its decisions.

usage: python benchmarks/simulate.py [--schedules N] [--first SEED]
       python benchmarks/simulate.py --replay SEED
"""

import argparse
import gc
import sys
import time
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from tests.elastic.simulator.schedules import LARGEST, Fault, Schedule, draw
from tests.elastic.simulator.world import World

SIZES = (1, 4, 16, 64, 256, LARGEST)
DECISION_SECONDS = 0.05


def run_schedules(seeds: range) -> bool:
    sizes, faults, endings, failed = Counter(), Counter(), Counter(), 0
    began = time.process_time()
    for seed in seeds:
        schedule = draw(seed)
        sizes[next(size for size in SIZES if schedule.workers <= size)] += 1
        faults.update(fault.kind for fault in schedule.faults)
        try:
            ending = World(schedule).play().ending
            endings[ending if isinstance(ending, str) else type(ending).__name__] += 1
        except Exception as error:
            failed += 1
            kinds = [fault.kind for fault in schedule.faults]
            print(f"seed {seed} ({schedule.workers} workers, {kinds}): {error!r:.150}", flush=True)
    print(f"{len(seeds)} schedules in {time.process_time() - began:.0f} s of CPU time, {failed} failed")
    print("workers:", ", ".join(f"up to {size}: {sizes[size]}" for size in SIZES))
    for name, counts in (("faults", faults), ("endings", endings)):
        print(f"{name}:", ", ".join(f"{kind} {count}" for kind, count in counts.most_common()))
    return not failed


def time_decisions() -> bool:
    """The collector is off, since a full pass would charge the controller for the simulator's objects."""
    slowest = 0.0
    gc.disable()
    for per_node in (1, 8):
        for kinds in (("crash", "vanish"), ("partition", "one_way_link")):
            faults = tuple(Fault(8, kind) for kind in kinds)
            schedule = Schedule(1, LARGEST // per_node, per_node, 8, LARGEST, faults, snapshot_seconds=12)
            seconds = World(schedule).play().slowest_decision
            gc.collect()
            print(f"slowest decision, {LARGEST} workers, {per_node} a node, {kinds}: {seconds * 1000:.1f} ms")
            slowest = max(slowest, seconds)
    gc.enable()
    return slowest < DECISION_SECONDS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--schedules", type=int, default=10_000)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--replay", type=int, metavar="SEED", help="print all that happens in one schedule")
    parser.add_argument("--no-timing", action="store_true", help="do not time decisions at 1,024 workers")
    args = parser.parse_args()
    if args.replay is not None:
        print(schedule := draw(args.replay))
        World(schedule, trace=print).play()
        return
    has_passed = run_schedules(range(args.first, args.first + args.schedules))
    is_quick = args.no_timing or time_decisions()
    sys.exit(not (has_passed and is_quick))


if __name__ == "__main__":
    main()
