"""Preparing a dataset, from the user's request to the manifest."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import orjson
import xxhash

from forge_ray.data.manifest import FORMAT_VERSION, MANIFEST, TOKENIZER, UNFINISHED, contents_fingerprint
from forge_ray.data.prepare.encoding.encoder import Shortcuts
from forge_ray.data.prepare.encoding.tokenizer import load_tokenizer
from forge_ray.data.prepare.first_pass import load_encoder, tokenize
from forge_ray.data.prepare.inputs import dclm
from forge_ray.data.prepare.inputs.records import first_texts
from forge_ray.data.prepare.inputs.selection import find_sources
from forge_ray.data.prepare.inputs.source import RETRY_SECONDS, Reading, Source
from forge_ray.data.prepare.shuffle import Pile, piles_of, shuffle
from forge_ray.data.prepare.spill import KEYS
from forge_ray.data.prepare.work import Recipe, Work
from forge_ray.data.prepare.workers import Workers
from forge_ray.data.shard import SHARDS, shard_name
from forge_ray.data.vocabulary import TokenizerInfo
from forge_ray.errors import BadInput, is_utf8
from forge_ray.storage import Folder

HELD_OUT_SHARE = 0.01
HELD_OUT_TOKENS = 4_000_000
FAST_FROM_BYTES = 3 * 2**20  # below this, loading and checking shortcuts costs more than they save
CHECKED_FILES, CHECKED_CHARACTERS = 8, 40_000  # from each file
BYTES_PER_TOKEN = 4  # a first guess
SAMPLE_MARGIN = 1.25
SOURCES = "sources.jsonl"
LISTED_SOURCES = 1000  # every worker opens the manifest, so only SOURCES has them all

Say = Callable[[str], None]


@dataclass(frozen=True)
class Request:
    inputs: Sequence[str]
    output: str
    tokenizer: str
    bos: str | None = None  # None: the tokenizer's own; "": none
    eos: str | None = None
    seed: int = 0
    text_field: str = "text"
    max_tokens: int | None = None
    held_out_tokens: int | None = None
    skip_bad: bool = False
    merge_splits: bool = False
    separator: str | None = None
    special_tokens: str | None = None  # see Recipe

    @property
    def reading(self) -> Reading:
        return Reading(self.text_field, self.separator)


@dataclass(frozen=True)
class Plan:
    """A request that has been checked. Nothing is written yet."""

    request: Request
    output: Folder
    sources: list[Source]
    tokenizer: TokenizerInfo

    @property
    def packed(self) -> bool:
        return self.sources[0].kind == "dclm"

    @property
    def text_size(self) -> int:
        return sum(source.text_size for source in self.sources)


def make_plan(request: Request, say: Say) -> Plan:
    for value in (*request.inputs, *vars(request).values()):
        if isinstance(value, str) and not is_utf8(value):
            raise BadInput(f"{value} is not UTF-8. Rename the file, or retype the argument.")
    if request.separator == "":
        raise BadInput(r"--separator is empty. Give the text between documents, such as '\n\n'.")
    output = Folder(request.output)
    _refuse_finished(output)
    if output.is_local and output.filesystem.get_file_info(output.path()).is_file:
        raise BadInput(f"--output {output} is a file. Give a new or empty folder.")
    names = [name for name in output.names() if not name.startswith(".")]
    if names and UNFINISHED not in names:
        raise BadInput(
            f"--output {output} holds other files, such as {names[0]}. Give a new or empty folder."
        )
    sources = find_sources(request.inputs, output, request.reading, say, request.merge_splits)
    tokenizer = load_tokenizer(request.tokenizer, request.bos, request.eos)
    if sources[0].kind == "dclm":
        if request.separator:
            raise BadInput("--separator cuts text, and DCLM's shards hold ids. Leave it out.")
        dclm.check_end_token(sources, tokenizer, request.skip_bad)
    return Plan(request, Folder(request.output, RETRY_SECONDS), sources, tokenizer)


def prepare(plan: Plan, workers: Workers, say: Say) -> dict[str, Any]:
    """Returns the manifest."""
    request, work = plan.request, _begin(plan, say)
    piles, skipped = _tokenize_enough(plan, work, workers, say)
    found = sum(pile.tokens for pile in piles)
    if not found:
        raise BadInput("The inputs hold no documents. Check the files, and --text-field.")
    total = min(found, request.max_tokens or found)
    held_out = request.held_out_tokens
    if held_out is None:
        held_out = min(HELD_OUT_TOKENS, int(total * HELD_OUT_SHARE))
    if held_out >= total:
        raise BadInput(f"--held-out-tokens leaves nothing to train on: there are {total:,} tokens. Lower it.")
    splits = shuffle(work, piles, held_out, total, workers, say)
    if not splits["train"]["tokens"]:
        raise BadInput(f"No whole document fits in --max-tokens {total:,}. Raise it.")
    manifest = _manifest(plan, splits, skipped)
    _finish(work, manifest, plan.sources)
    return manifest


def _refuse_finished(output: Folder) -> None:
    if output.exists(MANIFEST):
        raise BadInput(f"{output} already holds a finished dataset. Choose another --output, or delete it.")


def _begin(plan: Plan, say: Say) -> Work:
    request, tokenizer, output = plan.request, plan.tokenizer, plan.output
    data = tokenizer.read_json()
    # Without retries, so that a wrong bucket or a missing permission shows at once.
    Folder(output.uri).write_json(f"{UNFINISHED}/begun.json", {"format_version": FORMAT_VERSION})
    output.write(TOKENIZER, data)
    recipe = Recipe(
        tokenizer_checksum=xxhash.xxh3_64_hexdigest(data),
        vocab_size=tokenizer.vocab_size,
        bos=tokenizer.bos,
        eos=tokenizer.eos,
        reading=request.reading,
        special_tokens=request.special_tokens,
        packed=plan.packed,
        seed=request.seed,
    )
    return Work(output, recipe, _checked_shortcuts(plan, recipe, say), request.skip_bad)


def _checked_shortcuts(plan: Plan, recipe: Recipe, say: Say) -> Shortcuts:
    """The quickest way that gives the ids of `tokenizers`, for the vocabulary and a sample of the corpus."""
    if plan.packed or plan.text_size < FAST_FROM_BYTES:
        return Shortcuts()
    sample = []
    for source in plan.sources[:: -(-len(plan.sources) // CHECKED_FILES)]:
        texts = first_texts(source, recipe.reading)
        sample += [text[: max(1000, CHECKED_CHARACTERS // len(texts))] for text in texts]
    avoid = load_encoder(plan.output, recipe, Shortcuts(pieces=True, avoid=())).words_to_avoid()
    for shortcuts in (Shortcuts(pieces=True, avoid=avoid), Shortcuts(pieces=True)):
        if load_encoder(plan.output, recipe, shortcuts).agrees_on(sample):
            return shortcuts
        say("A fast tokenizer gave other ids than `tokenizers` on a sample, so a slower one is used.")
    return Shortcuts()


def _tokenize_enough(plan: Plan, work: Work, workers: Workers, say: Say) -> tuple[list[Pile], int]:
    """A sample is the start of the shuffled order, so only the lowest keys need to be encoded."""
    wanted = plan.request.max_tokens
    expected = max(1.0, plan.text_size / BYTES_PER_TOKEN)
    piles: list[Pile] = []
    keys, skipped = range(0), 0
    while keys.stop < KEYS.stop:
        share = SAMPLE_MARGIN * wanted / expected if wanted else 1.0
        keys = range(keys.stop, min(KEYS.stop, int(share * 2**63)))
        spills, bad, example = tokenize(work, plan.sources, keys, workers, say)
        if bad:
            say(f"Skipped {bad:,} bad record(s). The first: {example}")
        piles, skipped = piles + piles_of(spills, keys), skipped + bad
        found = sum(pile.tokens for pile in piles)
        if wanted and found >= wanted:
            break
        expected = max(1, found) * KEYS.stop / keys.stop
    return piles, skipped


def _manifest(plan: Plan, splits: dict[str, dict[str, list]], skipped: int) -> dict[str, Any]:
    request, tokenizer = plan.request, plan.tokenizer
    return {
        "format_version": FORMAT_VERSION,
        "fingerprint": contents_fingerprint(tokenizer.fingerprint, tokenizer.eos, plan.packed, splits),
        "tokenizer": {key: value for key, value in vars(tokenizer).items() if key != "read_json"},
        "seed": request.seed,
        "text_field": request.text_field,
        "separator": request.separator,
        "special_tokens": request.special_tokens or "text",
        "max_tokens": request.max_tokens,
        "packed": plan.packed,
        "skipped": skipped,
        "splits": splits,
        "sources": _listed(plan.sources),
    }


def _listed(sources: list[Source]) -> dict[str, Any]:
    return {
        "files": len(sources),
        "bytes": sum(source.size for source in sources),
        "first": [source.location for source in sources[:LISTED_SOURCES]],
    }


def _finish(work: Work, manifest: dict[str, Any], sources: list[Source]) -> None:
    output = work.output
    _refuse_finished(output)  # by another job, meanwhile
    listing = (orjson.dumps({"location": each.location, "bytes": each.size}) + b"\n" for each in sources)
    output.write(SOURCES, b"".join(listing))
    output.write_json(MANIFEST, manifest)
    kept = {shard_name(checksum) for split in manifest["splits"].values() for checksum in split["checksums"]}
    for stale in {f"{SHARDS}/{name}" for name in (output / SHARDS).names()} - kept:
        output.delete(stale)  # from an attempt with other settings
    work.scratch.delete_all()
