"""DCLM's tokenized shards: tar files of sequences of ids, listed in a manifest."""

import codecs
import io
import shlex
import tarfile
import zlib
from collections.abc import Iterator
from itertools import islice

import numpy as np
import orjson
from tokenizers import Tokenizer

from forge_ray.data.prepare.inputs.listing import File, list_files
from forge_ray.data.prepare.inputs.source import MAX_DOCUMENT_BYTES, TOO_LONG, Record, Source
from forge_ray.data.vocabulary import TokenizerInfo
from forge_ray.errors import BadInput
from forge_ray.storage import Folder

MANIFEST = "manifest.jsonl"
EOS = 0  # whatever the tokenizer
NEOX_PADDING = 50256  # also a real token, which never comes twice in a row or right after an end
LLAMA_PADDING = 128258
SEARCHED_SEQUENCES = 4096


def shards(files: dict[str, File]) -> list[Source]:
    """What the manifests among these files list."""
    found = []
    for location in files:
        parent, name = location.rsplit("/", 1)
        if name != MANIFEST:
            continue
        data = Folder(parent).read(name).removeprefix(codecs.BOM_UTF8)
        if b'"num_sequences"' not in data.lstrip().partition(b"\n")[0]:
            continue
        beside = files if len(files) > 1 else list_files(parent).files
        for number, line in enumerate(data.splitlines(), 1):
            if not line.strip():
                continue
            try:
                entry = orjson.loads(line)
                shard, sequences = f"{parent}/{entry['shard']}.tar", int(entry["num_sequences"])
            except (ValueError, KeyError, TypeError):
                raise BadInput(f"{location}, line {number}: needs shard and num_sequences.") from None
            if (file := beside.get(shard)) is None or file.size is None:
                raise BadInput(f"{location}, line {number}: {shard} is missing. Fetch it, or drop the line.")
            found.append(Source(shard, file.size, file.modified, "dclm", sequences=sequences))
    return found


def members(file: io.BufferedReader, source: Source, _: object = None) -> Iterator[list[Record]]:
    count = 0
    try:
        with tarfile.open(fileobj=file, mode="r:") as archive:
            for member in archive:
                if member.isfile() and (content := archive.extractfile(member)):
                    yield [content.read() if member.size <= MAX_DOCUMENT_BYTES else TOO_LONG]
                    count += 1
    except tarfile.TarError as error:
        raise OSError(error) from None
    if count != source.sequences:
        yield [f"the file has {count:,} sequences, and its manifest says {source.sequences:,}"]


def sequence_ids(record: bytes, vocab_size: int) -> np.ndarray:
    """One sequence, less the padding at its end. A bad one raises ValueError."""
    try:
        if record.startswith(b"\x1f\x8b"):
            inflater = zlib.decompressobj(zlib.MAX_WBITS | 16)
            record = inflater.decompress(record, MAX_DOCUMENT_BYTES)
            if not inflater.eof:
                raise ValueError("it is cut short, or too long")
        ids = np.array(orjson.loads(record))
    except (zlib.error, ValueError) as error:
        raise ValueError(f"not a gzipped JSON array ({error})") from None
    if ids.ndim != 1 or ids.dtype.kind != "i":
        raise ValueError("not an array of token ids")
    if (last := ids[-1]) in (NEOX_PADDING, LLAMA_PADDING):
        end = int(np.flatnonzero(ids != last).max(initial=-1)) + 1
        if last >= vocab_size or len(ids) - end > 1 or end == 0 or ids[end - 1] == EOS:
            ids = ids[:end]
    if len(outside := ids[(ids < 0) | (ids >= vocab_size)]):
        raise ValueError(
            f"id {outside[0]} is outside the vocabulary of {vocab_size:,}; "
            "give the --tokenizer that made the shards"
        )
    return ids


def check_end_token(sources: list[Source], tokenizer: TokenizerInfo, skip_bad: bool) -> None:
    """A model would never learn to stop at a token that its data lacks."""
    searched = 0
    for ids in islice(_sequences(sources, tokenizer.vocab_size), SEARCHED_SEQUENCES):
        if ids is None and not skip_bad:
            return  # the first pass stops there, and says why
        if ids is not None and (tokenizer.eos is None or tokenizer.eos in ids):
            return
        searched += ids is not None
    if searched:
        spell = Tokenizer.from_buffer(tokenizer.read_json()).id_to_token
        raise BadInput(
            f"The end token {spell(tokenizer.eos or 0)} ({tokenizer.eos}) is in none of the shards' first "
            f"{searched:,} sequences. DCLM ends documents with id {EOS} whatever the tokenizer: give "
            f"--eos {shlex.quote(spell(EOS) or '')} for that, or --eos '' for no end token."
        )


def _sequences(sources: list[Source], vocab_size: int) -> Iterator[np.ndarray | None]:
    """None stands for a fault."""
    for source in sources:
        try:
            with source.open() as file:
                for (record,) in members(file, source):
                    yield sequence_ids(record, vocab_size) if isinstance(record, bytes) else None
        except (OSError, ValueError):
            yield None
