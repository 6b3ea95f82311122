"""What a dataset's ids mean."""

from collections.abc import Callable
from dataclasses import dataclass, field

import orjson
import xxhash

BYTES = "bytes"
BYTES_EOS = 256


@dataclass(frozen=True)
class TokenizerInfo:
    name: str
    fingerprint: str  # see vocabulary_fingerprint
    vocab_size: int
    bos: int | None
    eos: int | None
    read_json: Callable[[], bytes] = field(compare=False, repr=False)  # the bytes of tokenizer.json


def vocabulary_fingerprint(tokenizer_json: bytes) -> str:
    """Equal for tokenizers that give each id the same meaning, however their files were saved."""
    spec = orjson.loads(tokenizer_json)
    vocab = spec["model"]["vocab"]
    # Unigram models list [piece, score] in the order of the ids.
    ids = vocab if isinstance(vocab, dict) else {piece: index for index, (piece, _) in enumerate(vocab)}
    ids |= {added["content"]: added["id"] for added in spec.get("added_tokens") or []}
    return xxhash.xxh3_64_hexdigest(orjson.dumps(ids, option=orjson.OPT_SORT_KEYS))


def bytes_tokenizer() -> TokenizerInfo:
    """Each UTF-8 byte is its own id, and one more id ends a document."""
    return TokenizerInfo(
        BYTES, vocabulary_fingerprint(_bytes_json()), BYTES_EOS + 1, None, BYTES_EOS, _bytes_json
    )


def _bytes_json() -> bytes:
    # The byte-level convention spells the bytes that do not print with the letters from U+0100 on.
    hidden = [*range(33), *range(127, 161), 173]
    vocab = {chr(256 + hidden.index(byte) if byte in hidden else byte): byte for byte in range(256)}
    level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    return orjson.dumps(
        {
            "version": "1.0",
            "added_tokens": [{"id": BYTES_EOS, "content": "<|endoftext|>", "special": True, **flags}],
            "pre_tokenizer": level,
            "decoder": level,
            "model": {"type": "BPE", "vocab": vocab, "merges": []},
        }
    )
