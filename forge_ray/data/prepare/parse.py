"""From one record to its text or ids. A bad record raises ValueError, which says why."""

import gzip
import json
import zlib

import numpy as np
import orjson

DCLM_EOS = 0
DCLM_NEOX_PADDING = 50256  # also a real token, which never comes twice in a row or right after an end
DCLM_LLAMA_PADDING = 128258


def plain_text(record: bytes) -> str:
    try:
        return record.decode()
    except UnicodeDecodeError as error:
        line = record.count(b"\n", 0, error.start) + 1
        raise ValueError(f"line {line} of the text is not UTF-8; convert the file") from None


def json_text(record: bytes, text_field: str) -> str:
    try:
        value, lenient = orjson.loads(record), False
    except orjson.JSONDecodeError as error:
        try:
            # Python's own writer emits NaN and half surrogates, which do no harm in other fields.
            value, lenient = json.loads(record.decode("utf-8-sig")), True
        except (ValueError, RecursionError):
            raise ValueError(f"not one JSON object in UTF-8 ({error.msg})") from None
    if not isinstance(value, dict):
        raise ValueError("not a JSON object; each line should be one document")
    if text_field not in value:
        raise ValueError(f"no field {text_field!r} among {list(value)[:8]}; choose one with --text-field")
    if not isinstance(text := value[text_field], str):
        raise ValueError(f"{text_field!r} is {json.dumps(text)[:40]}, not a string")
    if lenient:
        text.encode()
    return text


def dclm_ids(record: bytes, vocab_size: int) -> np.ndarray:
    """One of DCLM's sequences, less the padding at its end."""
    try:
        ids = np.array(orjson.loads(gzip.decompress(record) if record[:2] == b"\x1f\x8b" else record))
    except (OSError, EOFError, zlib.error, ValueError) as error:
        raise ValueError(f"not a gzipped JSON array ({error})") from None
    if ids.ndim != 1 or ids.dtype.kind != "i":
        raise ValueError("not an array of token ids")
    if (last := ids[-1]) in (DCLM_NEOX_PADDING, DCLM_LLAMA_PADDING):
        end = int(np.flatnonzero(ids != last).max(initial=-1)) + 1
        if last >= vocab_size or len(ids) - end > 1 or end == 0 or ids[end - 1] == DCLM_EOS:
            ids = ids[:end]
    if len(outside := ids[(ids < 0) | (ids >= vocab_size)]):
        raise ValueError(
            f"id {outside[0]} is outside the vocabulary of {vocab_size:,}; "
            "give the --tokenizer that made the shards"
        )
    return ids
