"""Works out what a job means before anything starts, and refuses bad input."""

from dataclasses import dataclass, replace
from typing import Any

from forge_ray.checkpoint.catalog import Entry, checkpoints, find
from forge_ray.commands.planning.init_from import check_tokenizer, pin_init_from
from forge_ray.commands.planning.resume import changed_meaning, refuse_changes, resumed_model, unforkable
from forge_ray.config import Job, Model
from forge_ray.config.data import Mixture
from forge_ray.config.limits import check_limits
from forge_ray.config.parse import flatten, updated
from forge_ray.data.batch import Origin
from forge_ray.data.stream import Stream, fork_origin
from forge_ray.errors import BadInput
from forge_ray.metrics.history import history
from forge_ray.models.custom.source import refuse_untrusted
from forge_ray.models.lineage import Inheritance, inherited_from, inherited_from_run
from forge_ray.models.shape import is_custom, is_run, resolve_model, split_step
from forge_ray.runs import Submission, latest_submission, refuse_own_loop, submissions
from forge_ray.storage import Folder, absolute
from forge_ray.train.optimizers.schedule import default_optimizer, rewarmed

OUTPUT_FIELDS = ("run.storage", "metrics.tensorboard_dir", "profiling.trace_dir")
RAY_UPLOAD_FOLDER = "/runtime_resources/working_dir_files/"
# Their defaults depend on the job, so a resume or a fork that leaves them unset keeps what the run had.
KEPT_IF_UNSET = ("lr", "warmup_steps", "rewarm_from")
# Llama 3's. A trial has no data to ask, and few tokenizers have more.
ASSUMED_VOCABULARY = 128_256


@dataclass(frozen=True)
class Plan:
    job: Job  # resolved
    model_as_given: Model
    stream: Stream
    origin: Origin
    earlier: Submission | None
    resume_step: int | None  # of the run's newest checkpoint
    fork_source: Entry | None  # a parent's checkpoint that is still to be copied
    inheritance: Inheritance
    real_job: Job | None = None  # of which this one is a trial

    @property
    def run(self) -> Folder:
        return Folder(self.job.run_uri)

    @property
    def first_step(self) -> int:
        return self.resume_step or self.origin.step

    @property
    def shared_paths(self) -> list[str]:
        """What every node must be able to see, beside the run's own folder."""
        origin = self.job.model.init_from or ""
        loads_origin = self.resume_step is None and not self.fork_source and origin.startswith("/")
        weights = [split_step(origin)[0] if is_run(origin) else origin] if loads_origin else []
        return [*self.stream.local_paths(), *weights]

    @property
    def is_finished(self) -> bool:
        ended_well = self.earlier is not None and self.earlier.state() == "finished"
        return ended_well and self.resume_step == self.job.train.steps


def make_plan(job: Job, trust_code: bool = False) -> Plan:
    check_limits(job)
    job = with_absolute_paths(job)
    given, run = job.model, Folder(job.run_uri)
    earlier = next(reversed(submissions(run)), None)
    refuse_own_loop(earlier, "Resuming", "Run its script again to resume it, or choose another run.name.")
    kept = [entry.step for entry in checkpoints(run)]
    if kept and not earlier:
        raise BadInput(
            f"{run} has checkpoints but no submissions folder. Put it back, or choose another run.name."
        )
    # A job that failed before its first step has left nothing to contradict.
    past = earlier if earlier and (kept or next(history(run, every_step=True), None)) else None
    if not past:
        _check_parent(job)
    stream = Stream(job)
    _check_evaluation(job, stream)
    if not past and not job.run.fork_from:
        check_tokenizer(given, stream.tokenizer)
    model = resolve_model(resumed_model(given, past) if past else given, stream.vocab_size)
    if is_custom(model) and not is_custom(given) and not trust_code:
        raise refuse_untrusted(model.init_from)
    job = job.model_copy(update={"model": model})
    _check_context_parallel(job)

    origin, fork_source = Origin(), None
    if past:
        old, record = past.job(), past.record()
        job, step = _keeping_rates(job, old), kept[-1] if kept else 0
        if changed := changed_meaning(old, job, record["fingerprints"], stream.fingerprints(), step):
            raise refuse_changes(old, job, changed, kept)
        job, origin = updated(job, {"run.fork_from": old.run.fork_from}), Origin(**record["origin"])
    elif job.run.fork_from:
        job, fork_source, origin = _plan_fork(job, job.run.fork_from, stream)
    else:
        job = job.model_copy(update={"optimizer": default_optimizer(job)})
        _check_warmup(job)
    if not kept and not fork_source:
        job = job.model_copy(update={"model": pin_init_from(job.model)})
    inheritance = (
        inherited_from_run(past) if past else inherited_from(job.run.fork_from or job.model.init_from)
    )
    resume_step = kept[-1] if kept else None
    return Plan(job, given, Stream(job, origin), origin, earlier, resume_step, fork_source, inheritance)


