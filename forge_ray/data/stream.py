"""From a step to its samples: a pure function of the datasets, the seed and the step."""

import re
import threading
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Literal

from forge_ray.config import Data, Job
from forge_ray.config.data import Mixture
from forge_ray.data.batch import Batch, Origin
from forge_ray.data.blocks import SampleReader
from forge_ray.data.builtin import builtin_corpus
from forge_ray.data.dataset import Dataset, open_dataset
from forge_ray.data.manifest import MANIFEST
from forge_ray.data.mixture import FIRST, SWITCHED, Schedule, fork_origin, mixture_fingerprint
from forge_ray.data.order import block_samples, derive_key, sample_at
from forge_ray.data.prefetch import prefetch
from forge_ray.data.vocabulary import TokenizerInfo
from forge_ray.errors import BadInput
from forge_ray.storage import Folder

__all__ = [
    "HeldOut",
    "Stream",
    "TokenizerInfo",
    "dataset_names",
    "fork_origin",
    "open_held_out",
    "steps_after",
]

PREFETCH_TOKENS = 2**21
PREFETCH_STEPS = range(4, 65)


class HeldOut:
    """A split in stored order, each token but a sequence's first a target once. Short samples are padded."""

    def __init__(
        self, dataset: Dataset, split: Literal["held-out", "train"], data: Data, source: int = 0
    ) -> None:
        self.split = split
        tokens = dataset.train if split == "train" else dataset.held_out
        self._reader = SampleReader([dataset], [tokens], data, with_tails=True)
        self._samples = len(self._reader.windows[0])
        self._source = source

    def __len__(self) -> int:
        return self._samples

    def batch(self, rows: range) -> Batch:
        if rows and rows[-1] >= len(self):
            raise IndexError(f"row {rows[-1]} of {len(self)} held-out samples")
        batch = self._reader.batch([(0, row) for row in rows])
        return replace(batch, sources=batch.sources + self._source)

    def preload(self, limit: int, cancelled: threading.Event) -> None:
        self._reader.preload(0, min(limit, len(self)), cancelled)


