"""Commands that start and stop a run."""

from typing import Annotated

import typer

commands = typer.Typer()

TrustCodeOption = Annotated[
    bool, typer.Option("--trust-code", help="Run the model code that is stored in a run.")
]


@commands.command()
def train(
    arguments: Annotated[list[str] | None, typer.Argument(metavar="[JOB.toml] [KEY=VALUE]...")] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Show the config and its cost; start nothing.")
    ] = False,
    trust_code: TrustCodeOption = False,
) -> None:
    """Start, resume or fork a run. With no file: the tiny job, or a fork's parent."""
    from forge_ray.cli.job_file import job_from_arguments, run_job

    run_job(job_from_arguments(arguments or [], trust_code), None, dry_run, trust_code)


@commands.command()
def stop(run: Annotated[str, typer.Argument(help="The run's folder or URI.")]) -> None:
    """Save a live run and end it. The same job resumes it."""
    from forge_ray.commands.stop import stop
    from forge_ray.storage import Folder

    stop(Folder(run))
