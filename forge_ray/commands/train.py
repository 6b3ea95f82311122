"""Runs a job: preflight, submission, training, and an ending that is true however it comes.

Ray is imported only once the cluster is chosen, because a private cluster's settings must come first.
"""

from __future__ import annotations

import contextlib
import math
import shlex
import time
import uuid
from collections.abc import Iterator
from typing import TYPE_CHECKING

from forge_ray.checkpoint.catalog import LastSave, copy_into
from forge_ray.cluster.connect import connected
from forge_ray.commands.plan import Plan
from forge_ray.commands.planning.provenance import code_changes, make_record, write_files
from forge_ray.commands.stop_requests import StopRequests
from forge_ray.errors import BadInput, ForgeError, Interrupted
from forge_ray.imports import without_collecting
from forge_ray.metrics.secrets import redact
from forge_ray.runs import Ending, Submission, refuse_if_alive, succeed
from forge_ray.storage import Folder
from forge_ray.train.spikes import PinAndAdvise

if TYPE_CHECKING:
    from forge_ray.cluster.hub import Hub
    from forge_ray.cluster.nodes import Need

TRACKER_SECONDS = 20
# `ray job stop` kills the driver 3 s after its signal.
HURRIED_TRACKER_SECONDS = 1.5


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
            from forge_ray.cluster.nodes import preflight

            need = preflight(job, [*probe, *plan.shared_paths])
        submission = succeed(plan.run, plan.earlier, record)
        stack.enter_context(submission.renewing())
        requests = stack.enter_context(StopRequests(submission))
        write_files(submission, plan, job_file)
        ending = _train_and_end(plan, submission, need, requests)
    if ending == "stopped" and requests.was_signalled:
        raise ForgeError(f"Stopped before the end. See: forge-ray status {shlex.quote(plan.run.uri)}")


def _train_and_end(plan: Plan, submission: Submission, need: Need, requests: StopRequests) -> Ending:
    from forge_ray.cluster.hub import Hub

    hub = Hub.start(submission, on_spike=PinAndAdvise(plan.job))
    ending: Ending = "failed"
    reason = ""
    try:
        ending = _launch(plan, submission, hub, need, requests)
    except (Interrupted, KeyboardInterrupt) as error:
        ending, reason = "interrupted", str(error)
        raise
    except Exception as error:
        reason = str(error)
        raise
    finally:
        # `forge-ray stop` returns at the ending, so the trackers come first unless a kill is near.
        if requests.is_hurried:
            _end(submission, ending, reason)
        hub.close(ending, HURRIED_TRACKER_SECONDS if requests.is_hurried else TRACKER_SECONDS)
        _end(submission, ending, reason)
    return ending


def _launch(plan: Plan, submission: Submission, hub: Hub, need: Need, requests: StopRequests) -> Ending:
    record = submission.record()
    for line in [f"Run {plan.run}", *plan.stream.plan()]:
        hub.event("notice", line)
    if plan.earlier and (changes := code_changes(plan.earlier.record(), record)):
        hub.event("code_changed", f"The code differs from the last job's: {', '.join(changes)}.")
    if plan.fork_source:
        hub.event("fork", f"Forking from {record['parent']}.", parent=record["parent"])
        copy_into(submission, plan.fork_source)

    with without_collecting():
        from forge_ray.cluster.launch import launch
        from forge_ray.cluster.roster import Assignment

    shared = [submission.folder.path("submission.json")] if plan.run.is_local else []
    last_save = LastSave(plan.first_step, time.time())
    assignment = Assignment(plan.job, submission, hub, need, shared + plan.shared_paths, last_save)
    ending = launch(assignment, requests.should_stop)
    if ending == "stopped":
        hub.event("stop", "Stopped on request and saved. Run the same job again to resume.")
    return ending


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


def _end(submission: Submission, ending: Ending, reason: str) -> None:
    with contextlib.suppress(OSError):  # the lease then expires, and the run reads as interrupted
        submission.end(ending, redact(reason))
