"""From texts to the ids that `tokenizers` gives them, with the configured markers around each."""

from collections.abc import Sequence
from itertools import chain

import numpy as np
import orjson
from tokenizers import Tokenizer

from forge_ray.data.prepare.fast import FastEncoder, segments, steps_of

REFERENCE_BATCH = 256  # `tokenizers` holds about 100 bytes for each token of a batch

Words = tuple[str, ...]
Encoded = tuple[np.ndarray, np.ndarray]  # all ids in a row, and how many each text has


def flatten(rows: Sequence[Sequence[int]]) -> Encoded:
    lengths = np.fromiter(map(len, rows), np.int64, len(rows))
    return np.fromiter(chain.from_iterable(rows), np.uint32, lengths.sum()), lengths


class Encoder:
    def __init__(self, tokenizer_json: bytes, bos: int | None, eos: int | None, avoid: Words | None) -> None:
        """tokie does the work where it can, except on the words in `avoid`. With None, it does none."""
        spec = orjson.loads(tokenizer_json) | {"truncation": None, "padding": None}
        if "dropout" in spec["model"]:
            spec["model"]["dropout"] = None
        for added in spec.get("added_tokens") or []:
            added["special"] |= added["id"] in (bos, eos)
        self._reference = Tokenizer.from_buffer(orjson.dumps(spec))
        self._reference.encode_special_tokens = True  # a marker's spelling in a document is text
        steps = steps_of(spec)
        self._fast = FastEncoder(spec, steps, avoid) if steps and avoid is not None else None
        self._bos, self._eos = bos, eos

    def words_to_avoid(self) -> Words | None:
        return self._fast.words_to_avoid(self._reference) if self._fast else None

    def encode(self, texts: list[str]) -> Encoded:
        ids, lengths = self._mixed(texts, self._fast) if self._fast and texts else self._by_reference(texts)
        if self._bos is not None:
            ids, lengths = np.insert(ids, np.cumsum(lengths) - lengths, self._bos), lengths + 1
        if self._eos is not None:
            ids, lengths = np.insert(ids, np.cumsum(lengths), self._eos), lengths + 1
        return ids, lengths

    def _by_reference(self, texts: list[str]) -> Encoded:
        parts = [flatten([])]
        for start in range(0, len(texts), REFERENCE_BATCH):
            batch = texts[start : start + REFERENCE_BATCH]
            encodings = self._reference.encode_batch_fast(batch, add_special_tokens=False)
            parts.append(flatten([each.ids for each in encodings]))
        ids, lengths = zip(*parts, strict=True)
        return np.concatenate(ids), np.concatenate(lengths)

    def _mixed(self, texts: list[str], fast: FastEncoder) -> Encoded:
        parts: list[str] = []
        firsts = []
        for text in texts:
            firsts.append(len(parts))
            parts.extend(segments(text))
        hard = [index for index, part in enumerate(parts) if not fast.can_encode(part)]
        hard_ids, hard_lengths = self._by_reference([parts[index] for index in hard])
        for index in hard:
            parts[index] = ""
        ids, lengths = fast.encode(parts)
        lengths = lengths.astype(np.int64)
        if hard:
            easy_runs = np.split(ids, np.cumsum(lengths)[hard])
            hard_runs = np.split(hard_ids, np.cumsum(hard_lengths))
            ids = np.concatenate(list(chain.from_iterable(zip(easy_runs, hard_runs, strict=True))))
            lengths[hard] = hard_lengths
        return ids, np.add.reduceat(lengths, firsts)
