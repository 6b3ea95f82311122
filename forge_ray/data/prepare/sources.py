"""From the user's files, folders, globs and URIs to the list of files to read."""

import io
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import PurePosixPath
from typing import Any

import orjson
from pyarrow.fs import FileInfo, FileSelector, FileType

from forge_ray.errors import BadInput, ForgeError
from forge_ray.storage import Folder, absolute

PATIENCE_SECONDS = 600  # for remote storage to come back, once the work has begun
READ_BYTES = 2**22
COMPRESSIONS = {".gz": "gzip", ".gzip": "gzip", ".zst": "zstd", ".zstd": "zstd", ".bz2": "bz2"}
KINDS = {".jsonl": "jsonl", ".ndjson": "jsonl", ".parquet": "parquet", ".txt": "text", ".text": "text"}
# Beside a corpus, these are usually its description.
DOUBTFUL_KINDS = {".json": "jsonl", ".md": "text", ".rst": "text"}
DCLM_MANIFEST = "manifest.jsonl"
FORMATS = ".jsonl or .txt (plain, .gz, .zst), .parquet, or a folder of DCLM shards with its manifest.jsonl"


@dataclass(frozen=True)
class Source:
    location: str
    size: int
    modified: int | None
    kind: str  # jsonl, text, parquet or dclm
    compression: str | None = None
    sequences: int | None = None  # what DCLM's manifest promises

    @property
    def text_size(self) -> int:
        """A guess."""
        return self.size * (3 if self.compression or self.kind == "parquet" else 1)

    def open(self) -> io.BufferedReader:
        """The stored bytes. A storage failure raises ForgeError, so it is never taken for a bad file."""
        return io.BufferedReader(_Ranges(self), min(self.size + 1, READ_BYTES))


class _Ranges(io.RawIOBase):
    """Each read is a request of its own, so a long file outlasts a broken connection."""

    def __init__(self, source: Source) -> None:
        self._source, self._offset = source, 0
        parent, self._name = source.location.rsplit("/", 1)
        self._folder = Folder(parent or "/", PATIENCE_SECONDS)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._offset = offset + (0, self._offset, self._source.size)[whence]
        return self._offset

    def readinto(self, buffer: Any) -> int:
        length = min(len(buffer), self._source.size - self._offset)
        try:
            data = self._folder.read(self._name, self._offset, length) if length > 0 else b""
        except FileNotFoundError:
            raise BadInput(
                f"{self._source.location} is gone, or a node cannot see it. On a cluster, keep the inputs "
                "on S3, GCS or a disk that all nodes share."
            ) from None
        except OSError as error:
            raise ForgeError(f"Cannot read {self._source.location}: {error}") from None
        buffer[: len(data)] = data
        self._offset += len(data)
        return len(data)


def find_sources(inputs: Sequence[str], output: Folder, say: Callable[[str], None]) -> list[Source]:
    """Each file once, sorted, so that the order of the arguments does not matter."""
    found: dict[str, Source] = {}
    for given in dict.fromkeys(inputs):
        files, is_folder = _expand(given)
        files = {place: info for place, info in files.items() if not place.startswith(f"{output}/")}
        shards = _dclm_shards(files)
        described = [each for place, info in files.items() if (each := _describe(place, info))]
        if is_folder:
            described = [each for each in described if not _is_doubtful(each)] or described
        if not (chosen := shards or described):
            raise BadInput(f"{given} has nothing that prepare reads: {FORMATS}.")
        if not shards and (left := sorted(files.keys() - {each.location for each in chosen})):
            say(f"Left out {len(left):,} file(s) of other types in {given}, such as {left[0]}")
        found |= {each.location: each for each in chosen}
    return [found[location] for location in sorted(found)]


def _expand(given: str) -> tuple[dict[str, FileInfo], bool]:
    """The files that one argument names, by location, and whether it is a folder."""
    location = absolute(given)
    root, pattern = Folder(location), ["**", "*"]
    info = root.filesystem.get_file_info(root.path())
    if info.type == FileType.File:
        return {location: info}, False
    if info.type == FileType.NotFound:
        magic = re.search(r"/[^/]*[*?\[]", location)
        if magic is None:
            raise BadInput(f"{given} does not exist. Give files, folders, globs, or s3:// or gs:// URIs.")
        root, pattern = Folder(location[: magic.start()] or "/"), location[magic.start() + 1 :].split("/")
    deep = len(pattern) > 1 or pattern == ["**"]
    files = {}
    for each in root.filesystem.get_file_info(FileSelector(root.path(), True, recursive=deep)):
        relative = each.path[len(root.path()) :].lstrip("/")
        if each.is_file and _matches(relative.split("/"), pattern):
            files[f"{root.uri.rstrip('/')}/{relative}"] = each
    return files, info.type == FileType.Directory


def _matches(parts: list[str], pattern: list[str]) -> bool:
    """As a shell would: `**` spans folders, and wildcards pass over hidden names."""
    if not parts or not pattern:
        return not parts and pattern in ([], ["**"])
    visible = not parts[0].startswith(".") or pattern[0].startswith(".")
    if pattern[0] == "**":
        return _matches(parts, pattern[1:]) or (visible and _matches(parts[1:], pattern))
    return visible and fnmatchcase(parts[0], pattern[0]) and _matches(parts[1:], pattern[1:])


def _describe(location: str, info: FileInfo) -> Source | None:
    name = PurePosixPath(location.lower())
    compression = COMPRESSIONS.get(name.suffix)
    kind = (KINDS | DOUBTFUL_KINDS).get(name.with_suffix("").suffix if compression else name.suffix)
    if kind is None or (kind == "parquet" and compression):
        return None
    return Source(location, info.size, info.mtime_ns, kind, compression)


def _is_doubtful(source: Source) -> bool:
    return PurePosixPath(source.location.lower()).suffix in DOUBTFUL_KINDS


def _dclm_shards(files: dict[str, FileInfo]) -> list[Source]:
    shards = []
    for location in files:
        parent, name = location.rsplit("/", 1)
        if name != DCLM_MANIFEST:
            continue
        folder = Folder(parent)
        data = folder.read(name).removeprefix(b"\xef\xbb\xbf")
        if b'"num_sequences"' not in data.lstrip().partition(b"\n")[0]:
            continue
        beside = files if len(files) > 1 else _expand(parent)[0]
        for number, line in enumerate(data.splitlines(), 1):
            if not line.strip():
                continue
            try:
                entry = orjson.loads(line)
                shard, sequences = f"{parent}/{entry['shard']}.tar", int(entry["num_sequences"])
            except (ValueError, KeyError, TypeError):
                raise BadInput(f"{location}, line {number}: needs shard and num_sequences.") from None
            if (info := beside.get(shard)) is None:
                raise BadInput(f"{location}, line {number}: {shard} is missing. Fetch it, or drop the line.")
            shards.append(Source(shard, info.size, info.mtime_ns, "dclm", sequences=sequences))
    return shards
