"""Commands that show a run."""

import typer

commands = typer.Typer()
