"""Commands that make and show datasets."""

import re
from enum import StrEnum
from typing import Annotated

import typer
from typer import Argument, Option

commands = typer.Typer()

ESCAPES = {"n": "\n", "t": "\t", "f": "\f", "\\": "\\"}


class SpecialTokens(StrEnum):
    text = "text"
    keep = "keep"


@commands.command()
def prepare(
    inputs: Annotated[
        list[str],
        Argument(
            metavar="INPUT...",
            help="Files, folders, globs or URIs: JSONL, JSON, CSV, TSV, Parquet, Arrow, text, DCLM shards.",
        ),
    ],
    output: Annotated[str, Option(metavar="DIR", help="A new folder or URI for the dataset.")],
    tokenizer: Annotated[
        str, Option(metavar="NAME_OR_PATH", help="A Hugging Face name, a folder, a tokenizer.json, or bytes.")
    ],
    bos: Annotated[
        str | None,
        Option(metavar="TOKEN", help="Starts each document; '' for none. [default: the tokenizer's]"),
    ] = None,
    eos: Annotated[
        str | None,
        Option(metavar="TOKEN", help="Ends each document; '' for none. [default: the tokenizer's]"),
    ] = None,
    seed: Annotated[int, Option(min=0, max=2**63 - 1, metavar="N", help="Fixes the shuffle.")] = 0,
    text_field: Annotated[
        str, Option(metavar="NAME", help="The field or column; meta.body for a nested one.")
    ] = "text",
    separator: Annotated[
        str | None, Option(metavar="TEXT", help=r"Cut text into documents here; \n is a line break.")
    ] = None,
    special_tokens: Annotated[
        SpecialTokens | None,
        Option(help="Encode a special token's spelling as text, or keep it as that token. [default: text]"),
    ] = None,
    max_tokens: Annotated[
        int | None,
        Option(min=1, max=2**60, metavar="N", help="Keep a random sample of documents, up to N tokens."),
    ] = None,
    held_out_tokens: Annotated[
        int | None, Option(min=0, metavar="N", help="Set aside for evaluation. [default: 1%, at most 4 M]")
    ] = None,
    skip_bad: Annotated[bool, Option("--skip-bad", help="Count unreadable records and go on.")] = False,
    merge_splits: Annotated[
        bool, Option("--merge-splits", help="Train on files for evaluation too, such as test.jsonl.")
    ] = False,
    workers: Annotated[
        int | None, Option(min=1, max=2**16, metavar="N", help="[default: one for each CPU]")
    ] = None,
) -> None:
    """Tokenize and shuffle a corpus. Run it again to resume."""
    from forge_ray.commands.prepare import run_prepare
    from forge_ray.data.prepare.pipeline import Request

    request = Request(
        inputs=inputs,
        output=output,
        tokenizer=tokenizer,
        bos=bos,
        eos=eos,
        seed=seed,
        text_field=text_field,
        max_tokens=max_tokens,
        held_out_tokens=held_out_tokens,
        skip_bad=skip_bad,
        merge_splits=merge_splits,
        separator=separator and re.sub(r"\\([ntf\\])", lambda found: ESCAPES[found[1]], separator),
        special_tokens=special_tokens and special_tokens.value,
    )
    run_prepare(request, workers)


@commands.command()
def inspect(
    location: Annotated[str, Argument(metavar="DATASET_OR_RUN")],
    ids: Annotated[bool, Option("--ids", help="Print one JSON list of token ids per document.")] = False,
    verify: Annotated[bool, Option("--verify", help="Read every shard and check its checksums.")] = False,
    step: Annotated[int | None, Option(min=1, metavar="N", help="Print the text of a run's step.")] = None,
) -> None:
    """Show a dataset, or the text that a run read at a step."""
    from forge_ray.commands.inspect import inspect

    inspect(location, ids, verify, step)
