"""Commands that turn a checkpoint into a result."""

from enum import StrEnum
from typing import Annotated

import typer

from forge_ray.cli.training import TrustCodeOption

commands = typer.Typer()

RunArgument = Annotated[str, typer.Argument(metavar="RUN", help="The run's folder or URI.")]
StepOption = Annotated[int | None, typer.Option(help="A kept checkpoint's step. Default: the newest.")]


class Precision(StrEnum):
    float32 = "float32"
    bfloat16 = "bfloat16"


@commands.command("eval")
def evaluate(
    run: RunArgument,
    data: Annotated[
        list[str], typer.Option(help="A dataset's held-out split, or all of it if it has none. Repeatable.")
    ],
    step: StepOption = None,
    sequences: Annotated[
        int | None,
        typer.Option(min=0, help="At most, per dataset; 0 is all. Default: the run's eval.sequences."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the metrics as one JSON object.")] = False,
    trust_code: TrustCodeOption = False,
) -> None:
    """Measure a checkpoint's loss and perplexity, with no cluster."""
    from forge_ray.commands.evaluate import print_evaluation

    print_evaluation(run, data, step, sequences, as_json, trust_code)


@commands.command()
def export(
    run: RunArgument,
    output: Annotated[str, typer.Option(help="A new or empty folder or URI.")],
    step: StepOption = None,
    dtype: Annotated[Precision, typer.Option(help="bfloat16 halves the size.")] = Precision.float32,
) -> None:
    """Write a checkpoint as a Hugging Face model, with no cluster."""
    from forge_ray.commands.export import export_run

    print(export_run(run, output, step, dtype.value))