class Stream:
    """Opens manifests only. Steps count from 1."""

    def __init__(self, job: Job, origin: Origin = Origin()) -> None:  # noqa: B008 - frozen
        self._job, self._origin = job, origin
        self._datasets: list[Dataset] = []
        self._sources: dict[str, int] = {}  # by fingerprint
        self._fingerprints = {FIRST: self._open(FIRST, job.data.path)}
        if job.data.switch_path is not None:
            self._fingerprints[SWITCHED] = self._open(SWITCHED, job.data.switch_path)
        self._schedule = Schedule(job, origin, self._fingerprints)
        self._keys = [derive_key(job.run.seed, dataset.fingerprint) for dataset in self._datasets]
        splits = [dataset.train for dataset in self._datasets]
        self._reader = SampleReader(self._datasets, splits, job.data, with_tails=False)
        self._sizes = list(map(len, self._reader.windows))
        self._held_out = [
            HeldOut(dataset, "held-out", job.data, source) for source, dataset in enumerate(self._datasets)
        ]
        self.names = dataset_names([dataset.name for dataset in self._datasets])
        self.tokenizer = self._datasets[0].tokenizer
        self.vocab_size = self.tokenizer.vocab_size

    def fingerprints(self) -> dict[str, str]:
        """For each path field, its datasets' contents and weights, wherever they are kept."""
        return dict(self._fingerprints)

    def position(self, step: int) -> int:
        """The samples used up to and including `step`."""
        return self._schedule.position(step)

    def samples(self, step: int) -> range:
        return range(self.position(step - 1), self.position(step))

    def tokens_trained(self, step: int) -> dict[str, int]:
        """By dataset name, in this run's steps up to and including `step`."""
        samples = Counter(self._schedule.cursors(step))
        samples.subtract(self._schedule.cursors(self._origin.step))
        done = self._origin.step
        for first, last in sorted(self._job.data.skip_steps):
            if (start := max(done, first - 1)) < (end := min(last, step)):
                samples.subtract(self._schedule.cursors(end))
                samples.update(self._schedule.cursors(start))
                done = end
        seq_len = self._job.data.seq_len
        return {self.names[source]: samples[each] * seq_len for each, source in self._sources.items()}

    def batch(self, step: int, rows: Sequence[int], cancelled: threading.Event | None = None) -> Batch:
        numbers, per_block = self.samples(step), block_samples(self._job.data.seq_len)
        samples = []
        for row in rows:
            dataset, cursor = self._schedule.locate(numbers[row])
            source = self._sources[dataset]
            samples.append((source, sample_at(cursor, self._sizes[source], per_block, self._keys[source])))
        return self._reader.batch(samples, cancelled)

    @contextmanager
    def prefetched(self, steps: Iterable[int], rows: range) -> Iterator[Iterator[Batch]]:
        """The steps' batches. Other threads read them ahead, and also what evaluation will need."""
        fitting = PREFETCH_TOKENS // max(1, len(rows) * self._job.data.seq_len)
        depth = min(max(fitting, PREFETCH_STEPS[0]), PREFETCH_STEPS[-1])
        left = threading.Event()
        if self._job.eval.every_steps:
            threading.Thread(
                target=self._preload_held_out, args=(left,), name="held-out", daemon=True
            ).start()
        try:
            with prefetch(lambda step, cancelled: self.batch(step, rows, cancelled), steps, depth) as batches:
                yield batches
        finally:
            left.set()

    def held_out(self, name: str) -> HeldOut | None:
        return self._held_out[self.names.index(name)] or None

    def plan(self) -> list[str]:
        """A line for each dataset: the tokens that the run will read, and how many epochs that is."""
        before = self._schedule.cursors(self._origin.step)
        after = self._schedule.cursors(max(self._origin.step, self._job.train.steps))
        lines = []
        for name, dataset, size in zip(self.names, self._datasets, self._sizes, strict=True):
            earlier = before.get(dataset.fingerprint, 0)
            samples = after.get(dataset.fingerprint, 0) - earlier
            line = (
                f"data {name}: {samples * self._job.data.seq_len:,} tokens planned, "
                f"{samples / size:.2f} epochs of its {dataset.train.tokens:,}"
            )
            lines.append(line + (f", after {earlier / size:.2f} epochs before the fork" if earlier else ""))
        return lines

    def local_paths(self) -> list[str]:
        """Files that every node must be able to see."""
        folders = [dataset.folder for dataset in self._datasets]
        return [folder.path(MANIFEST) for folder in folders if folder and folder.is_local]

    def _preload_held_out(self, cancelled: threading.Event) -> None:
        with suppress(OSError, BadInput):  # evaluation reads what is missing, and raises the error itself
            for held_out in self._held_out:
                held_out.preload(self._job.eval.sequences, cancelled)

    def _open(self, field: str, mixture: Mixture | None) -> str:
        """Add a field's datasets, and return its fingerprint."""
        weights: dict[str, float] = {}
        try:
            for path, weight in mixture.items() if isinstance(mixture, dict) else [(mixture, 1.0)]:
                dataset = builtin_corpus() if path is None else open_dataset(Folder(path))
                if dataset.fingerprint in weights:
                    raise BadInput(f"{path} is a copy of another dataset in the mixture. List it once.")
                self._add(dataset)
                weights[dataset.fingerprint] = weight
            return mixture_fingerprint(weights)
        except BadInput as error:
            raise BadInput(f"{field}: {error}") from None

    def _add(self, dataset: Dataset) -> None:
        first, seq_len = (self._datasets or [dataset])[0], self._job.data.seq_len
        if dataset.tokenizer.fingerprint != first.tokenizer.fingerprint:
            raise BadInput(
                f"{dataset.name} has another tokenizer ({dataset.tokenizer.name}) than {first.name} "
                f"({first.tokenizer.name}). Prepare all of a run's datasets with the same --tokenizer."
            )
        if dataset.train.tokens <= seq_len:
            raise BadInput(
                f"{dataset.name} has {dataset.train.tokens:,} training tokens, and one sample needs "
                f"{seq_len + 1:,}. Prepare more text, or lower data.seq_len."
            )
        longest = max((length for length, _ in dataset.train.sequences or []), default=seq_len + 1)
        if longest <= seq_len:
            raise BadInput(
                f"{dataset.name} holds unrelated sequences of {longest:,} tokens, and a sample stays "
                f"within one. Set data.seq_len to {longest - 1} or less."
            )
        if dataset.fingerprint not in self._sources:
            self._sources[dataset.fingerprint] = len(self._datasets)
            self._datasets.append(dataset)


def open_held_out(path: str, data: Data) -> tuple[HeldOut, TokenizerInfo]:
    """The dataset's held-out split, or the whole dataset if it has none. `HeldOut.split` says which."""
    dataset = open_dataset(Folder(path))
    return HeldOut(dataset, "held-out", data) or HeldOut(dataset, "train", data), dataset.tokenizer


def steps_after(job: Job, step: int) -> Iterator[int]:
    """The steps still to train. Skipping some leaves every other step its own samples."""
    step += 1
    for first, last in sorted(job.data.skip_steps):
        yield from range(step, min(first, job.train.steps + 1))
        step = max(step, last + 1)
    yield from range(step, job.train.steps + 1)


def dataset_names(names: list[str]) -> list[str]:
    """Names that every tracker takes as part of a metric's name."""
    result: list[str] = []
    for name in names:
        stem = candidate = re.sub(r"[^\w.-]", "_", name).strip(".")[:100] or "data"
        number = 1
        while candidate in result:
            number += 1
            candidate = f"{stem}-{number}"
        result.append(candidate)
    return result
