"""The first pass: each block of text becomes a spill file, whoever reads it and whoever encodes it."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from typing import Any

import numpy as np
import xxhash

from forge_ray.data.manifest import TOKENIZER
from forge_ray.data.order import derive_key, scramble
from forge_ray.data.prepare.encoding.encoder import Encoder, Shortcuts
from forge_ray.data.prepare.inputs import dclm
from forge_ray.data.prepare.inputs.records import Chunk, problem, read_chunks, refusal, sampled_texts, text_of
from forge_ray.data.prepare.inputs.source import Source
from forge_ray.data.prepare.inputs.text_files import documents_in
from forge_ray.data.prepare.progress import Progress
from forge_ray.data.prepare.spill import KEYS, Documents, Spill, write_spill
from forge_ray.data.prepare.work import Recipe, Work
from forge_ray.data.prepare.workers import Task, Workers
from forge_ray.errors import BadInput
from forge_ray.storage import Folder

BLOCK_BYTES = 32 * 2**20
READER_FEEDS = 8  # about as many workers as one reader keeps busy

Group = list[tuple[int, Source]]  # files that share a task, with their numbers


def tokenize(
    work: Work, sources: list[Source], keys: range, workers: Workers, say: Callable[[str], None]
) -> tuple[list[Spill], int, str | None]:
    """Spill the documents whose keys are in `keys`. Also returns the count of bad ones, and the first."""
    progress = Progress("Tokenizing", sum(source.size for source in sources), say)
    spills, skipped, examples = {}, 0, {}
    for index, receipt in workers.run(_tasks(work, sources, keys, workers.count())):
        spills[index] = [Spill.from_json(value) for value in receipt["spills"]]
        progress.advance(receipt["stored"], sum(int(spill.tokens.sum()) for spill in spills[index]))
        skipped += receipt["skipped"]
        if receipt["example"]:
            examples[index] = receipt["example"]
    ordered = [spill for index in sorted(spills) for spill in spills[index]]
    return ordered, skipped, examples[min(examples)] if examples else None


def _tasks(work: Work, sources: list[Source], keys: range, workers: int) -> Iterator[Task]:
    fair_share = sum(source.text_size for source in sources) / min(max(workers, 2), READER_FEEDS)
    for group in _groups(sources):
        if sum(source.text_size for _, source in group) <= max(fair_share, BLOCK_BYTES):
            yield partial(_tokenize_group, work, group, keys)
        else:  # it would keep one worker busy after the others end, so read it here and deal it out
            for number, block in enumerate(_blocks(work, group)):
                yield partial(_tokenize_block, work, group, keys, number, block)


def _groups(sources: list[Source]) -> Iterator[Group]:
    group: Group = []
    size = 0
    for number, source in enumerate(sources):
        if group and size + source.text_size > BLOCK_BYTES:
            yield group
            group, size = [], 0
        group.append((number, source))
        size += source.text_size
    yield group


def _blocks(work: Work, group: Group) -> Iterator[list[Chunk]]:
    block: list[Chunk] = []
    size = 0
    for number, source in group:
        for chunk in read_chunks(source, number, work.recipe.reading, work.skip_bad):
            block.append(chunk)
            size += chunk.size
            if size >= BLOCK_BYTES:
                yield block
                block, size = [], 0
    if block:
        yield block


def _tokenize_group(work: Work, group: Group, keys: range) -> dict[str, Any]:
    def do(_: str) -> dict[str, Any]:
        blocks = enumerate(_blocks(work, group))
        receipts = [_tokenize_block(work, group, keys, number, block) for number, block in blocks]
        return {
            "spills": [spill for receipt in receipts for spill in receipt["spills"]],
            "stored": sum(receipt["stored"] for receipt in receipts),
            "skipped": sum(receipt["skipped"] for receipt in receipts),
            "example": next((receipt["example"] for receipt in receipts if receipt["example"]), None),
        }

    return work.once([group, keys.start, keys.stop], do)


def _tokenize_block(work: Work, group: Group, keys: range, number: int, block: list[Chunk]) -> dict[str, Any]:
    def do(name: str) -> dict[str, Any]:
        if work.recipe.special_tokens is None and not work.recipe.packed and keys.start == 0:
            _refuse_markers(work, block)
        stored, parts = sum(chunk.stored for chunk in block), []
        problems: list[str] = []
        while block:  # each chunk's text is let go once it is encoded
            parts.append(_encode(work, block.pop(0), keys, problems))
        return {
            "spills": [write_spill(work.scratch, f"{name}.spill", parts, keys)],
            "stored": stored,
            "skipped": len(problems),
            "example": problems[0] if problems else None,
        }

    return work.once([group, keys.start, keys.stop, number], do)


def _refuse_markers(work: Work, block: list[Chunk]) -> None:
    """A file of records is judged by itself, and text files together."""
    samples: dict[str | None, list[tuple[str, str]]] = defaultdict(list)
    for chunk in block:
        location, texts = chunk.source.location, sampled_texts(chunk, work.recipe.reading)
        samples[None if chunk.source.kind == "text" else location] += [(location, text) for text in texts]
    for file, documents in samples.items():
        load_encoder(work.output, work.recipe, work.shortcuts).markers.refuse_structure(documents, not file)


def _encode(work: Work, chunk: Chunk, wanted: range, problems: list[str]) -> Documents:
    recipe, source = work.recipe, chunk.source
    encoder = load_encoder(work.output, recipe, work.shortcuts)
    records = [(line, record) for line, record in enumerate(chunk.records, chunk.line) if record is not None]
    ordinals = np.arange(chunk.ordinal, chunk.ordinal + len(records))
    separator = (
        None if source.kind == "text" else recipe.reading.separator
    )  # those were cut as they were read
    keys: list[int] = []
    values: list[Any] = []
    for key, (line, record) in zip(_keys(ordinals, recipe.seed, chunk.file_number), records, strict=True):
        try:
            if isinstance(record, str):
                if wanted.start == 0:  # a sample takes several ranges of keys; the first reports these
                    raise ValueError(record)
            elif separator:
                parts = documents_in(text_of(source, record, recipe.reading), separator)
                for its_key, part in zip(_keys(np.arange(len(parts)), key), parts, strict=True):
                    if its_key in wanted:
                        values.append(part)
                        keys.append(its_key)
            elif key in wanted:
                if recipe.packed:
                    values.append(dclm.sequence_ids(record, recipe.vocab_size))
                else:
                    values.append(text_of(source, record, recipe.reading))
                keys.append(key)
        except ValueError as error:
            if isinstance(record, str) or key in wanted:  # so that it counts in one range only
                problems.append(problem(source, line, error))
                if not work.skip_bad:
                    raise refusal(problems[-1]) from None
    if recipe.packed:
        ids, lengths = np.concatenate([[], *values]), np.array([len(each) for each in values], np.int64)
    else:
        ids, lengths = encoder.encode(values)
    return Documents(np.array(keys, np.int64)[lengths > 0], lengths[lengths > 0], ids.astype(work.dtype))


def _keys(ordinals: np.ndarray, *seed: int) -> list[int]:
    return (scramble(ordinals, derive_key(*seed)) % len(KEYS)).tolist()


@lru_cache(maxsize=1)
def load_encoder(output: Folder, recipe: Recipe, shortcuts: Shortcuts) -> Encoder:
    data = output.read(TOKENIZER) if output.exists(TOKENIZER) else b""
    if xxhash.xxh3_64_hexdigest(data) != recipe.tokenizer_checksum:
        raise BadInput(
            f"A worker does not see this job's files in {output}. On a cluster, --output must be on S3, GCS "
            "or a disk that all nodes share, and only one prepare may write to it."
        )
    return Encoder(data, recipe.bos, recipe.eos, recipe.special_tokens == "keep", shortcuts)
