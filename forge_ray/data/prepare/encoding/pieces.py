"""Encoding each distinct piece of text once, with `tokenizers`, and looking it up from then on.

A text may be cut wherever its ids are those of the two sides in a row. For the kinds of tokenizer here,
the two bytes around a place are enough to tell.
"""

import string
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import chain, pairwise
from typing import Any

import numpy as np
import pyarrow as pa

Encoded = tuple[np.ndarray, np.ndarray]  # all ids in a row, and how many each text has

SPACE_MARK = "▁"
CACHE_BYTES = 96 * 2**20
ENTRY_OVERHEAD = 130
VISIBLE = string.ascii_letters + string.digits + string.punctuation
# These change a word in the same way wherever it stands.
LOCAL_NORMALIZERS = {
    "NFC",
    "NFD",
    "NFKC",
    "NFKD",
    "Lowercase",
    "StripAccents",
    "Precompiled",
    "BertNormalizer",
}
_MARK_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE_MARK}
_PREPEND_MARK = {"type": "Prepend", "prepend": SPACE_MARK}


@dataclass(frozen=True)
class Cuts:
    allowed: np.ndarray  # bool [256, 256]: between this byte and that one
    begin: Callable[[str], str] = str  # gives a text the prefix that its pieces do not get
    # Pieces go straight to the model, which is quicker but finds no added words.
    is_bare: bool = False


def cuts_of(spec: dict[str, Any], words: list[str], is_byte_level: bool) -> Cuts | None:
    """`words` are the added tokens that are found in text."""
    allowed = np.zeros((256, 256), bool)
    splitters = steps(spec, "pre_tokenizer")
    if is_byte_level:
        # Each of the known rules ends a word here, and looks ahead only from white space.
        _allow(allowed, VISIBLE, " ")
        for run in (string.ascii_letters, string.digits):
            _allow(allowed, run, set(VISIBLE + "\t\r\n") - set(run))
        _allow(allowed, string.punctuation, string.digits)
    elif bare := _sentence_piece_bpe(spec):
        return bare
    elif splitters and _splits_at_spaces(splitters):
        if any(step["type"] not in LOCAL_NORMALIZERS for step in steps(spec, "normalizer")):
            return None
        if any(" " in word for word in words):  # the normalizer lets it match other spellings
            return None
        _allow(allowed, VISIBLE, " ")
    else:
        return None
    for word in words:
        _forbid(allowed, pairwise(word))
    return Cuts(allowed)


def steps(spec: dict[str, Any], stage: str) -> list[dict[str, Any]]:
    """Those of the normalizer or the pre-tokenizer."""
    step = spec.get(stage)
    return step.get("normalizers", step.get("pretokenizers", [step])) if step else []


def _splits_at_spaces(splitters: list[dict[str, Any]]) -> bool:
    match splitters:
        case [{"type": "WhitespaceSplit" | "Whitespace" | "BertPreTokenizer"}]:
            return True
        case [{"type": "WhitespaceSplit"}, {"type": "Metaspace"} as marker]:
            return marker.get("prepend_scheme") != "first"
        case [{"type": "Metaspace"} as marker]:
            return marker.get("split", True)
    return False


