"""Tells a corpus that uses special tokens as structure from one that only mentions them."""

import re
from collections import Counter
from collections.abc import Iterable

from forge_ray.errors import BadInput

USUAL_SEPARATOR = "<|endoftext|>"  # corpora use it whatever their tokenizer
QUOTES = "\"'`"
REPEATS = 3
MANY_DOCUMENTS, NOTABLE_SHARE = 8, 0.05


class Markers:
    def __init__(self, spellings: Iterable[str]) -> None:
        words = sorted({USUAL_SEPARATOR, *filter(str.strip, spellings)}, key=len, reverse=True)
        self._find = re.compile("|".join(map(re.escape, words))).finditer

    def refuse_structure(self, documents: list[tuple[str, str]], are_files: bool) -> None:
        """`documents` are texts with their locations: a sample of one file's, or many text files."""
        marked = [(place, text, found) for place, text in documents if (found := self._structural(text))]
        share = len(marked) / max(1, len(documents))
        if are_files and marked:  # one large file may be the whole corpus
            share = max(share, sum(len(each[1]) for each in marked) / sum(len(each[1]) for each in documents))
        if share > 0.5 or (len(marked) >= MANY_DOCUMENTS and share >= NOTABLE_SHARE):
            marker = Counter(found for _, _, found in marked).most_common(1)[0][0]
            place = next(place for place, _, found in marked if found == marker)
            raise BadInput(
                f"{place} uses {marker} as a marker. Say what it means:\n"
                f"  --separator '{marker}' cuts the text into documents there\n"
                "  --special-tokens keep encodes the tokenizer's special tokens as such, as chats need\n"
                "  --special-tokens text encodes their spelling as ordinary text"
            )

    def _structural(self, text: str) -> str | None:
        """A marker that begins a line, ends one without a space before it, or keeps coming."""
        unquoted = 0
        for found in self._find(text):
            start, stop = found.span()
            before, after = text[start - 1 : start] or "\n", text[stop : stop + 1] or "\n"
            if before in QUOTES and after in QUOTES:
                continue
            unquoted += 1
            begins_line, ends_line = before == "\n" and after != " ", after in "\r\n" and before != " "
            is_at_edge = start == 0 or (len(text) - stop < 3 and not text[stop:].strip())
            if begins_line or ends_line or is_at_edge or unquoted >= REPEATS:
                return found[0]
        return None
