"""Runs a job of our own trainer: preflight, submission and launch.

Ray is imported only once the cluster is chosen, because a private cluster's settings must come first.
"""

from __future__ import annotations

import contextlib
import importlib
import math
import time
import uuid
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING

from forge_ray.checkpoint.catalog import LastSave, copy_into
from forge_ray.cluster.connect import connected
from forge_ray.cluster.submission import run_to_its_end
from forge_ray.commands.plan import Plan
from forge_ray.commands.planning.provenance import code_changes, make_record, write_files
from forge_ray.config import Job
from forge_ray.elastic.status import Machine
from forge_ray.errors import BadInput
from forge_ray.imports import without_collecting
from forge_ray.runs import Ending, Submission, refuse_if_alive, succeed
from forge_ray.storage import Folder
from forge_ray.train.admission import BF16, Admission, train_on_worker
from forge_ray.train.spikes import PinAndAdvise

if TYPE_CHECKING:
    from forge_ray.cluster.metrics.hub import Hub
    from forge_ray.cluster.nodes import Need


def train(plan: Plan, job_file: bytes | None) -> None:
    job = plan.job
    if plan.is_finished:
        print(f"{plan.run} is already finished, at step {job.train.steps}. A new run needs a new run.name.")
        return
    record = make_record(plan, job_file)
    refuse_if_alive(plan.run, plan.earlier)
    with contextlib.ExitStack() as stack:
        with _probe(Folder(job.run.storage)) as probe:
            stack.enter_context(connected(math.ceil(job.cluster.min_workers * job.cluster.cpus_per_worker)))
            need, lowest_tier = _preflight(plan, [*probe, *plan.shared_paths])
        submission = succeed(plan.run, plan.earlier, record)
        write_files(submission, plan, job_file)
        run_to_its_end(submission, partial(_launch, plan, submission, need, lowest_tier), PinAndAdvise(job))


def _preflight(plan: Plan, shared_paths: list[str]) -> tuple[Need, int]:
    """Refuse a job that the nodes cannot see or hold. Each worker is checked again as it comes."""
    from forge_ray.cluster.nodes import need_of, survey

    job = plan.job
    need, admission, exclude = need_of(job.cluster), Admission(job), job.cluster.exclude
    found = [
        (machine, room)
        for machine, room in survey(need, shared_paths, meanwhile=_import_ray_train)
        if not machine.node_is_named_in(exclude)
    ]
    newer = sum(
        room for each, room in found if admission.tier(each) == BF16 and not each.is_named_in(exclude)
    )
    lowest_tier = BF16.level if newer >= job.cluster.min_workers else 0
    used = [
        (machine, need.slots(machine.resources))
        for machine, _ in found
        if admission.tier(machine).level >= lowest_tier
    ]
    for machine, neighbours in used:
        admission.check(machine, neighbours)
    if plan.real_job and used:
        print(would_it_fit(plan.real_job, used))
    return need, lowest_tier


def _import_ray_train() -> None:
    with without_collecting():
        importlib.import_module("forge_ray.cluster.launch")


def would_it_fit(real_job: Job, machines: list[tuple[Machine, int]]) -> str:
    """Each machine comes with the number of workers that its node has room for."""
    subject = f"The real job, with a vocabulary of {real_job.model.vocab_size:,} tokens,"
    try:
        for machine, neighbours in machines:
            Admission(real_job).check(machine, neighbours)
    except BadInput as refusal:
        return f"{subject} would be refused here. {refusal}"
    return f"{subject} would fit on these nodes too."


def _launch(
    plan: Plan,
    submission: Submission,
    need: Need,
    lowest_tier: int,
    hub: Hub,
    should_stop: Callable[[], bool],
) -> Ending:
    record = submission.record()
    for line in [f"Run {plan.run}", *plan.stream.plan()]:
        hub.event("notice", line)
    if plan.earlier and (changes := code_changes(plan.earlier.record(), record)):
        hub.event("code_changed", f"The code differs from the last job's: {', '.join(changes)}.")
    if plan.fork_source:
        hub.event("fork", f"Forking from {record['parent']}.", parent=record["parent"])
        copy_into(submission, plan.fork_source)

    _import_ray_train()
    from forge_ray.cluster.launch import launch
    from forge_ray.cluster.runner.runner import RunSpec

    shared = [submission.folder.path("submission.json")] if plan.run.is_local else []
    spec = RunSpec(
        plan.job,
        submission,
        hub,
        need,
        plan.job.most_workers,
        Admission(plan.job),
        LastSave(plan.first_step, time.time()),
        shared_paths=(*shared, *plan.shared_paths),
        lowest_tier=lowest_tier,
    )
    return launch(spec, train_on_worker, should_stop)


@contextlib.contextmanager
def _probe(storage: Folder) -> Iterator[list[str]]:
    """A new file in run.storage. It proves that we can write there, and that a node sees the same folder."""
    name = f".probe-{uuid.uuid4().hex}"
    try:
        storage.write(name, b"")
    except OSError as error:
        raise BadInput(f"run.storage: cannot write to {storage}: {error}") from None
    try:
        yield [storage.path(name)] if storage.is_local else []
    finally:
        storage.delete(name)
