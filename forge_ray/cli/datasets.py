"""Commands that make and show datasets."""

import typer

commands = typer.Typer()
