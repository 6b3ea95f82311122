"""Where a Hugging Face model's files are. An origin is a folder, or a Hub name with or without @REVISION."""

import contextlib
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import orjson
from safetensors import SafetensorError, safe_open

from forge_ray.errors import BadInput
from forge_ray.storage import absolute

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
TOKENIZER_FILE = "tokenizer.json"
# What describes a model beside its weights and vocabulary.
SETTINGS_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
)
LFS_POINTER = b"version https://git-lfs"


class StoredTensor(NamedTuple):
    file: str
    shape: tuple[int, ...]
    dtype: str


def is_folder(origin: str) -> bool:
    return Path(absolute(origin)).is_dir()


def pinned(origin: str) -> str:
    """A spelling that means the same files on every node, now and later."""
    return (
        absolute(origin) if is_folder(origin) else f"{_repository(origin)[0]}@{metadata_folder(origin).name}"
    )


def metadata_folder(origin: str) -> Path:
    """A local folder with the model's settings, tokenizer and index. It may lack the weights."""
    return Path(absolute(origin)) if is_folder(origin) else _snapshot(origin)


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = orjson.loads(path.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise damaged(path, error) from None
    if not isinstance(value, dict):
        raise damaged(path, "it is not a JSON object")
    return value


def read_settings(origin: str) -> dict[str, Any]:
    """By file name: a JSON file's value, or a template's text."""
    folder = metadata_folder(origin)
    paths = [path for pattern in SETTINGS_FILES for path in sorted(folder.glob(pattern)) if path.is_file()]
    return {
        str(path.relative_to(folder)): read_json(path) if path.suffix == ".json" else _read_text(path)
        for path in paths
    }


def weight_names(origin: str) -> list[str]:
    if _local_file(origin, SINGLE_FILE):
        return [SINGLE_FILE]
    index = _local_file(origin, INDEX_FILE) or metadata_folder(origin) / INDEX_FILE
    if not index.is_file():
        return [SINGLE_FILE]
    files = read_json(index).get("weight_map")
    if not isinstance(files, dict) or not all(isinstance(name, str) for name in files.values()):
        raise damaged(index, "it has no weight_map")
    return sorted(set(files.values()))


def fetch(origin: str, name: str) -> Path:
    """A file of weights, downloaded if need be."""
    if path := _local_file(origin, name):
        return path
    if is_folder(origin):
        raise BadInput(f"model.init_from: {origin} has no {name}. Only safetensors weights are read.")
    from huggingface_hub import hf_hub_download

    repository, revision = _repository(origin)
    with _explaining_hub_errors(origin, name):
        return Path(hf_hub_download(repository, name, revision=revision))


def stored_tensors(origin: str) -> dict[str, StoredTensor]:
    """Reads only the files' headers, so nothing large is downloaded."""
    tensors: dict[str, StoredTensor] = {}
    for file in weight_names(origin):
        is_here = is_folder(origin) or _local_file(origin, file)
        tensors |= _local_header(fetch(origin, file), file) if is_here else _hub_header(origin, file)
    return tensors


def damaged(path: Path, cause: object) -> BadInput:
    with path.open("rb") as file:
        if file.read(len(LFS_POINTER)) == LFS_POINTER:
            return BadInput(
                f"model.init_from: {path} is a Git LFS pointer. Run `git lfs pull` in its folder."
            )
    return BadInput(f"model.init_from: {path} is damaged ({cause}). Fetch it again.")


def _read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8")
    except UnicodeDecodeError as error:
        raise damaged(path, error) from None


def _local_header(path: Path, file: str) -> dict[str, StoredTensor]:
    try:
        with safe_open(path, "np") as opened:
            slices = {name: opened.get_slice(name) for name in opened.keys()}  # noqa: SIM118 - not a dict
            return {
                name: StoredTensor(file, tuple(each.get_shape()), each.get_dtype())
                for name, each in slices.items()
            }
    except SafetensorError as error:
        raise damaged(path, error) from None


def _hub_header(origin: str, file: str) -> dict[str, StoredTensor]:
    from huggingface_hub import HfApi

    repository, revision = _repository(origin)
    with _explaining_hub_errors(origin, file):
        header = HfApi().parse_safetensors_file_metadata(repository, file, revision=revision)
    return {name: StoredTensor(file, tuple(each.shape), each.dtype) for name, each in header.tensors.items()}


def _local_file(origin: str, name: str) -> Path | None:
    """Every rank asks, and none should wait on the network for a file that it has."""
    if is_folder(origin):
        path = Path(absolute(origin), name)
        return path if path.is_file() else None
    from huggingface_hub import try_to_load_from_cache

    repository, revision = _repository(origin)
    with _explaining_hub_errors(origin, name):
        cached = try_to_load_from_cache(repository, name, revision=revision)
    return Path(cached) if isinstance(cached, str) else None


@cache
def _snapshot(origin: str) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    repository, revision = _repository(origin)
    wanted = [*SETTINGS_FILES, TOKENIZER_FILE, INDEX_FILE]
    with _explaining_hub_errors(origin, "config.json"), disable_progress_bars():
        return Path(snapshot_download(repository, revision=revision, allow_patterns=wanted))


def _repository(origin: str) -> tuple[str, str | None]:
    name, _, revision = origin.partition("@")
    return name, revision or None


@contextlib.contextmanager
def _explaining_hub_errors(origin: str, name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the client's errors share no base, and differ between its versions
        raise BadInput(
            f"model.init_from: {origin} is not a folder or a run, and the Hub did not give its {name} "
            f"({type(error).__name__}). Check the name, the network and HF_TOKEN."
        ) from None
