"""One input file: what its name says that it holds, and its bytes."""

import bz2
import gzip
import io
import lzma
import zlib
from collections.abc import Callable
from compression import zstd
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

from forge_ray.errors import BadInput, ForgeError
from forge_ray.storage import Folder

RETRY_SECONDS = 600  # for remote storage to come back, once the work has begun
READ_BYTES = 2**22
MAX_DOCUMENT_BYTES = 64 * 2**20
TOO_LONG = f"the document is over the limit of {MAX_DOCUMENT_BYTES >> 20} MiB; split it"
MAX_EXPANSION = 1000
FREE_EXPANSION_BYTES = 512 * 2**20
LFS_POINTER = b"version https://git-lfs.github.com/spec/"

COMPRESSIONS = {".gz": "gzip", ".gzip": "gzip", ".zst": "zstd", ".zstd": "zstd", ".bz2": "bz2", ".xz": "xz"}
KINDS = {
    **dict.fromkeys([".jsonl", ".ndjson", ".json"], "json"),
    **dict.fromkeys([".txt", ".text", ".md", ".rst"], "text"),
    **dict.fromkeys([".csv", ".tsv"], "csv"),
    **dict.fromkeys([".arrow", ".arrows", ".feather"], "arrow"),
    ".parquet": "parquet",
}
COLUMNAR = ("arrow", "parquet")  # they compress their own contents
FORMATS = (
    ".jsonl, .json, .csv, .tsv or .txt (plain, .gz, .zst, .bz2, .xz), .parquet, .arrow, "
    "or a folder of DCLM shards with its manifest.jsonl"
)
DAMAGE = (OSError, EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError)  # what decompressors raise
_DECOMPRESSORS: dict[str, Callable[[io.BufferedReader], Any]] = {
    "gzip": gzip.open,
    "bz2": bz2.open,
    "xz": lzma.open,
    # The default refuses what `zstd --long=31` writes.
    "zstd": lambda file: zstd.open(file, options={zstd.DecompressionParameter.window_log_max: 31}),
}

# A document's bytes, or a str that says why it could not be read, or None for a blank line.
Record = bytes | str | None


@dataclass(frozen=True)
class Reading:
    """What the user said about finding documents in files."""

    text_field: str
    separator: str | None


@dataclass(frozen=True)
class Source:
    location: str
    size: int
    modified: int | None
    kind: str  # one of KINDS' values, or dclm
    compression: str | None = None
    sequences: int | None = None  # what DCLM's manifest promises

    @property
    def suffix(self) -> str:
        return split_name(self.location)[1]

    @property
    def text_size(self) -> int:
        """A guess."""
        return self.size * (3 if self.compression or self.kind == "parquet" else 1)

    def open(self) -> io.BufferedReader:
        """The stored bytes. A storage failure raises ForgeError, so it is never taken for a bad file."""
        file: io.BufferedReader = io.BufferedReader(_Ranges(self), min(self.size + 1, READ_BYTES))
        if self.size < 1024 and file.peek().startswith(LFS_POINTER):
            raise BadInput(f"{self.location} is a Git LFS pointer. Fetch the file itself with: git lfs pull")
        return file

    def decompressed(self, file: io.BufferedReader) -> io.BufferedReader:
        return _DECOMPRESSORS[self.compression](file) if self.compression else file


def check_expansion(source: Source, expanded: int, stored: int) -> None:
    """Real text compresses far less. Such a file would fill a worker's memory or time."""
    if expanded > max(FREE_EXPANSION_BYTES, MAX_EXPANSION * stored):
        raise BadInput(
            f"{source.location} expands to over {FREE_EXPANSION_BYTES >> 20} MiB and over {MAX_EXPANSION:,} "
            "times its size, which is the limit. If it really is your corpus, give it as plain JSONL or text."
        )


def split_name(location: str) -> tuple[str, str, str | None]:
    """The location without its extensions, the format's extension in lower case, and the compression."""
    suffix = PurePosixPath(location).suffix
    if compression := COMPRESSIONS.get(suffix.lower()):
        location = location.removesuffix(suffix)
        suffix = PurePosixPath(location).suffix
    return location.removesuffix(suffix), suffix.lower(), compression


class _Ranges(io.RawIOBase):
    """Each read is a request of its own, so a long file outlasts a broken connection."""

    def __init__(self, source: Source) -> None:
        self._source, self._offset = source, 0
        parent, self._name = source.location.rsplit("/", 1)
        self._folder = Folder(parent or "/", RETRY_SECONDS)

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
