"""The files that a path, a folder, a glob or a URI names."""

import os
import re
from collections import deque
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

from pyarrow.fs import FileSelector, FileType

from forge_ray.errors import BadInput
from forge_ray.storage import Folder, absolute


class File(NamedTuple):
    size: int | None  # None: a link that leads nowhere
    modified: int | None


class Listing(NamedTuple):
    root: str  # the folder that was searched
    files: dict[str, File]  # by location
    is_folder: bool


def list_files(given: str) -> Listing:
    location = absolute(given)
    root, pattern = Folder(location), ["**", "*"]
    info = root.filesystem.get_file_info(root.path())
    if info.type == FileType.File:
        return Listing(location.rsplit("/", 1)[0], {location: File(info.size, info.mtime_ns)}, False)
    if info.type == FileType.Unknown:
        raise BadInput(f"{given} is a pipe or a device. Save its text to a file, and give that.")
    if info.type == FileType.NotFound:
        magic = re.search(r"/[^/]*[*?\[]", location)
        if magic is None:
            raise BadInput(f"{given} does not exist. Give files, folders, globs, or s3:// or gs:// URIs.")
        root, pattern = Folder(location[: magic.start()] or "/"), location[magic.start() + 1 :].split("/")
    base = root.uri.rstrip("/")
    found = _on_disk(Path(root.uri), pattern) if root.is_local else _in_bucket(root, pattern)
    files = {f"{base}/{relative}": file for relative, file in found if _matches(relative.split("/"), pattern)}
    return Listing(base, files, info.type == FileType.Directory)


def real_location(location: str) -> str:
    """Equal for all the links to one file."""
    return location if "://" in location else os.path.realpath(location)


def _in_bucket(root: Folder, pattern: list[str]) -> Iterator[tuple[str, File]]:
    selector = FileSelector(root.path(), True, recursive=len(pattern) > 1 or pattern == ["**"])
    for each in root.filesystem.get_file_info(selector):
        if each.is_file:
            yield each.path[len(root.path()) :].lstrip("/"), File(each.size, each.mtime_ns)


def _on_disk(root: Path, pattern: list[str]) -> Iterator[tuple[str, File]]:
    """Arrow's own listing goes round loops of links, and fails on any name that is not UTF-8."""
    any_depth, hidden_too = "**" in pattern, any(part.startswith(".") for part in pattern)
    seen = set(root.resolve().parents)  # a link that leads upwards is a loop too
    waiting = deque([(root, "")] if root.is_dir() else [])
    while waiting:
        folder, prefix = waiting.popleft()
        if any_depth and folder.resolve() in seen:
            continue
        seen.add(folder.resolve())
        for path in sorted(folder.iterdir()):
            relative = prefix + path.name
            if path.is_file():
                status = path.stat()
                yield relative, File(status.st_size, status.st_mtime_ns)
            elif not path.exists():
                yield relative, File(None, None)
            elif (
                path.is_dir()
                and (hidden_too or not path.name.startswith("."))
                and (any_depth or relative.count("/") + 1 < len(pattern))
            ):
                # Links go last, so that a folder is listed under its own name where it has one.
                (waiting.append if path.is_symlink() else waiting.appendleft)((path, f"{relative}/"))


def _matches(parts: list[str], pattern: list[str]) -> bool:
    """As a shell would: `**` spans folders, and wildcards pass over hidden names."""
    if not parts or not pattern:
        return not parts and pattern in ([], ["**"])
    visible = not parts[0].startswith(".") or pattern[0].startswith(".")
    if pattern[0] == "**":
        return _matches(parts, pattern[1:]) or (visible and _matches(parts[1:], pattern))
    return visible and fnmatchcase(parts[0], pattern[0]) and _matches(parts[1:], pattern[1:])
