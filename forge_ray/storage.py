"""A folder on a local disk, S3 or GCS, used only in ways that all three support."""

from __future__ import annotations

import contextlib
import copy
import os
import re
import time
import uuid
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import orjson

from forge_ray.errors import BadInput, is_utf8

if TYPE_CHECKING:
    import pyarrow
    from pyarrow.fs import FileSystem

T = TypeVar("T")
Bytes = bytes | bytearray | memoryview

REMOTE_SCHEMES = ("s3", "gs", "gcs")
LISTING_TRIES = 100
READING_TRIES = 5
REQUEST_SECONDS = 30
# Arrow copies all that it is given for S3, however slowly that leaves. This is eight of its parts.
UPLOAD_WINDOW = 80 * 2**20
# In bytes, as Linux, S3 and GCS count them.
LONGEST_NAME, LONGEST_PATH, LONGEST_URI = 255, 4095, 1024
ROOM_FOR_CONTENTS = 200
_URI = re.compile(r"([a-z][a-z0-9+.-]*)://(.*)", re.IGNORECASE | re.DOTALL)
_MISTYPED_URI = re.compile(r"\s*((s3|gs|gcs)(:|;?//)|[a-z][a-z0-9+]+:[/\\])|.*://", re.IGNORECASE | re.DOTALL)


def absolute(location: str | os.PathLike[str], *, room: int = ROOM_FOR_CONTENTS) -> str:
    """The spelling of a path or URI that means the same in every working directory.

    `room` is how many bytes of the length limit are left for the names inside it.
    """
    text = re.sub(r"^file://(?=[/~.])", "", os.fspath(location))
    if uri := _URI.fullmatch(text):
        text, longest = _bucket_uri(uri[1].lower(), uri[2]), LONGEST_URI - room
    else:
        text, longest = _local_path(text), LONGEST_PATH - room
    if "\0" in text or not is_utf8(text):
        fault = "holds a NUL character" if "\0" in text else "is not valid UTF-8"
        raise BadInput(f"The path {text[-200:]!r} {fault}. Rename it, or choose another.")
    if len(text.encode()) > longest:
        raise BadInput(f"The path that begins {text[:60]!r} is too long. The limit is {longest:,} bytes.")
    if not uri and max(map(len, text.encode().split(b"/"))) > LONGEST_NAME:
        raise BadInput(f"A name in the path that begins {text[:60]!r} is longer than {LONGEST_NAME} bytes.")
    return text


def _local_path(text: str) -> str:
    if not text:
        raise BadInput("The path is empty. Give a local path, s3://BUCKET/PATH or gs://BUCKET/PATH.")
    if _MISTYPED_URI.match(text):  # not quoted in the message, since it may hold a secret
        raise BadInput(
            "This location looks like a mistyped URI. Write s3://BUCKET/PATH or gs://BUCKET/PATH, with two "
            "slashes and nothing in front, or begin a local path with ./"
        )
    expanded = os.path.expanduser(text)  # noqa: PTH111 - Path would raise for an unknown user
    if expanded.startswith("~"):
        raise BadInput(f"There is no home folder for {text.partition('/')[0][:60]!r}. Yours is written ~/")
    return os.path.abspath(expanded)  # noqa: PTH100 - links may differ between nodes


def _bucket_uri(scheme: str, rest: str) -> str:
    if scheme not in REMOTE_SCHEMES:
        raise BadInput(f"{scheme[:20]}:// is not supported. Use a local path, s3:// or gs://.")
    bucket, *names = rest.split("/")
    # Locations are printed and stored everywhere, so they may never hold a secret.
    if "@" in bucket or ":" in bucket or "?" in rest[:-1]:
        raise BadInput(
            f"A {scheme}:// location takes only a bucket and a path. Put credentials and endpoints "
            "in the environment (AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY, AWS_ENDPOINT_URL)."
        )
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]{0,254}", bucket):
        fault = f"{bucket[:60]!r} is not a bucket's name" if bucket else "This location names no bucket"
        raise BadInput(f"{fault}. Write {scheme}://BUCKET/PATH.")
    if ".." in names or re.search("[\r\n]", rest):
        raise BadInput(f"A path in the bucket {bucket} cannot hold '..' or a line break.")
    return "/".join([f"{scheme}://{bucket}", *(name for name in names if name not in ("", "."))])


@cache
def _filesystem(bucket_uri: str) -> FileSystem:
    from pyarrow import fs

    if not bucket_uri:
        return fs.LocalFileSystem()
    scheme, _, bucket = bucket_uri.partition("://")
    if scheme == "s3":
        endpoint = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
        place = {"endpoint_override": endpoint} if endpoint else {"region": fs.resolve_s3_region(bucket)}
        # With a delayed open, a small file is one request instead of a multipart upload's three.
        return fs.S3FileSystem(**place, allow_delayed_open=True, request_timeout=REQUEST_SECONDS)
    # By default, Arrow tries GCS again for 15 minutes.
    options: dict[str, Any] = {"retry_time_limit": timedelta(seconds=REQUEST_SECONDS)}
    if emulator := os.environ.get("STORAGE_EMULATOR_HOST") or os.environ.get(
        "CLOUD_STORAGE_EMULATOR_ENDPOINT"
    ):
        protocol, _, host = emulator.rstrip("/").rpartition("://")
        options |= {"anonymous": True, "scheme": protocol or "http", "endpoint_override": host}
    return fs.GcsFileSystem(**options)


