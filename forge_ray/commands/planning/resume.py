"""Which changes to a job leave it the same run."""

import shlex
from typing import Any

from forge_ray.config import Job, Model
from forge_ray.config.parse import flatten, to_assignment
from forge_ray.config.training import OPERATIONAL
from forge_ray.errors import BadInput
from forge_ray.models.args import ARG_FIELDS
from forge_ray.models.custom.source import CUSTOM_CODE_FIELDS, has_same_code
from forge_ray.models.shape import WEIGHT_INDEPENDENT_ARGS, is_custom
from forge_ray.runs import Submission, fork_command
from forge_ray.storage import absolute
from forge_ray.train.optimizers.schedule import learning_rate

FREE_SECTIONS = ("cluster.", "checkpoint.", "metrics.", "profiling.")
FREE_FIELDS = OPERATIONAL | {"run.name", "run.storage", "run.fork_from", "data.cache_gb"}
CODE = {f"model.{name}" for name in CUSTOM_CODE_FIELDS}


def resumed_model(given: Model, past: Submission) -> Model:
    """`given`, with what the run took from `init_from`, which may be gone or have moved on by now."""
    stored, origin = past.job().model, given.init_from
    if not (origin and stored.init_from):
        return given
    spellings = {stored.init_from, stored.init_from.rpartition("@")[0]}
    if origin != past.record()["model_as_given"]["init_from"] and not spellings & {origin, absolute(origin)}:
        return given
    taken = [name for name in ARG_FIELDS if getattr(given, name) is None]
    fields = {"init_from", *taken, *([] if is_custom(given) else CUSTOM_CODE_FIELDS)}
    return given.model_copy(update=stored.model_dump(include=fields))


def changed_meaning(
    old: Job, new: Job, old_data: dict[str, str], new_data: dict[str, str], step: int
) -> list[str]:
    """The fields whose change would make steps 1 to `step`, or what follows from them, another run's."""
    before, after = _meaning(old, old_data, step), _meaning(new, new_data, step)
    changed = [key for key in after if before[key] != after[key]]
    if not has_same_code(old.model, new.model):
        changed.append("model.source")
    if new.run.fork_from not in (None, old.run.fork_from):
        changed.append("run.fork_from")
    longer = old.model_copy(update={"train": old.train.model_copy(update={"steps": new.train.steps})})
    # Schedules only fall after the warm-up, so two that agree at `step` agree before it.
    if new.train.steps < step or (step and learning_rate(longer, step) != learning_rate(old, step)):
        changed.append("train.steps")
    return changed


def refuse_changes(old: Job, new: Job, changed: list[str], kept_steps: list[int]) -> BadInput:
    before, after = flatten(old), flatten(new)
    listed = ", ".join(_describe(key, before[key], after[key]) for key in changed)
    message = f"{new.run_uri} was trained with other settings: {listed}."
    if "train.steps" in changed:
        message += " That length does not give the learning rates of the steps already made."
    if "model.source" in changed:
        stored = shlex.join(["forge-ray", "train", f"{new.run_uri}/config.toml", "--trust-code"])
        message += f" Whole files count. To go on with the code that the run has stored: {stored}"
    forkable = [step for step in kept_steps if step < new.train.steps]
    if not forkable or unforkable(old, new) or "run.fork_from" in changed:
        return BadInput(
            f"{message}\nRestore those settings to resume, or choose another run.name to start anew."
        )
    same_past = [step for step in forkable if learning_rate(old, step) == learning_rate(new, step)]
    step = (same_past if changed == ["train.steps"] and same_past else forkable)[-1]
    parent, name = f"{new.run_uri}@{step}", f"{new.run.name}-fork"
    if "model.source" in changed:
        command = f"run this job with {shlex.join([f'run.fork_from={parent}', f'run.name={name}'])}"
    else:
        given_anew = {"run.fork_from", "run.name", *CODE}
        keys = [key for key in after if after[key] != before[key] and key not in given_anew]
        changes = [to_assignment(key, after[key]) for key in keys]
        command = fork_command(parent, name, changes + ["--trust-code"] * is_custom(new.model))
    return BadInput(f"{message}\nRestore those settings to resume, or fork: {command}")


def unforkable(parent: Job, fork: Job) -> list[str]:
    """A fork takes over the weights and the optimizer's state, so their shapes must stay."""
    before, after = flatten(parent), flatten(fork)
    fixed = [
        "optimizer.name",
        *(f"model.{name}" for name in ARG_FIELDS if name not in WEIGHT_INDEPENDENT_ARGS),
    ]
    classes = [
        key
        for key in ("model.block", "model.module")
        if (before[key] or "").rpartition(":")[2] != (after[key] or "").rpartition(":")[2]
    ]
    return classes + [key for key in fixed if before[key] != after[key]]


def _meaning(job: Job, fingerprints: dict[str, str], step: int) -> dict[str, Any]:
    fields = {
        key: value
        for key, value in flatten(job).items()
        if key not in {*FREE_FIELDS, *CODE, "train.steps"} and not key.startswith(FREE_SECTIONS)
    }
    # Data counts by its contents, and a switch or a skip only once it has happened.
    has_switched = job.data.switch_step is not None and job.data.switch_step <= step
    return fields | {
        "data.path": fingerprints["data.path"],
        "data.switch_step": job.data.switch_step if has_switched else None,
        "data.switch_path": fingerprints["data.switch_path"] if has_switched else None,
        "data.skip_steps": sorted(
            (first, min(last, step)) for first, last in job.data.skip_steps if first <= step
        ),
    }


def _describe(key: str, before: Any, after: Any) -> str:
    if key == "model.source":
        return "the code of your model"
    if before == after:
        return f"{key} (its contents differ)"
    return f"{key} (was {shlex.quote(to_assignment(key, before).partition('=')[2])})"
