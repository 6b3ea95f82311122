"""Encoding with tokie, tens of times faster than `tokenizers`, only where it gives the same ids.

tokie splits text with hand-written rules that differ from the regular expressions in a few places, and
cuts long texts at arbitrary spaces. So it gets only short segments of known kinds of tokenizer, free
of what fuzzing has shown to differ. The tests repeat that fuzzing against the pinned version.
"""

import re
import unicodedata
from collections.abc import Callable, Iterator
from functools import cache
from itertools import chain
from typing import Any

import numpy as np
import orjson
import tokie
from tokenizers import Tokenizer, pre_tokenizers

from forge_ray.data.prepare.encoding.pieces import steps as steps_in

SEGMENT_CHARACTERS = 2400  # under tokie's 10,000 bytes, even at four bytes each
LONG_TOKEN_BYTES = 256  # from here on tokie miscounts a token's length
LLAMA_3_RULE = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
QWEN_RULE = LLAMA_3_RULE.replace(r"\p{N}{1,3}", r"\p{N}")
# A tab before a character from outside ASCII, a line of only blanks, or a space from outside ASCII.
_ODD_BLANKS = r"[^\S ](?:(?<=\t)[^\s!-~]|(?<=[\r\n])[^\S\r\n]+[\r\n]|(?<![\t\r\n]))"
_BLANK_LINE = r"[\r\n][ \t]+[\r\n]"  # the only one of these in ASCII, and much quicker to search for
# Under those two rules a tab before punctuation is a piece of its own, which tokie must be handed apart.
_LONE_TAB = re.compile(r"(\t)(?=[!-/:-@\[-`{-~])")
UNIGRAM = ("Precompiled", "WhitespaceSplit", "Metaspace")  # T5's steps; tokie gets only its ASCII
# By the steps of the pre-tokenizer: what tokie splits differently, beside untrusted characters.
HARD_SPOTS = {
    ("ByteLevel",): r"\t'",
    ("Digits", "ByteLevel"): r"\t'",
    (LLAMA_3_RULE, "bytes"): _ODD_BLANKS,
    (QWEN_RULE, "bytes"): _ODD_BLANKS,
    UNIGRAM: r"\A\s+\Z",
}
TRUSTED_CATEGORIES = ("L", "M", "Nd", "No", "P", "S", "Zs", "Cf")
PLAIN_ASCII = bytes([*b"\t\n\r", *range(32, 127)])
# All these rules end a piece between a visible character and a space, whatever is around them.
_LAST_CUT = re.compile(r"(?s:.*)[!-~](?= )")
_NEXT_CUT = re.compile(r"[!-~](?= )")


def steps_of(spec: dict[str, Any]) -> tuple[str, ...] | None:
    """A tokenizer's key in HARD_SPOTS, or None if it is of another kind."""
    model = spec["model"]
    every_step = [*steps_in(spec, "normalizer"), *steps_in(spec, "pre_tokenizer")]
    if isinstance(model["vocab"], list) and tuple(step["type"] for step in every_step) == UNIGRAM:
        return UNIGRAM if every_step[-1].get("prepend_scheme", "always") == "always" else None
    options = ("dropout", "continuing_subword_prefix", "end_of_word_suffix", "byte_fallback", "unk_token")
    if steps_in(spec, "normalizer") not in ([], [{"type": "NFC"}]):
        return None
    if "merges" not in model or any(map(model.get, options)):
        return None
    steps = []
    for step in steps_in(spec, "pre_tokenizer"):
        match step:
            case {"type": "ByteLevel", "add_prefix_space": False}:
                steps.append("ByteLevel" if step.get("use_regex", True) else "bytes")
            case {"type": "Digits", "individual_digits": True}:
                steps.append("Digits")
            case {"type": "Split", "pattern": {"Regex": rule}, "behavior": "Isolated", "invert": False}:
                steps.append(rule)
            case _:
                return None
    return tuple(steps) if tuple(steps) in HARD_SPOTS else None


def segments(text: str) -> Iterator[str]:
    """Parts whose ids, joined, are the text's. A part is longer than the limit only if it has no cut."""
    start = 0
    while len(text) - start > SEGMENT_CHARACTERS:
        limit = start + SEGMENT_CHARACTERS
        cut = _LAST_CUT.match(text, start, limit) or _NEXT_CUT.search(text, limit - 1)
        if cut is None:
            break
        yield text[start : cut.end()]
        start = cut.end()
    yield text[start:]


def finder(words: list[str]) -> Callable[[str], object]:
    return re.compile("|".join(map(re.escape, words))).search if words else lambda _: None


