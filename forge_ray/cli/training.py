"""Commands that start and stop a run."""

from typing import Annotated

import typer

from forge_ray.cli.job_options import HELP

commands = typer.Typer()

TrustCodeOption = Annotated[bool, typer.Option("--trust-code", help=HELP["trust_code"])]


@commands.command()
def train(
    arguments: Annotated[list[str] | None, typer.Argument(metavar="[JOB.toml] [KEY=VALUE]...")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help=HELP["dry_run"])] = False,
    trust_code: TrustCodeOption = False,
    gpu: Annotated[str | None, typer.Option(help=HELP["gpu"])] = None,
    gpus_per_node: Annotated[int | None, typer.Option(help=HELP["gpus_per_node"])] = None,
    gbit: Annotated[float | None, typer.Option(help=HELP["gbit"])] = None,
    price: Annotated[float | None, typer.Option(help=HELP["price"])] = None,
    mfu: Annotated[float | None, typer.Option(help=HELP["mfu"])] = None,
) -> None:
    """Start, resume or fork a run. With no file: the tiny job, or a fork's parent."""
    from forge_ray.cli.job_file import job_from_arguments, run_job

    job = job_from_arguments(arguments or [], trust_code)
    run_job(
        job, None, dry_run, trust_code, gpu=gpu, gpus_per_node=gpus_per_node, gbit=gbit, price=price, mfu=mfu
    )


@commands.command()
def stop(run: Annotated[str, typer.Argument(help="The run's folder or URI.")]) -> None:
    """Save a live run and end it. The same job resumes it."""
    from forge_ray.commands.stop import stop
    from forge_ray.storage import Folder

    stop(Folder(run))
