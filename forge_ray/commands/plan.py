"""Works out what a job means before anything starts, and refuses bad input."""

from dataclasses import dataclass
from typing import Any

from forge_ray.checkpoint.catalog import Entry, checkpoints, find
from forge_ray.commands.resume import changed_meaning, refuse_changes, unforkable
from forge_ray.config import Job, Model
from forge_ray.config.data import Mixture
from forge_ray.config.parse import flatten, updated
from forge_ray.data.batch import Origin
from forge_ray.data.stream import Stream, fork_origin
from forge_ray.engine.origin import check_tokenizer
from forge_ray.errors import BadInput
from forge_ray.metrics.history import history
from forge_ray.model.shape import is_run, resolve_model, split_step
from forge_ray.runs import Submission, latest_submission, submissions
from forge_ray.storage import Folder, absolute

OUTPUT_FIELDS = ("run.storage", "metrics.tensorboard_dir", "profiling.trace_dir")
RAY_UPLOAD_FOLDER = "/runtime_resources/working_dir_files/"


@dataclass(frozen=True)
class Plan:
    job: Job  # resolved
    model_as_given: Model
    stream: Stream
    origin: Origin
    earlier: Submission | None
    resume_step: int | None  # of the run's newest checkpoint
    fork_source: Entry | None  # a parent's checkpoint that is still to be copied

    @property
    def run(self) -> Folder:
        return Folder(self.job.run_uri)

    @property
    def first_step(self) -> int:
        return self.resume_step or self.origin.step

    @property
    def is_finished(self) -> bool:
        ended_well = self.earlier is not None and self.earlier.state() == "finished"
        return ended_well and self.resume_step == self.job.train.steps


def make_plan(job: Job) -> Plan:
    job = with_absolute_paths(job)
    given, run = job.model, Folder(job.run_uri)
    earlier = next(reversed(submissions(run)), None)
    kept = [entry.step for entry in checkpoints(run)]
    if kept and not earlier:
        raise BadInput(
            f"{run} has checkpoints but no submissions folder. Put it back, or choose another run.name."
        )
    # A job that failed before its first step has left nothing to contradict.
    past = earlier if earlier and (kept or next(history(run, every_step=True), None)) else None
    stream = Stream(job)
    if past and given.init_from and past.record()["model_as_given"] == given.model_dump(mode="json"):
        job = job.model_copy(update={"model": past.job().model})  # init_from may be gone by now
    elif not past and not job.run.fork_from:
        check_tokenizer(given, stream.tokenizer)
    job = job.model_copy(update={"model": resolve_model(job.model, stream.vocab_size)})

    origin, fork_source = Origin(), None
    if past:
        old, record = past.job(), past.record()
        step = kept[-1] if kept else 0
        if changed := changed_meaning(old, job, record["fingerprints"], stream.fingerprints(), step):
            raise refuse_changes(old, job, changed, kept)
        job, origin = updated(job, {"run.fork_from": old.run.fork_from}), Origin(**record["origin"])
    elif job.run.fork_from:
        fork_source, origin = _plan_fork(job, job.run.fork_from, stream)
    if not kept and not fork_source and job.model.init_from and is_run(job.model.init_from):
        parent, step_or_none = split_step(job.model.init_from)
        find(Folder(parent), step_or_none)
    return Plan(job, given, Stream(job, origin), origin, earlier, kept[-1] if kept else None, fork_source)


def with_absolute_paths(job: Job) -> Job:
    """Workers have other working directories."""
    fields = flatten(job)
    settings: dict[str, Any] = {}
    for key in (*OUTPUT_FIELDS, "data.path", "data.switch_path", "run.fork_from"):
        try:
            settings[key] = _absolute(fields[key])
        except BadInput as error:
            raise BadInput(f"{key}: {error}") from None
        if key in OUTPUT_FIELDS and RAY_UPLOAD_FOLDER in f"{settings[key]}/":
            raise BadInput(
                f"{key}={fields[key]} lies in the job's temporary working directory, which Ray deletes. "
                "Give an absolute path that all nodes share, or s3:// or gs://."
            )
    return updated(job, settings)


def _absolute(location: Mixture | None) -> Mixture | None:
    if isinstance(location, dict):
        return {absolute(path): weight for path, weight in location.items()}
    return None if location is None else absolute(location)


def _plan_fork(job: Job, reference: str, stream: Stream) -> tuple[Entry, Origin]:
    location, step = split_step(reference)
    if location == job.run_uri:
        raise BadInput("run.fork_from: a fork needs a run.name of its own.")
    parent = latest_submission(Folder(location))
    source, theirs, record = find(parent.run, step), parent.job(), parent.record()
    before, after = flatten(theirs), flatten(job)
    if fixed := unforkable([key for key in after if after[key] != before[key]]):
        listed = ", ".join(f"{key}={before[key]}" for key in fixed)
        raise BadInput(
            f"run.fork_from: a fork keeps its parent's weights and optimizer, so it needs {listed}."
        )
    if record["tokenizer"]["fingerprint"] != stream.tokenizer.fingerprint:
        raise BadInput(f"data.path: prepare it with the parent's tokenizer, {record['tokenizer']['name']}.")
    if job.train.steps <= source.step:
        raise BadInput(f"train.steps ({job.train.steps}) must be above the step of the fork ({source.step}).")
    if job.metrics.wandb_run_id and job.metrics.wandb_run_id == theirs.metrics.wandb_run_id:
        raise BadInput("metrics.wandb_run_id is the parent's. Give the fork its own, or set it to none.")
    return source, fork_origin(theirs, Origin(**record["origin"]), record["fingerprints"], source.step)
