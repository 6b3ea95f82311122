"""Commands that turn a checkpoint into a result."""

import typer

commands = typer.Typer()
