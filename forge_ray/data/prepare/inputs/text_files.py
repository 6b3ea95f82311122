"""Plain text: a file is one document, unless a separator or its length cuts it."""

import codecs
import io
from collections.abc import Iterator
from itertools import chain

from forge_ray.data.prepare.inputs.source import (
    DAMAGE,
    MAX_DOCUMENT_BYTES,
    TOO_LONG,
    Reading,
    Record,
    Source,
    check_expansion,
)
from forge_ray.errors import BadInput

STEP_BYTES = 2**16
PART_BYTES = 2**20  # of a text that is too long to be one document
BREAKS = (b"\n\n", b"\n", b" ")


def contents(file: io.BufferedReader, source: Source) -> Iterator[bytes]:
    """The decompressed bytes, without a BOM. A damaged archive yields all that it can before it raises."""
    stream = source.decompressed(file)
    head, blocks = head_of(iter(lambda: stream.read1(STEP_BYTES), b""))
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) or head[:2].count(0) == 1:
        raise BadInput(f"{source.location} is in UTF-16 or is not text. Save it as UTF-8.")
    yield next(blocks).removeprefix(codecs.BOM_UTF8)
    expanded = 0
    for data in blocks:
        expanded += len(data)
        check_expansion(source, expanded, file.tell())  # a line that is being skipped makes no records
        yield data


def head_of(blocks: Iterator[bytes]) -> tuple[bytes, Iterator[bytes]]:
    """The first STEP_BYTES or more, and all the blocks again. Damage is raised in its turn."""

    def again(error: Exception | None) -> Iterator[bytes]:
        yield head
        if error:
            raise error
        yield from blocks

    head = b""
    try:
        while len(head) < STEP_BYTES and (data := next(blocks, None)) is not None:
            head += data
    except DAMAGE as error:
        return head, again(error)
    return head, again(None)


def records(file: io.BufferedReader, source: Source, reading: Reading) -> Iterator[list[Record]]:
    separator = (reading.separator or "").encode()
    text, is_long = bytearray(), False
    for data in _with_line_feeds(contents(file, source)):
        searched = max(0, len(text) - len(separator) + 1)
        text += data
        if separator and text.find(separator, searched) >= 0:
            *whole, rest = bytes(text).split(separator)
            yield [_trimmed(each) for each in whole]
            text, is_long = bytearray(rest), False
        if len(text) > (2 * PART_BYTES if is_long else MAX_DOCUMENT_BYTES):
            while len(text) > 2 * PART_BYTES and (cut := _cut(text, len(separator))):
                yield [bytes(text[:cut])]
                del text[:cut]
            is_long = len(text) <= 2 * PART_BYTES
            if len(text) > MAX_DOCUMENT_BYTES:
                raise BadInput(f"{source.location}: {TOO_LONG} with line breaks, or give --separator.")
    yield [_trimmed(bytes(text)) if separator else bytes(text) or None]


def documents_in(text: str, separator: str) -> list[str]:
    return [part.decode() for part in map(_trimmed, text.encode().split(separator.encode())) if part]


def _trimmed(document: bytes) -> bytes | None:
    """What lies between two separators, less the line breaks that set them apart."""
    return document.strip(b"\r\n") if document.strip() else None


def text_of(record: bytes) -> str:
    try:
        return record.decode()
    except UnicodeDecodeError as error:
        line = record.count(b"\n", 0, error.start) + 1
        raise ValueError(f"line {line} of the text is not UTF-8; convert the file") from None


def _with_line_feeds(blocks: Iterator[bytes]) -> Iterator[bytes]:
    held = b""  # a CR, whose LF may begin the next block
    for data in chain(blocks, [None]):
        joined = held + (data or b"")
        held = b"\r" if data is not None and joined.endswith(b"\r") else b""
        yield joined.removesuffix(held).replace(b"\r\n", b"\n")


def _cut(text: bytearray, margin: int) -> int:
    """After the best break near PART_BYTES, or 0. The last `margin` bytes may begin a separator."""
    for mark in BREAKS:
        if (place := text.rfind(mark, PART_BYTES // 2, PART_BYTES)) >= 0:
            return place + len(mark)
    later = [text.find(mark, PART_BYTES, len(text) - margin) for mark in BREAKS[1:]]
    return min((place + 1 for place in later if place >= 0), default=0)
