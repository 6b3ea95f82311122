"""A dataset's manifest.json, checked as it is read."""

from typing import Annotated, Self

import orjson
import xxhash
from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from forge_ray.errors import BadInput
from forge_ray.storage import Folder

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
TOKENIZER = "tokenizer.json"
UNFINISHED = "unfinished"  # prepare's working folder
MAX_TOKENS = 2**60

Count = Annotated[int, Field(ge=0, le=MAX_TOKENS)]
Positive = Annotated[int, Field(gt=0, le=MAX_TOKENS)]
Checksum = Annotated[str, Field(pattern=r"^[0-9a-f]{16}$")]


class _Record(BaseModel):
    model_config = ConfigDict(strict=True, frozen=True, defer_build=True)


class TokenizerEntry(_Record):
    name: str
    fingerprint: str
    vocab_size: Annotated[int, Field(gt=0, le=2**32)]
    bos: Count | None
    eos: Count | None

    @model_validator(mode="after")
    def _markers_are_tokens(self) -> Self:
        if max(self.bos or 0, self.eos or 0) >= self.vocab_size:
            raise ValueError("a marker is outside the vocabulary")
        return self


class Shards(_Record):
    """A split, with one item for each shard."""

    tokens: list[Positive]
    documents: list[Count]
    checksums: list[Checksum]
    # Imported sequences, as runs of [length, count]. Without them, the split is one long text.
    sequences: list[Annotated[list[Positive], Field(min_length=2, max_length=2)]] | None = None

    @model_validator(mode="after")
    def _adds_up(self) -> Self:
        if not len(self.tokens) == len(self.documents) == len(self.checksums):
            raise ValueError("its lists differ in length")
        if sum(self.tokens) > MAX_TOKENS:
            raise ValueError("it has too many tokens")
        if self.sequences is not None and sum(a * b for a, b in self.sequences) != sum(self.tokens):
            raise ValueError("its sequences and its shards differ in tokens")
        return self


class Splits(_Record):
    train: Shards
    held_out: Shards


class Sources(_Record):
    files: Count
    bytes: Count
    first: list[str]


class Manifest(_Record):
    format_version: int
    fingerprint: Checksum
    tokenizer: TokenizerEntry
    seed: int
    packed: bool
    skipped: Count
    splits: Splits
    sources: Sources


def contents_fingerprint(tokenizer_fingerprint: str, eos: int | None, packed: bool, splits: dict) -> str:
    return xxhash.xxh3_64_hexdigest(orjson.dumps([tokenizer_fingerprint, eos, packed, splits]))


def read_manifest(folder: Folder) -> Manifest:
    try:
        value = folder.read_json(MANIFEST)
    except orjson.JSONDecodeError:
        value = {}
    if value is None and folder.exists(UNFINISHED):
        raise BadInput(f"{folder} is unfinished. Run the same forge-ray prepare command again to finish it.")
    if value is None:
        raise BadInput(
            f"There is no dataset at {folder}. Make one with: "
            "forge-ray prepare INPUT... --output DIR --tokenizer NAME"
        )
    version = value.get("format_version") if isinstance(value, dict) else None
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise BadInput(f"{folder} was written by a newer forge-ray. Upgrade to open it.")
    if version != FORMAT_VERSION:
        raise damaged(folder, "no format_version")
    try:
        return Manifest.model_validate(value)
    except ValidationError as error:
        first = error.errors()[0]
        raise damaged(folder, f"{'.'.join(map(str, first['loc']))}: {first['msg']}") from None


def damaged(folder: Folder, cause: str) -> BadInput:
    return BadInput(
        f"{folder / MANIFEST} is damaged, or is not from forge-ray prepare ({cause}). Prepare it again."
    )
