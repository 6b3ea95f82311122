"""Seeded faults on replicas in real processes, without Ray. Any broken promise ends it with an error.

usage: python benchmarks/replica_faults.py [--faults 200] [--seed 0]

Each run of 30 steps is compared with an undisturbed one. tests/replicas/run.py has the checks.
"""

import argparse
import itertools
import random
import sys
import tempfile
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from tests.replicas.run import MODELS, Run, strike_at_random

KINDS = ("kill", "abort", "silence")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0, help="of the first run")
    options = parser.parse_args()
    counts, worst, steps, checkpoints = Counter(), 0.0, 0, 0
    for seed in itertools.count(options.seed):
        if counts.total() >= options.faults:
            break
        choices, model = random.Random(seed), list(MODELS)[seed % len(MODELS)]
        nodes = choices.choice(["abc", "aabb", "abbccc", "aab"])
        kind = {"spans_nodes": seed % 3 == 2, "moves_rows": seed % 4 >= 2}
        with tempfile.TemporaryDirectory() as folder, Run(folder, model, nodes, 30, **kind) as run:
            while not run.has_finished and counts.total() < options.faults:
                if fault := strike_at_random(run, choices):
                    counts[fault.place if isinstance(fault.place, str) else "at random", fault.kind] += 1
            if not run.has_finished:
                run.add("d")
                run.train(1)
            difference = run.check()
        worst, steps = max(worst, difference), steps + len(run.losses)
        checkpoints += run.compared_checkpoints
        print(f"seed {seed}, {model}: {len(run.groups)} groups, losses within {difference:.1e}", flush=True)
    print(f"\n{'':20}", *(f"{kind:>8}" for kind in KINDS))
    for place in sorted({place for place, _ in counts}):
        print(f"{place:20}", *(f"{counts[place, kind]:8}" for kind in KINDS))
    print(f"\n{counts.total()} faults in {steps} steps. Largest difference in a loss: {worst:.1e}.")
    print(f"The replicas were bit-identical, and so were the {checkpoints} checkpoints compared with them.")


if __name__ == "__main__":
    main()
