"""JSON: a record on each line, the items of an array, or objects laid out over several lines."""

import codecs
import io
import json
import re
from collections.abc import Iterator
from itertools import chain
from typing import Any

import orjson

from forge_ray.data.prepare.inputs.source import MAX_DOCUMENT_BYTES, TOO_LONG, Reading, Record, Source
from forge_ray.data.prepare.inputs.text_files import STEP_BYTES, contents, head_of
from forge_ray.errors import BadInput

_BLANKS = re.compile(r"[ \t\r\n]*")
# An object whose first line ends where more must follow.
_LAID_OUT = re.compile(rb'\s*\{[^\n]*?(?:(?<=[{\[])|(?<!\}),)[ \t\r]*\n\s*"|\s*\{[^\n]*\[[ \t\r]*\n')
# A whole array on the first line and an object on the next: JSONL with one bad line.
_ARRAY_THEN_LINES = re.compile(rb"\s*\[[^\n]*\][ \t\r]*\n\s*\{")


def records(file: io.BufferedReader, source: Source, _: Reading) -> Iterator[list[Record]]:
    """The contents decide the layout, since both extensions are used for all three."""
    head, blocks = head_of(contents(file, source))
    if head.lstrip().startswith(b"[") and not _ARRAY_THEN_LINES.match(head):
        return _Values(blocks, source).of_arrays()
    if _LAID_OUT.match(head) or _shares_a_line(head):
        return _Values(blocks, source).in_a_row()
    return _lines(blocks)


def _shares_a_line(head: bytes) -> bool:
    """Whether another object follows the first without a line feed, as when files are joined."""
    text = head.decode(errors="replace").lstrip()
    try:
        return text[json.JSONDecoder().raw_decode(text)[1] :].lstrip(" \t\r").startswith("{")
    except (ValueError, RecursionError):
        return False


def text_of(record: bytes, text_field: str) -> str:
    """A bad record raises ValueError, which says why."""
    try:
        value, lenient = orjson.loads(record), False
    except orjson.JSONDecodeError as error:
        try:
            # Python's own writer emits NaN and half surrogates, which do no harm in other fields.
            value, lenient = json.loads(record.decode("utf-8-sig")), True
        except (ValueError, RecursionError):
            raise ValueError(f"not one JSON object in UTF-8 ({error.msg})") from None
    if not isinstance(value, dict | str):
        raise ValueError("not a JSON object; each record should be one document")
    text = value if isinstance(value, str) else field_of(value, text_field)
    if not isinstance(text, str):
        raise ValueError(f"{text_field!r} is {described(text)}")
    if lenient:
        text.encode()
    return text


def field_of(value: Any, path: str) -> Any:
    """`a.b` is the field of that name or else b within a, and `a.0` is the first item of a list."""
    while not (isinstance(value, dict) and path in value):
        step, dot, rest = path.partition(".")
        if isinstance(value, list) and step.isdecimal() and int(step) < len(value):
            value = value[int(step)]
        elif isinstance(value, dict) and step in value:
            value = value[step]
        else:
            among = f"among {list(value)[:8]}" if isinstance(value, dict) else f"in {_kind(value)}"
            raise ValueError(f"no field {step!r} {among}; choose one with --text-field, as in meta.body")
        if not dot:
            return value
        path = rest
    return value[path]


def described(value: Any) -> str:
    """What a value is, where text was expected."""
    nested = isinstance(value, dict | list)
    return f"{_kind(value)}, not a string" + ("; name a part of it, as in a.b or a.0" if nested else "")


def _kind(value: Any) -> str:
    if isinstance(value, dict):
        return f"an object with {list(value)[:8]}"
    if isinstance(value, list):
        return f"a list of {len(value):,}"
    return "null" if value is None else repr(value)[:40]


def _lines(blocks: Iterator[bytes]) -> Iterator[list[Record]]:
    begun: list[bytes] = []  # the line that the last read ended in
    size = 0
    for data in chain(blocks, [b"\n"]):
        first, *others = data.split(b"\n")
        if size <= MAX_DOCUMENT_BYTES < size + len(first):
            yield [TOO_LONG]  # at once, since its end may be very far away
        size += len(first)
        if size <= MAX_DOCUMENT_BYTES:
            begun.append(first)
        if others:
            rest = others.pop()
            ended = [b"".join(begun)] if size <= MAX_DOCUMENT_BYTES else []
            yield [line.strip().removesuffix(b",") or None for line in chain(ended, others)]
            begun, size = [rest], len(rest)


class _Values:
    """Finds where each value ends with Python's parser, holding little more than one value."""

    def __init__(self, blocks: Iterator[bytes], source: Source) -> None:
        self._blocks = codecs.iterdecode(blocks, "utf-8", "surrogateescape")
        self._source, self._parse = source, json.JSONDecoder(parse_int=str).raw_decode
        self._text, self._at, self._lines_before = "", 0, 0

    def in_a_row(self) -> Iterator[list[Record]]:
        while self._peek():
            yield [self._value()]

    def of_arrays(self) -> Iterator[list[Record]]:
        while self._peek():
            self._expect("[")
            while self._peek() != "]":
                yield [self._value()]
                if self._peek() != "]":
                    self._expect(",")
            self._expect("]")

    def _peek(self) -> str:
        """The next character that is not blank, or nothing at the file's end."""
        while True:
            self._at = _BLANKS.match(self._text, self._at).end()  # type: ignore[union-attr]
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def _expect(self, mark: str) -> None:
        if not (found := self._peek()):
            raise self._broken("the file ends inside an array", self._at)
        if found != mark:
            raise self._broken(f"expecting {mark!r}", self._at)
        self._at += 1

    def _value(self) -> bytes:
        while True:
            try:
                end = self._parse(self._text, self._at)[1]
            except RecursionError:
                raise self._broken("it is nested too deeply", self._at) from None
            except json.JSONDecodeError as error:
                offset, is_cut = error.pos - self._at, error.msg.startswith("Unterminated")
                if len(self._text) - self._at > MAX_DOCUMENT_BYTES and is_cut:
                    raise self._broken(TOO_LONG, self._at) from None
                if len(self._text) - self._at > MAX_DOCUMENT_BYTES or not self._read_more():
                    raise self._broken(error.msg, self._at + offset) from None
            else:
                length = end - self._at
                if end < len(self._text) or not self._read_more():  # a number may go on
                    self._at += length
                    return self._text[self._at - length : self._at].encode(errors="surrogateescape")

    def _read_more(self) -> bool:
        """Doubles what is held, so that a long value is not parsed again and again."""
        self._lines_before += self._text.count("\n", 0, self._at)
        parts = [self._text[self._at :]]
        wanted = min(len(parts[0]), MAX_DOCUMENT_BYTES - len(parts[0])) + STEP_BYTES
        while wanted > 0 and (part := next(self._blocks, None)):
            parts.append(part)
            wanted -= len(part)
        self._text, self._at = "".join(parts), 0
        return len(parts) > 1

    def _broken(self, cause: str, place: int) -> BadInput:
        # Where the next record begins is unknown, so --skip-bad would lose the rest of the file.
        line = self._lines_before + self._text.count("\n", 0, place) + 1
        return BadInput(f"{self._source.location}, line {line}: cannot be read as JSON ({cause}). Fix it.")
