"""Tables, in which a row is a document: CSV, TSV, Parquet and Arrow."""

import csv
import io
import re
from collections.abc import Iterable, Iterator
from itertools import chain, takewhile

import pyarrow as pa

from forge_ray.data.prepare.inputs.json_files import described, field_of
from forge_ray.data.prepare.inputs.source import (
    MAX_DOCUMENT_BYTES,
    TOO_LONG,
    Reading,
    Record,
    Source,
    check_expansion,
)
from forge_ray.data.prepare.inputs.text_files import contents, head_of
from forge_ray.errors import BadInput

DELIMITERS = ",\t;|"
ABOVE_HEADER = re.compile(r'[\s,;|]*|"?sep=.[\s",;]*')  # an empty row, or Excel's hint
BATCH_ROWS = 8  # so few, because a row's size is known only once it is decoded
BUFFER_BYTES = 2**21


class NoSuchColumn(BadInput):
    """A CSV file lacks the text's column, so it may not be part of the corpus at all."""


def csv_rows(file: io.BufferedReader, source: Source, reading: Reading) -> Iterator[list[Record]]:
    csv.field_size_limit(MAX_DOCUMENT_BYTES)
    head, blocks = head_of(contents(file, source))
    first_lines = list(_lines([head], source))
    above = len(list(takewhile(ABOVE_HEADER.fullmatch, first_lines)))
    if above == len(first_lines):
        return
    header_line = first_lines[above]
    delimiter, header, column = _header(header_line, source, reading.text_field)
    # Spreadsheets quote the cells of a TSV file. Most programs do not, and then a quote is text.
    is_quoted = delimiter != "\t" or _follows_quoting(first_lines, delimiter)
    rows = csv.reader(
        _lines(blocks, source),
        delimiter=delimiter,
        quoting=csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE,
        skipinitialspace=f"{delimiter} " in header_line,
        strict=True,
    )
    began = 1
    try:
        for row in rows:
            if not "".join(row).strip() or began <= above + 1 or row == header:
                yield [None]
            elif len(row) <= column or any(row[len(header) :]):
                yield [
                    f"it has {len(row)} cells under {len(header)} columns; quote a cell with {delimiter!r}"
                ]
            else:
                yield [row[column].encode(errors="surrogateescape") or None]
            began = rows.line_num + 1
    except csv.Error as error:
        # Where the next row begins is unknown, so --skip-bad could lose any number of them.
        raise BadInput(
            f"{source.location}, line {began}: cannot be read as a table ({error}). "
            "Close each quoted cell, and double the quotes inside it."
        ) from None


def _header(line: str, source: Source, text_field: str) -> tuple[str, list[str], int]:
    """The delimiter that gives the line a column of that name, the columns, and which one it is."""
    usual = "\t" if source.suffix == ".tsv" else ","
    splits = {each: next(csv.reader([line], delimiter=each)) for each in usual + DELIMITERS}
    for delimiter, header in splits.items():
        names = [name.strip().strip('"') for name in header]
        columns = [index for index, name in enumerate(names) if name == text_field]
        columns = columns or [index for index, name in enumerate(names) if name.lower() == text_field.lower()]
        if len(columns) > 1:
            raise BadInput(f"{source.location} has {len(columns)} columns named {text_field!r}. Rename one.")
        if columns:
            return delimiter, header, columns[0]
    found = [name[:40] for name in max(splits.values(), key=len)[:20]]
    raise NoSuchColumn(
        f"{source.location} has no column {text_field!r}. Its first line must name the columns, "
        f"and has {found}. Choose one with --text-field, or remove what is above the names."
    )


def _follows_quoting(lines: list[str], delimiter: str) -> bool:
    try:
        list(csv.reader(lines, delimiter=delimiter, strict=True))
    except csv.Error as error:
        return "end of data" in str(error)  # these are only the first lines
    return True


def _lines(blocks: Iterable[bytes], source: Source) -> Iterator[str]:
    """With their ends, as `csv` needs them."""
    begun = bytearray()
    for data in chain(blocks, [None]):
        begun += data or b""
        if data is None or b"\n" in data or b"\r" in data:
            lines = begun.splitlines(keepends=True)
            begun = lines.pop() if lines and data is not None else bytearray()
            yield from (line.decode(errors="surrogateescape") for line in lines)
        if len(begun) > MAX_DOCUMENT_BYTES:
            raise BadInput(f"{source.location}: {TOO_LONG}.")


def parquet_rows(file: io.BufferedReader, source: Source, reading: Reading) -> Iterator[list[Record]]:
    from pyarrow.parquet import ParquetFile

    def batches() -> Iterator[pa.RecordBatch]:
        table = ParquetFile(file, buffer_size=BUFFER_BYTES, pre_buffer=False)
        column = _column(table.schema_arrow, source, reading.text_field)
        groups = map(table.metadata.row_group, range(table.num_row_groups))
        check_expansion(source, sum(group.total_byte_size for group in groups), source.size)
        yield from table.iter_batches(BATCH_ROWS, columns=[column], use_threads=False)

    return _cells(batches(), source, reading.text_field)


def arrow_rows(file: io.BufferedReader, source: Source, reading: Reading) -> Iterator[list[Record]]:
    def batches() -> Iterator[pa.RecordBatch]:
        if file.peek().startswith(b"ARROW1"):
            reader = pa.ipc.open_file(file)
            stored = map(reader.get_batch, range(reader.num_record_batches))
        else:  # as `save_to_disk` writes it
            stored = reader = pa.ipc.open_stream(file)
        column = _column(reader.schema, source, reading.text_field)
        for batch in stored:
            batch = batch.select([column])
            yield from (batch.slice(start, BATCH_ROWS) for start in range(0, len(batch), BATCH_ROWS))

    return _cells(batches(), source, reading.text_field)


def _column(schema: pa.Schema, source: Source, text_field: str) -> str:
    """The one that holds the field."""
    column = text_field if text_field in schema.names else text_field.partition(".")[0]
    if schema.names.count(column) != 1:
        raise BadInput(
            f"{source.location} needs one column {column!r}. Set --text-field to one of {schema.names}."
        )
    return column


def _cells(batches: Iterator[pa.RecordBatch], source: Source, text_field: str) -> Iterator[list[Record]]:
    def record(row: dict) -> Record:
        try:
            value = field_of(row, text_field)
        except ValueError as error:
            return str(error)
        if not isinstance(value, str | bytes):
            return f"{text_field!r} is {described(value)}"
        data = value.encode() if isinstance(value, str) else value
        return data if len(data) <= MAX_DOCUMENT_BYTES else TOO_LONG

    try:
        for batch in batches:
            batch.validate(full=True)  # Arrow trusts a file's offsets, and would crash on damaged ones
            yield [record(row) for row in batch.to_pylist()]
    except (ValueError, pa.ArrowException) as error:
        raise OSError(error) from None
