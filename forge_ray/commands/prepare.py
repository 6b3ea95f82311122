"""forge-ray prepare: chooses where the work runs, and reports on it."""

import contextlib
import os
import shlex
import time
from contextlib import AbstractContextManager

from forge_ray.cluster.connect import cluster_is_named
from forge_ray.cluster.prepare import cluster_workers
from forge_ray.data.prepare.first_pass import BLOCK_BYTES
from forge_ray.data.prepare.pipeline import Plan, Request, make_plan, prepare
from forge_ray.data.prepare.workers import IN_PROCESS, Workers, local_pool
from forge_ray.errors import BadInput
from forge_ray.metrics.lines import printable


def say(line: str) -> None:
    print(printable(line), flush=True)


def run_prepare(request: Request, workers: int | None = None) -> None:
    began = time.monotonic()
    plan = make_plan(request, say)
    if "_ray_pkg_" in plan.output.uri:
        raise BadInput(
            f"--output {request.output} is inside the job's temporary working directory, which Ray deletes. "
            "Give an absolute path or a URI."
        )
    stored = sum(source.size for source in plan.sources)
    say(f"Preparing {len(plan.sources):,} file(s), {stored / 1e6:,.1f} MB, with {plan.tokenizer.name}")
    with _workers(plan, workers) as chosen:
        splits = prepare(plan, chosen, say)["splits"]
    train, held_out = (sum(splits[split]["tokens"]) for split in ("train", "held_out"))
    documents = sum(sum(split["documents"]) for split in splits.values())
    seconds = time.monotonic() - began
    say(
        f"Wrote {documents:,} documents: {train:,} tokens to train on and {held_out:,} held out, in "
        f"{seconds:.1f} s ({(train + held_out) / seconds / 1e6:.1f} M tokens/s)"
    )
    say(f"Train on it with {shlex.quote(f'data.path={plan.output}')}")


def _workers(plan: Plan, limit: int | None) -> AbstractContextManager[Workers]:
    if plan.text_size <= BLOCK_BYTES:  # one task's worth, for which the tokenizer's own threads serve
        return contextlib.nullcontext(IN_PROCESS)
    if cluster_is_named():
        return cluster_workers(limit)
    return local_pool(limit or len(os.sched_getaffinity(0)))
