"""Which changes to a job leave it the same run."""

import shlex
from typing import Any

from forge_ray.config import Job
from forge_ray.config.learning import OPERATIONAL
from forge_ray.config.parse import flatten, to_assignment
from forge_ray.engine.schedule import learning_rate
from forge_ray.errors import BadInput
from forge_ray.model.shape import FREE_OF_WEIGHTS
from forge_ray.runs import fork_command

FREE_SECTIONS = ("cluster.", "checkpoint.", "metrics.", "profiling.")
FREE_FIELDS = OPERATIONAL | {"run.name", "run.storage", "run.fork_from", "data.cache_gb"}


def changed_meaning(
    old: Job, new: Job, old_data: dict[str, str], new_data: dict[str, str], step: int
) -> list[str]:
    """The fields whose change would make steps 1 to `step`, or what follows from them, another run's."""
    before, after = _meaning(old, old_data, step), _meaning(new, new_data, step)
    changed = [key for key in after if before[key] != after[key]]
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
    forkable = [step for step in kept_steps if step < new.train.steps]
    if not forkable or unforkable(changed) or "run.fork_from" in changed:
        return BadInput(f"{message}\nPut them back to resume, or choose another run.name to start anew.")
    same_past = [step for step in forkable if learning_rate(old, step) == learning_rate(new, step)]
    step = (same_past if changed == ["train.steps"] and same_past else forkable)[-1]
    changes = [to_assignment(key, after[key]) for key in after if after[key] != before[key]]
    changes = [each for each in changes if not each.startswith(("run.fork_from=", "run.name="))]
    command = fork_command(f"{new.run_uri}@{step}", f"{new.run.name}-fork", changes)
    return BadInput(f"{message}\nPut them back to resume, or fork: {command}")


def unforkable(changed: list[str]) -> list[str]:
    """A fork takes over the weights and the optimizer's state, so their shapes must stay."""
    free = {f"model.{name}" for name in (*FREE_OF_WEIGHTS, "preset", "init_from", "source")}
    return [
        key for key in changed if key == "optimizer.name" or (key.startswith("model.") and key not in free)
    ]


def _meaning(job: Job, fingerprints: dict[str, str], step: int) -> dict[str, Any]:
    fields = {
        key: value
        for key, value in flatten(job).items()
        if key not in FREE_FIELDS and not key.startswith(FREE_SECTIONS) and key != "train.steps"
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