def _sentence_piece_bpe(spec: dict[str, Any]) -> Cuts | None:
    """Llama 2's and Mistral's kind splits nothing, but never joins two characters that no merge has."""
    model, normalizers, splitters = spec["model"], steps(spec, "normalizer"), steps(spec, "pre_tokenizer")
    options = ("continuing_subword_prefix", "end_of_word_suffix", "ignore_merges")
    if "merges" not in model or not model.get("byte_fallback") or any(map(model.get, options)):
        return None
    merges = [merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"]]
    stand_ins = [f"<0x{byte:02X}>" for byte in range(256)]
    if not model["vocab"].keys() >= set(stand_ins) or not set(stand_ins).isdisjoint(chain(*merges)):
        return None
    begin: Callable[[str], str]
    match normalizers, splitters:
        case _, [] if normalizers in ([_MARK_SPACES], [_PREPEND_MARK, _MARK_SPACES]):
            begin = _with_space if len(normalizers) == 2 else str
        case [], [{"type": "Metaspace", "split": False} as marker] if marker["replacement"] == SPACE_MARK:
            begin = str if marker.get("prepend_scheme") == "never" else _with_one_space
        case _:
            return None
    allowed = np.ones((256, 256), bool)
    allowed[:, 0x80:0xC0] = False  # inside a character
    _forbid(allowed, {(left[-1], right[0]) for left, right in merges})
    return Cuts(allowed, begin, is_bare=True)


def _with_space(text: str) -> str:
    return text and f" {text}"


def _with_one_space(text: str) -> str:
    return text if text.startswith((" ", SPACE_MARK)) else _with_space(text)


def _allow(allowed: np.ndarray, firsts: Iterable[str], seconds: Iterable[str]) -> None:
    allowed[np.ix_(list(map(ord, firsts)), list(map(ord, seconds)))] = True


def _forbid(allowed: np.ndarray, pairs: Iterable[tuple[str, str]]) -> None:
    def spellings(character: str) -> str:
        return f" {SPACE_MARK}" if character in (" ", SPACE_MARK) else character

    for left, right in pairs:
        for before in spellings(left):
            for after in spellings(right):
                allowed[before.encode()[-1], after.encode()[0]] = False


class PieceEncoder:
    def __init__(self, cuts: Cuts, encode_pieces: Callable[[list[str]], Encoded]) -> None:
        self._allowed, self._begin, self._encode_pieces = cuts.allowed, cuts.begin, encode_pieces
        self._known: dict[bytes, bytes] = {}  # a piece's ids, as uint32
        self._room = CACHE_BYTES

    def encode(self, texts: list[str]) -> Encoded:
        encoded = [self._begin(text).encode() for text in texts]
        edges = np.cumsum([0, *map(len, encoded)])
        data = np.frombuffer(b"".join(encoded), np.uint8)
        is_cut = np.ones(len(data) + 1, bool)
        is_cut[1:-1] = self._allowed.ravel()[data[:-1].astype(np.uint16) << 8 | data[1:]]
        is_cut[edges] = True
        cuts = np.flatnonzero(is_cut)
        buffers = [None, pa.py_buffer(cuts), pa.py_buffer(data)]
        pieces = pa.Array.from_buffers(pa.large_binary(), len(cuts) - 1, buffers).dictionary_encode()
        distinct = self._ids_of(pieces.dictionary.to_pylist())
        # Each piece's ids are gathered from those of the distinct pieces, laid in a row.
        sizes = np.fromiter(map(len, distinct), np.int64, len(distinct)) // 4
        which = np.frombuffer(pieces.indices.buffers()[1] or b"", np.int32, len(pieces))
        lengths = sizes[which]
        starts = np.concatenate([[0], np.cumsum(lengths)])
        places = np.repeat((np.cumsum(sizes) - sizes)[which] - starts[:-1], lengths) + np.arange(starts[-1])
        ids = np.frombuffer(b"".join(distinct), np.uint32)[places]
        return ids, np.diff(starts[np.searchsorted(cuts, edges)])

    def _ids_of(self, pieces: list[bytes]) -> list[bytes]:
        if self._room < 0:
            self._known, self._room = {}, CACHE_BYTES
        new = [piece for piece in pieces if piece not in self._known]
        ids, lengths = self._encode_pieces([piece.decode() for piece in new])
        data, stops = ids.tobytes(), (4 * np.cumsum(lengths)).tolist()
        self._known.update(zip(new, (data[a:b] for a, b in pairwise([0, *stops])), strict=True))
        self._room -= len(data) + sum(map(len, new)) + ENTRY_OVERHEAD * len(new)
        return list(map(self._known.__getitem__, pieces))
