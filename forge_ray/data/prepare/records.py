"""Reads a file into records without parsing them, which is quick enough to feed many workers."""

import codecs
import io
import tarfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import pyarrow as pa

from forge_ray.data.prepare.sources import Source
from forge_ray.errors import BadInput

MAX_DOCUMENT_BYTES = 64 * 2**20
CHUNK_BYTES = 2**21
STEP_BYTES = 2**16
RECORD_OVERHEAD = 64  # what an object costs in memory beside its bytes
TOO_LONG = f"the document is over the limit of {MAX_DOCUMENT_BYTES >> 20} MiB; split it"

# A document's bytes, or a str that says why it could not be read, or None for a blank line.
Record = bytes | str | None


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


def read_chunks(source: Source, file_number: int, text_field: str) -> Iterator[Chunk]:
    line, ordinal, position, size = 1, 0, 0, 0
    records: list[Record] = []
    with source.open() as file:
        for batch in _READERS[source.kind](file, source, text_field):
            records += batch
            size += sum(map(len, filter(None, batch))) + RECORD_OVERHEAD * len(batch)
            if size >= CHUNK_BYTES:
                stored = max(0, file.tell() - position)
                yield Chunk(source, file_number, line, ordinal, records, size, stored)
                line, ordinal = line + len(records), ordinal + len(records) - records.count(None)
                records, size, position = [], 0, position + stored
    yield Chunk(source, file_number, line, ordinal, records, size, source.size - position)


def _contents(file: io.BufferedReader, source: Source) -> Iterator[bytes]:
    """The decompressed bytes. A damaged archive yields all that it can, then raises OSError."""
    if source.compression is None:
        yield from iter(lambda: file.read(STEP_BYTES), b"")
        return
    stream, done = pa.CompressedInputStream(pa.PythonFile(file, "r"), source.compression), 0
    try:
        while data := stream.read(STEP_BYTES):
            done += len(data)
            yield data
    except OSError:
        # The failed read dropped what it had; go back for that, a byte at a time.
        again = pa.CompressedInputStream(pa.PythonFile(source.open(), "r"), source.compression)
        for _ in range(done // STEP_BYTES):
            again.read(STEP_BYTES)
        yield from iter(lambda: again.read(1), b"")
        raise


def _damaged(error: Exception) -> list[Record]:
    return [f"the file is truncated or damaged from here on ({error})"]


def _lines(file: io.BufferedReader, source: Source, _: str) -> Iterator[list[Record]]:
    begun: list[bytes] = []  # the line that the last read ended in
    size = 0

    def finish(line: bytes) -> Record:
        if size + len(line) > MAX_DOCUMENT_BYTES:
            return TOO_LONG
        return b"".join([*begun, line]).removeprefix(codecs.BOM_UTF8).strip() or None

    try:
        for data in _contents(file, source):
            *whole, rest = data.split(b"\n")
            if whole:
                yield [finish(whole[0]), *(line.strip() or None for line in whole[1:])]
                begun, size = [], 0
            size += len(rest)
            if size <= MAX_DOCUMENT_BYTES:
                begun.append(rest)
    except OSError as error:
        yield _damaged(error)
    else:
        yield [finish(b"")]


def _whole(file: io.BufferedReader, source: Source, _: str) -> Iterator[list[Record]]:
    text = bytearray()
    try:
        for data in _contents(file, source):
            text += data
            if len(text) > MAX_DOCUMENT_BYTES:
                yield [f"{TOO_LONG} (a text file is one document)"]
                return
    except OSError as error:
        yield _damaged(error)
    else:
        yield [bytes(text).removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n") or None]


def _rows(file: io.BufferedReader, source: Source, text_field: str) -> Iterator[list[Record]]:
    from pyarrow.parquet import ParquetFile

    def record(value: object) -> Record:
        if not isinstance(value, str | bytes):
            return f"{text_field!r} is {'null' if value is None else 'not text'}"
        data = value.encode() if isinstance(value, str) else value
        return data if len(data) <= MAX_DOCUMENT_BYTES else TOO_LONG

    try:
        table = ParquetFile(file, buffer_size=CHUNK_BYTES, pre_buffer=False)
        if text_field not in (names := table.schema_arrow.names):
            raise BadInput(
                f"{source.location} has no column {text_field!r}. Set --text-field to one of {names}."
            )
        for batch in table.iter_batches(256, columns=[text_field], use_threads=False):
            yield [record(value) for value in batch.column(0).to_pylist()]
    except (OSError, ValueError) as error:
        yield _damaged(error)


def _members(file: io.BufferedReader, source: Source, _: str) -> Iterator[list[Record]]:
    count = 0
    try:
        with tarfile.open(fileobj=file, mode="r:") as archive:
            for member in archive:
                if member.isfile() and (content := archive.extractfile(member)):
                    yield [content.read() if member.size <= MAX_DOCUMENT_BYTES else TOO_LONG]
                    count += 1
    except tarfile.TarError as error:
        yield _damaged(error)
    else:
        if count != source.sequences:
            yield [f"the file has {count:,} sequences, and its manifest says {source.sequences:,}"]


_READERS: dict[str, Callable[[io.BufferedReader, Source, str], Iterator[list[Record]]]] = {
    "jsonl": _lines,
    "text": _whole,
    "parquet": _rows,
    "dclm": _members,
}
