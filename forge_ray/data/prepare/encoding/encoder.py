"""From texts to the ids that `tokenizers` gives them, with the configured markers around each."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain

import numpy as np
import orjson
from tokenizers import Tokenizer

from forge_ray.data.prepare.encoding.fast import UNIGRAM, FastEncoder, finder, segments, steps_of
from forge_ray.data.prepare.encoding.markers import Markers
from forge_ray.data.prepare.encoding.pieces import SPACE_MARK, Encoded, PieceEncoder, cuts_of

REFERENCE_CHARACTERS = 2**20  # `tokenizers` holds about 100 bytes for each token of a batch

Encode = Callable[[list[str]], Encoded]


@dataclass(frozen=True)
class Shortcuts:
    """The quicker ways to the same ids that may be taken."""

    pieces: bool = False
    avoid: tuple[str, ...] | None = None  # words that tokie gets wrong; None: it is not used at all


def flatten(rows: Sequence[Sequence[int]]) -> Encoded:
    lengths = np.fromiter(map(len, rows), np.int64, len(rows))
    return np.fromiter(chain.from_iterable(rows), np.uint32, lengths.sum()), lengths


class Encoder:
    def __init__(
        self,
        tokenizer_json: bytes,
        bos: int | None,
        eos: int | None,
        keep_special: bool,
        shortcuts: Shortcuts,
    ) -> None:
        """Without `keep_special`, a special token's spelling in a document is text."""
        spec = orjson.loads(tokenizer_json) | {"truncation": None, "padding": None}
        if "dropout" in spec["model"]:
            spec["model"]["dropout"] = None
        added = spec.get("added_tokens") or []
        for token in added:
            token["special"] |= token["id"] in (bos, eos)
        self._bos, self._eos, self._keep_special = bos, eos, keep_special
        self._specials = [token["content"] for token in added if token["special"]]
        if isinstance(pieces := spec["model"]["vocab"], list) and not keep_special:
            # Unigram models would find the spellings among their own pieces, so those get other names.
            for token in added:
                if token["special"] and token["id"] < len(pieces):
                    pieces[token["id"]][0] = token["content"] = f"\0 {token['id']}"
        self._reference = Tokenizer.from_buffer(orjson.dumps(spec))
        self._reference.encode_special_tokens = not keep_special
        self._exactly: Encode = partial(_by_tokenizers, self._reference)
        self._fast: FastEncoder | None = None
        words = [token for token in added if keep_special or not token["special"]]
        # Such words depend on what is around them, which a cut may take away.
        if not any(word["lstrip"] or word["rstrip"] or word["single_word"] for word in words):
            steps = steps_of(spec)
            if shortcuts.pieces:
                is_byte_level = steps not in (None, UNIGRAM) or _is_bytes(spec)
                self._use_pieces(spec, [word["content"] for word in words], is_byte_level)
            if steps and shortcuts.avoid is not None and FastEncoder.takes(words):
                self._fast = FastEncoder(spec, steps, words, shortcuts.avoid)

    @cached_property
    def markers(self) -> Markers:
        return Markers(self._specials)

    def words_to_avoid(self) -> tuple[str, ...] | None:
        return self._fast.words_to_avoid(self._reference) if self._fast else None

    def agrees_on(self, texts: list[str]) -> bool:
        """Whether the shortcuts give these texts the ids that `tokenizers` does."""
        return all(map(np.array_equal, self._unmarked(texts), _by_tokenizers(self._reference, texts)))

    def encode(self, texts: list[str]) -> Encoded:
        ids, lengths = self._unmarked(texts)
        if self._bos is not None:
            starts = np.cumsum(lengths) - lengths
            lacking = self._lacking(ids, lengths, self._bos, starts)
            ids, lengths = np.insert(ids, starts[lacking], self._bos), lengths + lacking
        if self._eos is not None:
            # Where BOS and EOS are one token, an empty document has both.
            lacking = self._lacking(ids, lengths - (self._bos is not None), self._eos, np.cumsum(lengths) - 1)
            ids, lengths = np.insert(ids, np.cumsum(lengths)[lacking], self._eos), lengths + lacking
        return ids, lengths

    def _lacking(self, ids: np.ndarray, lengths: np.ndarray, marker: int, places: np.ndarray) -> np.ndarray:
        """The documents without the marker in its place. A rendered chat often brings its own."""
        lacking = np.ones(len(lengths), bool)
        if self._keep_special:
            lacking[lengths > 0] = ids[places[lengths > 0]] != marker
        return lacking

    def _use_pieces(self, spec: dict, words: list[str], is_byte_level: bool) -> None:
        if (cuts := cuts_of(spec, words, is_byte_level)) is None:
            return
        if cuts.is_bare:
            by_pieces = PieceEncoder(cuts, partial(_by_model, self._reference)).encode
            # A word with a space may also match its spelling with a mark, so any part of it counts.
            has_word = finder([max(re.split(f"[ {SPACE_MARK}]", word), key=len) for word in words])
            self._exactly = partial(_either, lambda text: not has_word(text), by_pieces, self._exactly)
        else:
            self._exactly = PieceEncoder(cuts, self._exactly).encode

    def _unmarked(self, texts: list[str]) -> Encoded:
        if not (self._fast and texts):
            return self._exactly(texts)
        parts: list[str] = []
        firsts = []
        for text in texts:
            firsts.append(len(parts))
            parts.extend(segments(text))
        ids, lengths = _either(self._fast.can_encode, self._fast.encode, self._exactly, parts)
        return ids, np.add.reduceat(lengths, firsts)


def _is_bytes(spec: dict) -> bool:
    """A token for each byte and no merges, as in `--tokenizer bytes`."""
    match spec:
        case {"model": {"merges": []}, "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": False}}:
            return len(spec["model"]["vocab"]) == 256 and not spec.get("normalizer")
    return False


def _either(is_easy: Callable[[str], bool], quickly: Encode, slowly: Encode, texts: list[str]) -> Encoded:
    hard = [index for index, text in enumerate(texts) if not is_easy(text)]
    easy = texts.copy()
    for index in hard:
        easy[index] = ""
    ids, lengths = quickly(easy)
    lengths = lengths.astype(np.int64)
    if hard:
        hard_ids, hard_lengths = slowly([texts[index] for index in hard])
        easy_runs = np.split(ids, np.cumsum(lengths)[hard])
        hard_runs = np.split(hard_ids, np.cumsum(hard_lengths))
        ids = np.concatenate(list(chain.from_iterable(zip(easy_runs, hard_runs, strict=True))))
        lengths[hard] = hard_lengths
    return ids, lengths


def _by_tokenizers(tokenizer: Tokenizer, texts: list[str]) -> Encoded:
    parts = [flatten([])]
    for batch in _batches(texts):
        parts.append(flatten([each.ids for each in tokenizer.encode_batch_fast(batch, False, False)]))
    ids, lengths = zip(*parts, strict=True)
    return np.concatenate(ids), np.concatenate(lengths)


def _by_model(tokenizer: Tokenizer, pieces: list[str]) -> Encoded:
    tokenize = tokenizer.model.tokenize
    return flatten([[token.id for token in tokenize(piece.replace(" ", SPACE_MARK))] for piece in pieces])


def _batches(texts: list[str]) -> Iterator[list[str]]:
    start = size = 0
    for stop, text in enumerate(texts, 1):
        size += len(text) + 16
        if size >= REFERENCE_CHARACTERS or stop == len(texts):
            yield texts[start:stop]
            start, size = stop, 0
