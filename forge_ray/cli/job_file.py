"""From a job file or the command line to a job, and on to training."""

import inspect
import sys
from collections.abc import Callable
from pathlib import Path

from pydantic import ValidationError

from forge_ray.cli.exits import plain_errors
from forge_ray.config import Job
from forge_ray.config.parse import Settings, explain, parse_assignments, parse_toml, updated
from forge_ray.errors import BadInput
from forge_ray.storage import Folder, absolute


def main(recipe: Callable[[], Job], *, trial: Settings | None = None) -> None:
    """Run a job file's recipe with the command line's key=value settings.

    Without data.path, a recipe that gives `trial` runs with those settings on the built-in corpus.
    """
    arguments = sys.argv[1:]
    if {"-h", "--help"} & set(arguments):
        print(f"usage: {sys.argv[0]} [section.field=value ...] [--dry-run]\n\n--dry-run lists the settings.")
        return
    with plain_errors():
        settings = parse_assignments(each for each in arguments if each != "--dry-run")
        try:
            job = recipe()
        except ValidationError as error:
            raise explain(error) from None
        if trial and settings.get("data.path", job.data.path) is None:
            print("No data.path is set, so this is a short trial on the built-in corpus.", file=sys.stderr)
            settings = trial | settings
        run_job(updated(job, settings), Path(inspect.getfile(recipe)).read_bytes(), "--dry-run" in arguments)


def job_from_arguments(arguments: list[str]) -> Job:
    if arguments and ("=" not in arguments[0] or "/" in arguments[0].partition("=")[0]):
        return updated(Job(), _read_toml(arguments[0]) | parse_assignments(arguments[1:]))
    settings = parse_assignments(arguments)
    return updated(_parent(settings["run.fork_from"]) if settings.get("run.fork_from") else Job(), settings)


def run_job(job: Job, job_file: bytes | None, dry_run: bool) -> None:
    from forge_ray.commands.plan import make_plan

    plan = make_plan(job)
    if dry_run:
        from forge_ray.commands.dry_run import describe

        print(describe(plan))
    else:
        from forge_ray.commands.train import train

        train(plan, job_file)


def _read_toml(location: str) -> Settings:
    if location.endswith(".py"):
        raise BadInput(f"A Python job file runs by itself: python {location} [key=value ...]")
    folder, _, name = absolute(location).rpartition("/")
    try:
        return parse_toml(Folder(folder or "/").read(name), location)
    except OSError as error:
        raise BadInput(
            f"{location} is neither a key=value setting nor a readable job file: {error}"
        ) from None


def _parent(reference: str) -> Job:
    """A fork keeps its parent's settings, but for the names of its tracker runs and output folders."""
    from forge_ray.model.shape import split_step
    from forge_ray.runs import latest_submission

    own = ["mlflow_run_name", "wandb_run_name", "wandb_run_id", "tensorboard_dir"]
    job = latest_submission(Folder(split_step(reference)[0])).job()
    return updated(job, dict.fromkeys([*(f"metrics.{name}" for name in own), "profiling.trace_dir"]))
