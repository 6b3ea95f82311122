"""Reading samples through a bounded cache of blocks, and turning them into a batch."""

import threading
import time
from bisect import bisect_right
from collections import OrderedDict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate

import numpy as np

from forge_ray.config import Data
from forge_ray.data.batch import IGNORE, Batch
from forge_ray.data.dataset import Dataset, Split
from forge_ray.data.order import block_samples
from forge_ray.data.shard import Span

RETRY_SECONDS = 600  # for remote storage to come back
PARALLEL_REQUESTS = 16

Sample = tuple[int, int]  # the dataset's index, and the sample's number in stored order


class Windows:
    """Where each of a split's samples lies among its tokens.

    A sample is `seq_len` tokens and one more for the last target, within one sequence.
    Text is one long sequence. What is left at a sequence's end makes a short sample `with_tails`, and
    otherwise only if it is the whole sequence.
    """

    def __init__(self, split: Split, seq_len: int, with_tails: bool) -> None:
        runs = [[split.tokens, 1]] if split.sequences is None else split.sequences
        self._seq_len, self._lengths = seq_len, [length for length, _ in runs]
        self._each = [self._samples_in(length, with_tails) for length in self._lengths]
        samples = (each * count for each, (_, count) in zip(self._each, runs, strict=True))
        self._first_samples = [0, *accumulate(samples)]
        self._first_tokens = [0, *accumulate(length * count for length, count in runs)]

    def __len__(self) -> int:
        return self._first_samples[-1]

    def __getitem__(self, sample: int) -> range:
        run = bisect_right(self._first_samples, sample) - 1
        sequence, window = divmod(sample - self._first_samples[run], self._each[run])
        begins = self._first_tokens[run] + sequence * self._lengths[run]
        start = begins + window * self._seq_len
        return range(start, min(start + self._seq_len + 1, begins + self._lengths[run]))

    def _samples_in(self, length: int, with_tails: bool) -> int:
        whole, rest = divmod(max(0, length - 1), self._seq_len)
        return whole + (rest > 0 and (with_tails or not whole))


class SampleReader:
    def __init__(
        self, datasets: Sequence[Dataset], splits: Sequence[Split], data: Data, with_tails: bool
    ) -> None:
        self._datasets, self._splits, self._data = datasets, splits, data
        self.windows = [Windows(split, data.seq_len, with_tails) for split in splits]
        self._per_block = block_samples(data.seq_len)
        self._blocks: OrderedDict[Sample, Span] = OrderedDict()
        self._free_bytes = int(data.cache_gb * 2**30)
        self._lock = threading.Lock()

    def batch(self, samples: Sequence[Sample], cancelled: threading.Event | None = None) -> Batch:
        seq_len = self._data.seq_len
        wanted = {(source, sample // self._per_block) for source, sample in samples}
        blocks = self._load(wanted, cancelled or threading.Event())
        tokens = np.full((len(samples), seq_len + 1), IGNORE, np.int64)
        ends = np.zeros(tokens.shape, bool)
        for row, (source, sample) in enumerate(samples):
            block, window = sample // self._per_block, self.windows[source][sample]
            offset = self.windows[source][block * self._per_block].start
            span = blocks[source, block].cut(window.start - offset, window.stop - offset)
            tokens[row, : len(span.tokens)], ends[row, : len(span.tokens)] = span
        inputs, documents = np.maximum(tokens[:, :-1], 0), None
        if self._data.mask_documents:
            documents = np.cumsum(ends[:, :-1], axis=1) - ends[:, :-1]
        sources = np.array([source for source, _ in samples], np.int64)
        return Batch(inputs, tokens[:, 1:].copy(), sources, documents)

    def preload(self, source: int, samples: int, cancelled: threading.Event) -> None:
        """Read a dataset's first samples into the cache, as far as it has room."""
        for block in range(-(-samples // self._per_block)):
            (span,) = self._load({(source, block)}, cancelled).values()
            if self._free_bytes < _size(span):
                return

    def _load(self, wanted: set[Sample], cancelled: threading.Event) -> dict[Sample, Span]:
        with self._lock:
            found = {key: self._blocks[key] for key in wanted if key in self._blocks}
            for key in found:
                self._blocks.move_to_end(key)
        missing = sorted(wanted - found.keys())
        if len(missing) > 1 and any(self._is_remote(source) for source, _ in missing):
            with ThreadPoolExecutor(PARALLEL_REQUESTS, "data-fetch") as pool:
                fetched = list(pool.map(lambda key: self._fetch(key, cancelled), missing))
        else:
            fetched = [self._fetch(key, cancelled) for key in missing]
        with self._lock:
            for key, span in zip(missing, fetched, strict=True):
                if self._blocks.setdefault(key, span) is span:
                    self._free_bytes -= _size(span)
            while self._free_bytes < 0:
                self._free_bytes += _size(self._blocks.popitem(last=False)[1])
        return found | dict(zip(missing, fetched, strict=True))

    def _fetch(self, key: Sample, cancelled: threading.Event) -> Span:
        source, block = key
        dataset, split = self._datasets[source], self._splits[source]
        windows, first = self.windows[source], block * self._per_block
        start, stop = windows[first].start, windows[min(first + self._per_block, len(windows)) - 1].stop
        deadline = time.monotonic() + RETRY_SECONDS
        # Folder's own retries cannot be cut short when the consumer leaves.
        while not cancelled.is_set():
            try:
                span = split.read(start, stop)
            except OSError:
                if not self._is_remote(source) or time.monotonic() > deadline:
                    raise
                cancelled.wait(1)
                continue
            if dataset.packed:
                return Span(span.tokens, span.ends | (span.tokens == dataset.tokenizer.eos))
            return span
        raise InterruptedError("the batch is no longer wanted")

    def _is_remote(self, source: int) -> bool:
        folder = self._datasets[source].folder
        return folder is not None and not folder.is_local


def _size(span: Span) -> int:
    return span.tokens.nbytes + span.ends.nbytes