def as_trial_of(real_job: Job, plan: Plan) -> Plan:
    given = real_job.model
    model = (
        plan.job.model if given.vocab_size or given.init_from else resolve_model(given, ASSUMED_VOCABULARY)
    )
    return replace(plan, real_job=real_job.model_copy(update={"model": model}))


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
    check_limits(job := updated(job, settings))  # the working directory is part of them now
    return job


def _absolute(location: Mixture | None) -> Mixture | None:
    if isinstance(location, dict):
        return {absolute(path): weight for path, weight in location.items()}
    return None if location is None else absolute(location)


def _check_parent(job: Job) -> None:
    field = "run.fork_from" if job.run.fork_from else "model.init_from"
    if (parent := job.run.fork_from or job.model.init_from) and is_run(parent):
        refuse_own_loop(next(reversed(submissions(Folder(split_step(parent)[0]))), None), field)


def _check_evaluation(job: Job, stream: Stream) -> None:
    if job.eval.every_steps and not any(stream.held_out(name) for name in stream.names):
        raise BadInput(
            f"eval.every_steps is set, but nothing is held out in {', '.join(stream.names)}. Prepare the "
            "text as more documents or with a larger --held-out, or set eval.every_steps=none."
        )


def _check_context_parallel(job: Job) -> None:
    size, model = job.train.context_parallel, job.model
    problems = {
        f"needs cluster.min_workers={size} or more": job.cluster.min_workers < size,
        f"must divide model.n_heads ({model.n_heads})": (model.n_heads or 0) % size,
        f"must divide data.seq_len ({job.data.seq_len})": job.data.seq_len % size,
        "does not work with experts, whose balance loss needs whole sequences": model.n_experts,
        "does not work with your own model.block or model.module": is_custom(model),
    }
    if size > 1 and (found := [text for text, applies in problems.items() if applies]):
        raise BadInput(f"train.context_parallel={size} {', and '.join(found)}.")


def _check_warmup(job: Job) -> None:
    if job.optimizer.warmup_steps > job.train.steps:
        raise BadInput(
            f"optimizer.warmup_steps ({job.optimizer.warmup_steps}) is above train.steps "
            f"({job.train.steps}), so the rate would never reach optimizer.lr. Shorten the warm-up."
        )


def _keeping_rates(job: Job, earlier: Job) -> Job:
    unset = [name for name in KEPT_IF_UNSET if name not in job.optimizer.model_fields_set]
    return updated(job, {f"optimizer.{name}": getattr(earlier.optimizer, name) for name in unset})


def _plan_fork(job: Job, reference: str, stream: Stream) -> tuple[Job, Entry, Origin]:
    location, step = split_step(reference)
    if location == job.run_uri:
        raise BadInput("run.fork_from: a fork needs a run.name of its own.")
    parent = latest_submission(Folder(location))
    source, theirs, record = find(parent.run, step), parent.job(), parent.record()
    if fixed := unforkable(theirs, job):
        listed = ", ".join(f"{key}={flatten(theirs)[key]}" for key in fixed)
        raise BadInput(
            f"run.fork_from: a fork keeps its parent's weights and optimizer, so it needs {listed}."
        )
    if record["tokenizer"]["fingerprint"] != stream.tokenizer.fingerprint:
        raise BadInput(f"data.path: prepare it with the parent's tokenizer, {record['tokenizer']['name']}.")
    if job.train.steps <= source.step:
        raise BadInput(f"train.steps ({job.train.steps}) must be above the step of the fork ({source.step}).")
    if job.metrics.wandb_run_id and job.metrics.wandb_run_id == theirs.metrics.wandb_run_id:
        raise BadInput("metrics.wandb_run_id is the parent's. Give the fork its own, or set it to none.")
    job = _keeping_rates(job, theirs)
    _check_warmup(job)
    job = job.model_copy(update={"optimizer": rewarmed(theirs, job, source.step)})
    return job, source, fork_origin(theirs, Origin(**record["origin"]), record["fingerprints"], source.step)
