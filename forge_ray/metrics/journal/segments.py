"""The journal: a submission's steps and events in order, as immutable Parquet segments.

A segment is named after the records it holds, FIRST-END. Small ones are merged as they pile up,
so for a moment segments may overlap, and one that was listed may be gone.
"""

import re
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import orjson
import pyarrow as pa
import pyarrow.parquet as pq

from forge_ray.errors import BadInput, ForgeError
from forge_ray.metrics.lines import printable
from forge_ray.runs import Submission

FORMAT_VERSION = 1
Record = dict[str, Any]

# Every other column is a metric. A record with `seconds` is a step; one with `event` holds JSON.
# A logged record without `kept_sec` is a report from outside the loop.
BOOKKEEPING = {
    "attempt": pa.int64(),
    "number": pa.int64(),
    "step": pa.int64(),
    "time": pa.float64(),
    "seconds": pa.float64(),
    "data_sec": pa.float64(),
    "checkpoint_sec": pa.float64(),
    "network_sec": pa.float64(),
    "kept_sec": pa.float64(),
    "logged": pa.bool_(),
    "replayed": pa.bool_(),  # an earlier group made this step, and saved its report beside a checkpoint
    "retracts": pa.int64(),  # the attempt's earlier steps, of which this was the last, were no steps
    "event": pa.string(),
    "submission": pa.int64(),  # added by readers
}
COUNTS = ("train/tokens", "cluster/world_size", "cluster/regroups", "cluster/slowest_rank")
TYPES = BOOKKEEPING | dict.fromkeys(COUNTS, pa.int64())
IN_EVERY_STEP = ("attempt", "number", "step", "time", "kept_sec", "cluster/regroups")
# Segments below each size are merged once they reach it together: a record is rewritten four times.
MERGED_SIZES = (16, 256, 4096, 65536)
# From a bucket, a segment of fewer records is fetched in one request, and a larger one by column.
FETCHED_AT_ONCE = 4096
_SEGMENT_NAME = re.compile(r"([0-9]{12})-([0-9]{12})\.parquet")


class Segment(NamedTuple):
    first: int
    end: int

    @property
    def name(self) -> str:
        return f"{self.first:012d}-{self.end:012d}.parquet"


class Journal:
    def __init__(self, submission: Submission) -> None:
        self._folder = submission.folder / "journal"
        self._written: list[Segment] | None = None

    def append(self, records: list[Record]) -> None:
        """After an error, call again with the same records first: none is then stored twice."""
        if self._written is None:
            self._written = self._segments()
        names = dict.fromkeys(name for record in records for name in record)
        table = pa.table(
            {name: pa.array([record.get(name) for record in records], column_type(name)) for name in names}
        )
        self._written.append(self._write(self._written[-1].end if self._written else 0, table))

    def merge_small_segments(self) -> None:
        written = self._written or []
        for size in MERGED_SIZES:
            count = next((n for n, each in enumerate(written[::-1]) if each.end - each.first >= size), None)
            small = written[0 if count is None else len(written) - count :]
            if len(small) > 1 and small[-1].end - small[0].first >= size:
                table = pa.concat_tables([self._read(each) for each in small], promote_options="default")
                written[-len(small) :] = [self._write(small[0].first, table)]
                for segment in small:
                    self._folder.delete(segment.name)

    def tables(self, start: int = 0, columns: Collection[str] | None = None) -> Iterator[pa.Table]:
        """The records from number `start` on. Columns that were asked for are there even if empty."""
        listed = None
        while listed != (segments := self._segments()):
            listed = segments
            try:
                for segment in segments:
                    if segment.first > start:
                        break  # the listing raced with a merge
                    if segment.end > start:
                        yield self._read(segment, columns).slice(start - segment.first)
                        start = segment.end
                else:
                    return
            except FileNotFoundError:
                continue
        raise ForgeError(f"{self._folder} has lost the segment that holds record {start}.")

    def _segments(self) -> list[Segment]:
        matches = map(_SEGMENT_NAME.fullmatch, self._folder.names())  # copies leave files such as ._NAME
        found = [Segment(int(match[1]), int(match[2])) for match in matches if match]
        cover: list[Segment] = []
        for segment in sorted(found, key=lambda each: (each.first, -each.end)):
            if not cover or segment.end > cover[-1].end:
                cover.append(segment)
        return cover

    def _write(self, first: int, table: pa.Table) -> Segment:
        segment, sink = Segment(first, first + len(table)), pa.BufferOutputStream()
        table = table.replace_schema_metadata({"format_version": str(FORMAT_VERSION)})
        options = {"use_dictionary": False, "write_statistics": False, "write_page_checksum": True}
        pq.write_table(table, sink, compression="zstd", **options)
        self._folder.write(segment.name, memoryview(sink.getvalue()))
        return segment

    def _read(self, segment: Segment, columns: Collection[str] | None = None) -> pa.Table:
        count = segment.end - segment.first
        fetched = pa.BufferReader(self._folder.read(segment.name)) if count < FETCHED_AT_ONCE else None
        with self._folder.open(segment.name) if fetched is None else fetched as source:
            try:
                return self._parse(source, count, columns)
            except (pa.ArrowException, ValueError, OSError) as error:
                if isinstance(error, OSError) and fetched is None and not self._folder.is_local:
                    raise  # Arrow has one error for bad bytes and for a bucket's outage
                reason = printable(str(error)[:200]).replace("\n", " ")
                raise ForgeError(f"{self._folder}/{segment.name} is damaged: {reason}") from None

    def _parse(self, source: pa.NativeFile, count: int, columns: Collection[str] | None) -> pa.Table:
        file = pq.ParquetFile(source, pre_buffer=True, page_checksum_verification=True)
        schema = file.schema_arrow
        if int((schema.metadata or {}).get(b"format_version", b"absent")) > FORMAT_VERSION:
            raise BadInput(f"{self._folder} was written by a newer forge-ray. Upgrade to open it.")
        names = set(schema.names)
        is_typed = all(field.type == column_type(field.name) for field in schema)
        if not is_typed or len(names) < len(schema) or "time" not in names:
            raise ValueError("its columns are not a journal's")
        if sum(file.metadata.row_group(n).num_rows for n in range(file.num_row_groups)) != count:
            raise ValueError(f"it should hold {count} records")
        wanted = [name for name in schema.names if columns is None or name in (*columns, "time")]
        # Column names with dots would be taken for paths, so those are picked after reading.
        is_plain = not any("." in name for name in wanted)
        table = file.read(wanted if is_plain else None, use_threads=False).select(wanted)
        if len(table) != count:
            raise ValueError(f"it should hold {count} records")
        for name in {*(columns or BOOKKEEPING)} - {*wanted, "submission"}:
            table = table.append_column(name, pa.nulls(count, column_type(name)))
        _check_records(table)
        return table


def _check_records(table: pa.Table) -> None:
    names = table.column_names
    if "seconds" in names:
        steps = table.select([name for name in names if name in IN_EVERY_STEP])
        if any(column.null_count for column in steps.filter(table["seconds"].is_valid()).columns):
            raise ValueError("a step is incomplete")
    for text in table["event"].drop_null().to_pylist() if "event" in names else ():
        event = orjson.loads(text)
        if not (isinstance(event, dict) and event.keys() >= {"id", "time", "kind", "message"}):
            raise ValueError("an event is incomplete")


def metrics_in(record: Record) -> dict[str, Any]:
    return {name: value for name, value in record.items() if name not in BOOKKEEPING}


def column_type(name: str) -> pa.DataType:
    return TYPES.get(name, pa.float64())
