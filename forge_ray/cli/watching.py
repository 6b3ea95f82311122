"""Commands that show a run."""

import sys
import time
from pathlib import Path
from typing import Annotated

import typer

commands = typer.Typer()

Run = Annotated[str, typer.Argument(metavar="RUN", help="The run's folder or URI: <run.storage>/<run.name>.")]
WATCH_SECONDS = 2
CLEAR_SCREEN = "\x1b[H\x1b[2J"


@commands.command()
def status(
    run: Run,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    watch: Annotated[bool, typer.Option("--watch", help="Repeat until the run ends.")] = False,
) -> None:
    """Show a run's state, progress, workers, checkpoints and recent events."""
    import orjson

    from forge_ray.commands.status import status, status_text
    from forge_ray.storage import Folder

    clear = CLEAR_SCREEN if watch and not as_json and sys.stdout.isatty() else ""
    while True:
        found = status(Folder(run))
        print(orjson.dumps(found).decode() if as_json else clear + status_text(found), flush=True)
        if not watch or found["state"] != "running":
            return
        time.sleep(WATCH_SECONDS)


@commands.command()
def history(
    run: Run,
    every_step: Annotated[
        bool, typer.Option("--every-step", help="The loss and gradient norm of every step, logged or not.")
    ] = False,
    events: Annotated[bool, typer.Option("--events", help="The run's events instead of its steps.")] = False,
) -> None:
    """Print one JSON object per logged step."""
    from forge_ray.commands.history import write_history
    from forge_ray.storage import Folder

    write_history(Folder(run), sys.stdout.buffer, every_step=every_step, only_events=events)


@commands.command()
def sync(
    run: Run,
    settings: Annotated[
        list[str] | None,
        typer.Argument(metavar="[metrics.KEY=VALUE]...", help="Such as metrics.enable_wandb=true."),
    ] = None,
    timeout: Annotated[float, typer.Option(min=1, help="Seconds without progress before giving up.")] = 120,
) -> None:
    """Bring the run's trackers up to date, also one that was off."""
    from forge_ray.commands.sync import sync
    from forge_ray.storage import Folder

    sync(Folder(run), settings or [], timeout)


@commands.command()
def report(
    run: Run,
    output: Annotated[
        Path | None, typer.Option(help="Default: in the run's folder, or here for a remote run.")
    ] = None,
) -> None:
    """Write one self-contained HTML page about a run, and print where it is."""
    from forge_ray.commands.report import report
    from forge_ray.storage import Folder

    print(report(Folder(run), output))
