"""Reads a file into records with little parsing, which is quick enough to feed many workers."""

import contextlib
import io
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from forge_ray.data.prepare.inputs import dclm, json_files, tables, text_files
from forge_ray.data.prepare.inputs.source import (
    DAMAGE,
    MAX_EXPANSION,
    Reading,
    Record,
    Source,
    check_expansion,
)
from forge_ray.errors import BadInput

CHUNK_BYTES = 2**21
RECORD_OVERHEAD = 64  # what an object costs in memory beside its bytes
PROBED_RECORDS = 100

_READERS: dict[str, Callable[[io.BufferedReader, Source, Reading], Iterator[list[Record]]]] = {
    "json": json_files.records,
    "text": text_files.records,
    "csv": tables.csv_rows,
    "parquet": tables.parquet_rows,
    "arrow": tables.arrow_rows,
    "dclm": dclm.members,
}
_PLACES = {"json": "line", "text": "document", "dclm": "member"}


@dataclass(frozen=True)
class Chunk:
    """Consecutive records of one file."""

    source: Source
    file_number: int
    line: int  # the first record's line, row or member, from 1
    ordinal: int  # the documents before it; unlike the line, blank lines do not change it
    records: list[Record]
    size: int
    stored: int  # the bytes of the file that it stands for


def read_chunks(source: Source, file_number: int, reading: Reading, skip_bad: bool) -> Iterator[Chunk]:
    line, ordinal, position, size, expanded, is_measured = 1, 0, 0, 0, 0, False
    records: list[Record] = []
    with source.open() as file:
        for batch in _batches(file, source, reading):
            if not skip_bad and str in map(type, batch):  # now, since the rest may take long to read
                place = list(map(type, batch)).index(str)
                raise refusal(problem(source, line + len(records) + place, batch[place]))
            records += batch
            size += _size(batch)
            if size >= CHUNK_BYTES:
                stored, expanded = max(0, file.tell() - position), expanded + size
                # Well below the limit, since a decompressor reads ahead.
                if not is_measured and expanded > MAX_EXPANSION // 10 * (position + stored):
                    _measure(source, reading)
                    is_measured = True
                check_expansion(source, expanded, position + stored)
                yield Chunk(source, file_number, line, ordinal, records, size, stored)
                line, ordinal = line + len(records), ordinal + len(records) - records.count(None)
                records, size, position = [], 0, position + stored
    yield Chunk(source, file_number, line, ordinal, records, size, source.size - position)


def text_of(source: Source, record: bytes, reading: Reading) -> str:
    """A bad record raises ValueError, which says why."""
    if source.kind == "json":
        return json_files.text_of(record, reading.text_field)
    return text_files.text_of(record)


def _readable_texts(source: Source, records: list[Record], reading: Reading) -> list[str]:
    texts = []
    for record in records:
        if isinstance(record, bytes):
            with contextlib.suppress(ValueError):
                texts.append(text_of(source, record, reading))
    return texts


def sampled_texts(chunk: Chunk, reading: Reading) -> list[str]:
    """The documents among some evenly spaced records."""
    records: list[Record] = [record for record in chunk.records if record is not None]
    texts = _readable_texts(chunk.source, records[:: len(records) // PROBED_RECORDS + 1], reading)
    if reading.separator:
        return [part for text in texts for part in text_files.documents_in(text, reading.separator)]
    return texts


def first_texts(source: Source, reading: Reading) -> list[str]:
    """The documents among a file's first few records."""
    records: list[Record] = []
    with source.open() as file:
        for batch in _batches(file, source, reading):
            records += batch
            if len(records) >= PROBED_RECORDS or _size(records) >= CHUNK_BYTES or str in map(type, batch):
                break
    return _readable_texts(source, records[:PROBED_RECORDS], reading)


def problem(source: Source, number: int, cause: object) -> str:
    # In an array, records are not lines.
    place = "record" if source.suffix == ".json" else _PLACES.get(source.kind, "row")
    return f"{source.location}, {place} {number}: {cause}"


def refusal(problem: str) -> BadInput:
    return BadInput(f"{problem}.\nFix it, or add --skip-bad. Finished work is kept.")


def _batches(file: io.BufferedReader, source: Source, reading: Reading) -> Iterator[list[Record]]:
    try:
        yield from _READERS[source.kind](file, source, reading)
    except DAMAGE as error:
        yield [f"the file is truncated or damaged from here on ({error})"]


def _measure(source: Source, reading: Reading) -> None:
    """Reading is far quicker than tokenizing, so a file past the limit is refused before that begins."""
    expanded = position = 0
    with source.open() as file:
        for batch in _batches(file, source, reading):
            expanded, position = expanded + _size(batch), max(position, file.tell())
            check_expansion(source, expanded, position)


def _size(records: list[Record]) -> int:
    return sum(map(len, filter(None, records))) + RECORD_OVERHEAD * len(records)
