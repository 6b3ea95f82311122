"""From a job file or the command line to a job, and on to training."""

import argparse
import inspect
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from forge_ray.cli.exits import plain_errors
from forge_ray.cli.job_options import HARDWARE_TYPES, HELP
from forge_ray.config import Job, Optimizer
from forge_ray.config.parse import MOST_TOML_BYTES, Settings, explain, parse_assignments, parse_toml, updated
from forge_ray.errors import BadInput
from forge_ray.models.custom.loader import IS_LOADING
from forge_ray.models.custom.source import refuse_untrusted
from forge_ray.runs import latest_submission, submissions
from forge_ray.storage import Folder, absolute


def main(recipe: Callable[[], Job], *, trial: Settings | None = None) -> None:
    """Run a job file's recipe with the command line's key=value settings.

    Without data.path, a recipe that gives `trial` runs with those settings on the built-in corpus.
    """
    if IS_LOADING.get():
        return
    options, arguments = _parser().parse_known_args()
    with plain_errors():
        settings, real_job = parse_assignments(arguments), None
        try:
            job = recipe()
        except ValidationError as error:
            raise explain(error) from None
        if trial and settings.get("data.path", job.data.path) is None:
            print("No data.path is set, so this is a short trial on the built-in corpus.", file=sys.stderr)
            real_job, job = _overridden(job, settings), updated(job, trial)
        job_file = Path(inspect.getfile(recipe)).read_bytes()
        run_job(_overridden(job, settings), job_file, real_job=real_job, **vars(options))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(usage="%(prog)s [section.field=value ...] [options]", allow_abbrev=False)
    for name, text in HELP.items():
        kind: dict[str, Any] = (
            {"type": HARDWARE_TYPES[name]} if name in HARDWARE_TYPES else {"action": "store_true"}
        )
        parser.add_argument(f"--{name.replace('_', '-')}", help=text, **kind)
    return parser


def job_from_arguments(arguments: list[str], trust_code: bool = False) -> Job:
    has_file = bool(arguments) and ("=" not in arguments[0] or "/" in arguments[0].partition("=")[0])
    settings = parse_assignments(arguments[1:] if has_file else arguments)
    stored: object
    if has_file:
        stored, in_file = _read_toml(arguments[0])
        job = _overridden(updated(Job(), in_file | settings), settings)
    else:
        stored = settings.get("run.fork_from")
        job = updated(_parent(stored) if stored else Job(), settings)
    field = "model.block" if job.model.block else "model.module" if job.model.module else None
    if stored and field and not (settings.get(field) or "").rpartition(":")[0] and not trust_code:
        raise refuse_untrusted(stored)
    return job


def run_job(
    job: Job,
    job_file: bytes | None,
    dry_run: bool,
    trust_code: bool = False,
    real_job: Job | None = None,
    **hardware: Any,
) -> None:
    from forge_ray.commands.plan import as_trial_of, make_plan

    given = {name: value for name, value in hardware.items() if value is not None}
    if given and not dry_run:
        raise BadInput(
            f"--{next(iter(given)).replace('_', '-')} only describes a plan, so it needs --dry-run."
        )
    plan = make_plan(job, trust_code)
    plan = as_trial_of(real_job, plan) if real_job else plan
    if dry_run:
        from forge_ray.commands.planning.dry_run import describe
        from forge_ray.commands.planning.hardware import Hardware

        print(describe(plan, Hardware(**given)))
    else:
        from forge_ray.commands.train import train

        train(plan, job_file)


def _overridden(job: Job, settings: Settings) -> Job:
    """A file's warm-up belongs to the file's length, so a run cut shorter than that gets the default."""
    job = updated(job, settings)
    is_cut = "train.steps" in settings and "optimizer.warmup_steps" not in settings
    return _unsetting(job, "warmup_steps") if is_cut and job.optimizer.warmup_steps > job.train.steps else job


def _read_toml(location: str) -> tuple[Folder | None, Settings]:
    """The settings, after the folder if it is a run's or an export's."""
    if location.endswith(".py"):
        raise BadInput(f"A Python job file runs by itself: python {location} [key=value ...]")
    parent, _, name = absolute(location).rpartition("/")
    folder = Folder(parent or "/")
    try:
        settings = parse_toml(folder.read(name, 0, MOST_TOML_BYTES + 1), location)
    except OSError as error:
        raise BadInput(
            f"{location} is neither a key=value setting nor a readable job file: {error}"
        ) from None
    return folder if folder.exists("submission.json") or submissions(folder) else None, settings


def _parent(reference: str) -> Job:
    """A fork keeps its parent's settings, but for the names of its tracker runs and output folders."""
    from forge_ray.models.shape import split_step

    names = ["mlflow_run_name", "wandb_run_name", "wandb_run_id", "tensorboard_dir"]
    job = latest_submission(Folder(split_step(reference)[0])).job()
    job = updated(job, dict.fromkeys([*(f"metrics.{name}" for name in names), "profiling.trace_dir"]))
    return _unsetting(job, "rewarm_from")  # the plan works it out, and again when the fork resumes


def _unsetting(job: Job, optimizer_field: str) -> Job:
    rest = job.optimizer.model_dump(exclude_unset=True, exclude={optimizer_field})
    return job.model_copy(update={"optimizer": Optimizer(**rest)})
