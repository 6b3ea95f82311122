"""Runs a job: preflight, submission, training, and an ending that is true however it comes."""

import contextlib
import math
import shlex
import time
import uuid
from collections.abc import Iterator

from forge_ray.checkpoint.catalog import LastSave, copy_into
from forge_ray.cluster.connect import connected
from forge_ray.commands.plan import Plan
from forge_ray.commands.provenance import code_changes, make_record, write_files
from forge_ray.commands.stop_requests import Interrupted, StopRequests
from forge_ray.errors import BadInput, ForgeError
from forge_ray.metrics.secrets import redact
from forge_ray.runs import Ending, Submission, refuse_if_alive, succeed
from forge_ray.storage import Folder

TRACKER_SECONDS = 20
# `ray job stop` kills the driver 3 s after its signal.
HURRIED_TRACKER_SECONDS = 1.5


def train(plan: Plan, job_file: bytes | None) -> None:
    job = plan.job
    if plan.is_finished:
        print(
            f"{plan.run} is already finished, at step {job.train.steps}. Choose another run.name to train anew."
        )
        return
    record = make_record(plan, job_file)
    refuse_if_alive(plan.run, plan.earlier)
    with connected(min_cpus=math.ceil(job.cluster.min_workers * job.cluster.cpus_per_worker)):
        # Ray is imported only now: a private cluster's settings must come first.
        from forge_ray.cluster.hub import Hub
        from forge_ray.cluster.launch import launch
        from forge_ray.cluster.nodes import preflight
        from forge_ray.cluster.roster import Assignment

        shared = plan.stream.local_paths()
        with _marked(plan) as marker:
            need = preflight(job, [*marker, *shared])
        submission = succeed(plan.run, plan.earlier, record)
        with submission.renewing(), StopRequests(submission) as requests:
            write_files(submission, plan, job_file)
            hub = Hub.start(submission, watch_spikes=False)
            ending: Ending = "failed"
            reason = ""
            try:
                for line in [f"Run {plan.run}", *plan.stream.plan()]:
                    hub.event("notice", line)
                if plan.earlier and (changes := code_changes(plan.earlier.record(), record)):
                    hub.event("code_changed", f"The code differs from the last job's: {', '.join(changes)}.")
                if plan.fork_source:
                    hub.event("fork", f"Forking from {record['parent']}.", parent=record["parent"])
                    copy_into(submission, plan.fork_source)
                shared += [submission.folder.path("submission.json")] if plan.run.is_local else []
                last_save = LastSave(plan.first_step, time.time())
                assignment = Assignment(job, submission, hub, need, shared, last_save)
                ending = launch(assignment, requests.should_stop)
                if ending == "stopped":
                    hub.event("stop", "Stopped on request and saved. Run the same job again to resume.")
            except Interrupted as error:
                ending, reason = "interrupted", str(error)
                raise
            except Exception as error:
                reason = str(error)
                raise
            finally:
                if requests.is_hurried:
                    _end(submission, ending, reason)
                hub.close(ending, HURRIED_TRACKER_SECONDS if requests.is_hurried else TRACKER_SECONDS)
                _end(submission, ending, reason)
    if ending == "stopped" and requests.was_signalled:
        raise ForgeError(
            f"Stopped by a signal before the end. See: forge-ray status {shlex.quote(plan.run.uri)}"
        )


@contextlib.contextmanager
def _marked(plan: Plan) -> Iterator[list[str]]:
    """A new file in run.storage. It proves that we can write there, and that a node sees the same folder."""
    storage, name = Folder(plan.job.run.storage), f".probe-{uuid.uuid4().hex}"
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