@dataclass(frozen=True)
class Folder:
    """Files appear whole or not at all. Remote calls are tried again for `retry_seconds`."""

    uri: str
    retry_seconds: float = 0

    def __post_init__(self) -> None:
        object.__setattr__(self, "uri", absolute(self.uri))

    def __truediv__(self, name: str) -> Folder:
        inner = copy.copy(self)  # this is what the room was left for
        object.__setattr__(inner, "uri", absolute(f"{self.uri.rstrip('/')}/{name}", room=0))
        return inner

    def __str__(self) -> str:
        return self.uri

    @property
    def is_local(self) -> bool:
        return "://" not in self.uri

    @property
    def filesystem(self) -> FileSystem:
        return _filesystem("" if self.is_local else "/".join(self.uri.split("/")[:3]))

    def path(self, name: str = "") -> str:
        """The file's path within `filesystem`."""
        root = self.uri.split("://")[-1]
        return f"{root}/{name}" if name else root

    def open(self, name: str) -> pyarrow.NativeFile:
        return self._retrying(lambda: self.filesystem.open_input_file(self.path(name)))

    def read(self, name: str, offset: int = 0, length: int | None = None) -> bytes:
        """The file's bytes, or fewer than `length` where it ends early."""

        def attempt() -> bytes:
            with self.filesystem.open_input_file(self.path(name)) as file:
                left = max(0, file.size() - offset)
                return file.read_at(left if length is None else min(length, left), offset) if left else b""

        return self._retrying(attempt)

    def write(self, name: str, data: Bytes, *, sync: bool = True) -> None:
        """Create or replace a file. Without `sync`, a local one may not survive a power cut."""
        view = memoryview(data)
        view = view.cast("B") if view.nbytes else memoryview(b"")
        starts = range(0, len(view), UPLOAD_WINDOW)
        self._retrying(lambda: self._write(name, (view[at : at + UPLOAD_WINDOW] for at in starts), sync))

    def copy_from(self, source: Folder, name: str) -> None:
        """Copy a file of any size, a piece at a time."""

        def attempt() -> None:
            with source.open(name) as file:
                self._write(name, iter(lambda: file.read(UPLOAD_WINDOW), b""), sync=True)

        self._retrying(attempt)

    def read_json(self, name: str) -> Any:
        """The file's value, or None where there is no such file."""

        def attempt() -> Any:
            # A stream, because on GCS a file that is replaced while it is open seems to be missing.
            with self.filesystem.open_input_stream(self.path(name), compression=None) as file:
                return orjson.loads(file.read())

        try:
            # On S3, a file that is replaced while it is open is cut to its old length.
            for _ in range(0 if self.is_local else READING_TRIES):
                with contextlib.suppress(orjson.JSONDecodeError):
                    return self._retrying(attempt)
            return self._retrying(attempt)
        except (FileNotFoundError, NotADirectoryError):
            return None

    def write_json(self, name: str, value: Any, *, sync: bool = True) -> None:
        self.write(name, orjson.dumps(value, option=orjson.OPT_INDENT_2), sync=sync)

    def exists(self, name: str = "") -> bool:
        from pyarrow.fs import FileType

        return (
            self._retrying(lambda: self.filesystem.get_file_info(self.path(name))).type != FileType.NotFound
        )

    def names(self) -> list[str]:
        """The files and folders directly inside, sorted. A missing folder is empty."""
        # Unless it is recursive, Arrow's listing of GCS leaves out folders that have no marker object.
        return sorted({path.partition("/")[0] for path in self._list(recursive=self._is_gcs)})

    def sizes(self) -> dict[str, int]:
        """Every file at any depth, by relative path, sorted."""
        return {path: info.size for path, info in sorted(self._list(recursive=True).items()) if info.is_file}

    def delete(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._retrying(lambda: self.filesystem.delete_file(self.path(name)))

    def delete_all(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            if self.exists():  # on GCS, a missing folder gives an error like any other
                self._retrying(lambda: self.filesystem.delete_dir(self.path()))

    @property
    def _is_gcs(self) -> bool:
        return self.uri.startswith(("gs://", "gcs://"))

    def _write(self, name: str, pieces: Iterable[Bytes], sync: bool) -> None:
        if self.is_local:
            return _write_local(Path(self.path(name)), pieces, sync)
        file = self.filesystem.open_output_stream(self.path(name), compression=None)
        try:
            for piece in pieces:
                file.write(piece)
                if len(piece) == UPLOAD_WINDOW:
                    file.flush()
        except BaseException:
            # Arrow cannot abort an upload: closing it publishes the pieces so far.
            with contextlib.suppress(OSError):
                file.close()
                self.filesystem.delete_file(self.path(name))
            raise
        return file.close()

    def _list(self, recursive: bool) -> dict[str, Any]:
        """By relative path."""
        from pyarrow.fs import FileSelector

        selector = FileSelector(self.path(), allow_not_found=True, recursive=recursive)
        for _ in range(LISTING_TRIES):
            # Arrow fails on a folder that it did not find at first and that exists by its second look.
            with contextlib.suppress(FileNotFoundError):
                infos = self._retrying(lambda: self.filesystem.get_file_info(selector))
                found = {info.path[len(self.path()) :].strip("/"): info for info in infos}
                return {path: info for path, info in found.items() if path and not path.endswith(".partial")}
        raise FileNotFoundError(f"{self} cannot be listed.")

    def _retrying(self, call: Callable[[], T]) -> T:
        deadline = time.monotonic() + self.retry_seconds
        while True:
            try:
                return call()
            except OSError as error:
                if self.is_local or isinstance(error, FileNotFoundError) or time.monotonic() >= deadline:
                    raise
            time.sleep(1)


def _write_local(target: Path, pieces: Iterable[Bytes], sync: bool) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("wb") as file:
            file.writelines(pieces)
            if sync:
                file.flush()
                os.fsync(file.fileno())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)
