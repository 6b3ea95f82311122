"""forge-ray report: one HTML page about a run, from its folder alone."""

from pathlib import Path

from forge_ray.commands.status import status
from forge_ray.errors import BadInput
from forge_ray.metrics.report.page import render
from forge_ray.storage import Folder


def report(run: Folder, output: Path | None) -> str:
    """Where the page was written. A browser cannot open a bucket, so a remote run's goes to this folder."""
    if output and output.is_dir():
        raise BadInput(f"--output {output} is a folder. Name a file, such as {output / 'report.html'}.")
    found = status(run)
    if output is None:
        output = Path(run.uri, "report.html") if run.is_local else Path(f"{Path(run.uri).name}-report.html")
    folder = Folder(str(output.parent))
    folder.write(output.name, render(run, found).encode())
    return folder.path(output.name)