class FastEncoder:
    def __init__(
        self,
        spec: dict[str, Any],
        steps: tuple[str, ...],
        added: list[dict[str, Any]],
        avoid: tuple[str, ...],
    ) -> None:
        """`added` are the added tokens that are found in text."""
        # NeoX's runs of spaces are in most lines of code, so tokie must find those itself.
        runs = [word for word in added if not word["content"].strip(" ")]
        self._is_unigram = steps == UNIGRAM
        normalizer = spec["normalizer"] if self._is_unigram else None  # else it gets only composed text
        described = orjson.dumps(spec | {"added_tokens": runs, "normalizer": normalizer})
        self._tokie = tokie.Tokenizer.json(described.decode())
        self._tokie.threads(1)  # the pool already fills the cores
        self._hard_spot = re.compile(HARD_SPOTS[steps]).search
        words = [*avoid, *(word["content"] for word in added if word not in runs)]
        self._hard_word, self._hard_ascii_word = finder(words), finder(list(filter(str.isascii, words)))
        self._parts_at_tabs = HARD_SPOTS[steps] == _ODD_BLANKS
        self._hard_ascii_spot = re.compile(_BLANK_LINE).search if self._parts_at_tabs else self._hard_spot
        self._composes = bool(steps_in(spec, "normalizer"))
        self._lacking = set(pre_tokenizers.ByteLevel.alphabet()) - dict(spec["model"]["vocab"]).keys()
        self._spell = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False).pre_tokenize_str
        self._trusts = cache(self._is_trusted)

    @staticmethod
    def takes(added: list[dict[str, Any]]) -> bool:
        """Whether no segment can end inside an added word."""
        return not any(_NEXT_CUT.search(word["content"]) for word in added)

    def can_encode(self, segment: str) -> bool:
        data = segment.encode()
        unusual = data.translate(None, PLAIN_ASCII)
        return (
            len(data) <= 4 * SEGMENT_CHARACTERS
            and not (unusual and self._is_unigram)
            and (not unusual or all(map(self._trusts, set(unusual.decode()))))
            and not (unusual and self._composes and not unicodedata.is_normalized("NFC", segment))
            and not (self._hard_spot if unusual else self._hard_ascii_spot)(segment)
            and not (self._hard_word if unusual else self._hard_ascii_word)(segment)
        )

    def encode(self, texts: list[str]) -> tuple[np.ndarray, np.ndarray]:
        if self._parts_at_tabs and texts:
            parts = [_LONE_TAB.split(text) if "\t" in text else [text] for text in texts]
            ids, ends = self._tokie.batch(list(chain(*parts)))
            ends = ends[np.cumsum(list(map(len, parts))) - 1]
        else:
            ids, ends = self._tokie.batch(texts)
        return ids, np.diff(ends.astype(np.int64), prepend=0)

    def words_to_avoid(self, reference: Tokenizer) -> tuple[str, ...] | None:
        """Try every token's own text. None: tokie differs in a way that avoiding words does not cure."""
        spelled = "".join(piece for piece, _ in self._spell(PLAIN_ASCII.decode()))
        if not self._is_unigram and self._lacking.intersection(spelled):
            return None  # tokie refuses such a byte, and ASCII is not checked for one
        words = reference.decode_batch([[index] for index in range(reference.get_vocab_size())])
        words = list(filter(self.can_encode, [*words, PLAIN_ASCII.decode()]))
        flat, lengths = self.encode(words)
        ids, stops = flat.tolist(), np.cumsum(lengths).tolist()
        expected = reference.encode_batch_fast(words, add_special_tokens=False)
        avoid = []
        for word, wanted, start, stop in zip(words, expected, [0, *stops], stops, strict=False):
            if len(word.encode()) >= LONG_TOKEN_BYTES:
                avoid.append(word)
            elif ids[start:stop] != wanted.ids:
                # Some vocabularies have words that no merges reach, which only one of the two looks up.
                is_looked_up = 1 in (len(wanted), stop - start)
                if not (is_looked_up and len(reference.pre_tokenizer.pre_tokenize_str(word)) == 1):
                    return None
                avoid.append(word)
        return tuple(avoid)

    def _is_trusted(self, character: str) -> bool:
        # The libraries know different editions of Unicode, so newer letters, marks and digits are out.
        is_known = unicodedata.ucd_3_2_0.category(character).startswith(TRUSTED_CATEGORIES)
        category = unicodedata.category(character)
        is_symbol = category.startswith("S")
        return (
            category.startswith(TRUSTED_CATEGORIES)
            and (is_known or is_symbol)
            and not (is_symbol and " LATIN " in unicodedata.name(character, ""))  # to tokie, Ⓐ is a letter
            and self._lacking.isdisjoint(self._spell(character)[0][0])
        )
