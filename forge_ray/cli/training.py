"""Commands that start and stop a run."""

import typer

commands = typer.Typer()
