"""The forge-ray command: arguments in, one call out. Each command imports its work when it runs."""

import typer

from forge_ray.cli import datasets, results, training, watching
from forge_ray.cli.exits import plain_errors

app = typer.Typer(
    help="Elastic language-model training on Ray and FSDP.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for group in (training, watching, datasets, results):
    app.add_typer(group.commands)


def app_main() -> None:
    with plain_errors():
        app(prog_name="forge-ray")
