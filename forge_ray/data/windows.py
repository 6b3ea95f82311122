"""Where each of a split's samples lies among its tokens."""

from bisect import bisect_right
from itertools import accumulate

from forge_ray.data.dataset import Split


class Windows:
    """A sample is `seq_len` tokens and one more for the last target, within one sequence.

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
