"""The corpus that needs no download: the top-level modules of Python's standard library, as bytes."""

import sys
import sysconfig
from functools import cache
from pathlib import Path

import numpy as np
import xxhash

from forge_ray.data.dataset import Dataset
from forge_ray.data.shard import Span, span_of
from forge_ray.data.vocabulary import BYTES_EOS, bytes_tokenizer

NAME = "python-stdlib"
HELD_OUT = ("bisect", "fnmatch", "glob", "queue", "sched", "shelve")  # about 35 kB


class MemorySplit:
    def __init__(self, texts: list[bytes]) -> None:
        tokens = np.frombuffer(b"\0".join([*texts, b""]), np.uint8).astype(np.uint16)
        self._span = span_of(tokens, np.array([len(text) + 1 for text in texts]))
        tokens[self._span.ends] = BYTES_EOS
        self.tokens, self.documents = len(tokens), len(texts)
        self.sequences: list[list[int]] | None = None

    def read(self, start: int, stop: int) -> Span:
        return self._span.cut(start, stop)


@cache
def builtin_corpus() -> Dataset:
    # Going by the official names leaves out what an installation adds, such as sitecustomize.py.
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    texts = {file.stem: file.read_bytes() for file in files if file.stem in sys.stdlib_module_names}
    return Dataset(
        name=NAME,
        fingerprint=xxhash.xxh3_64_hexdigest(b"\0".join(texts.values())),
        tokenizer=bytes_tokenizer(),
        train=MemorySplit([text for name, text in texts.items() if name not in HELD_OUT]),
        held_out=MemorySplit([texts[name] for name in HELD_OUT]),
    )
