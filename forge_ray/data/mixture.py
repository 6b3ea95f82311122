"""Which dataset each sample comes from, and how far each dataset has been read by then."""

import heapq
import math
from bisect import bisect_left
from dataclasses import dataclass, field
from fractions import Fraction

from forge_ray.config import Job
from forge_ray.data.batch import Origin
from forge_ray.errors import BadInput

MAX_PERIOD = 100_000
FIRST, SWITCHED = "data.path", "data.switch_path"


def mixture_fingerprint(weights: dict[str, float]) -> str:
    """Datasets' fingerprints with their whole-number parts, such as `a1*3+b2*1`."""
    exact = {dataset: Fraction(str(weight)) for dataset, weight in sorted(weights.items())}
    shares = {dataset: weight / sum(exact.values()) for dataset, weight in exact.items()}
    if min(shares.values()) * MAX_PERIOD < 1:
        raise BadInput(f"A dataset's share is under 1 in {MAX_PERIOD:,}. Raise its weight or leave it out.")
    period = min(MAX_PERIOD, math.lcm(*(share.denominator for share in shares.values())))
    return "+".join(f"{dataset}*{round(share * period)}" for dataset, share in shares.items())


class Pattern:
    """A repeating order of datasets in which every prefix gives each its share, to within one sample."""

    def __init__(self, fingerprint: str) -> None:
        terms = [term.split("*") for term in fingerprint.split("+")]
        self.fingerprint = fingerprint
        self._turns = [terms[index][0] for index in _take_turns([int(parts) for _, parts in terms])]
        self._places: dict[str, list[int]] = {dataset: [] for dataset, _ in terms}
        for place, dataset in enumerate(self._turns):
            self._places[dataset].append(place)
        self.datasets = list(self._places)

    def dataset(self, sample: int) -> str:
        return self._turns[sample % len(self._turns)]

    def count(self, dataset: str, samples: int) -> int:
        """How many of the first `samples` are the dataset's."""
        periods, rest = divmod(samples, len(self._turns))
        places = self._places.get(dataset, [])
        return periods * len(places) + bisect_left(places, rest)


def _take_turns(parts: list[int]) -> list[int]:
    """Tijdeman's rule: of those far enough behind their share, serve the one that falls due first."""
    period, scale = sum(parts), max(1, 2 * len(parts) - 2)
    served = [0] * len(parts)

    def eligible_from(index: int) -> tuple[float, int]:
        return period * (served[index] * scale + 1) / (scale * parts[index]), index

    waiting = sorted(map(eligible_from, range(len(parts))))
    due: list[tuple[float, int]] = []
    turns = []
    for time in range(1, period + 1):
        while waiting and waiting[0][0] <= time:
            index = heapq.heappop(waiting)[1]
            heapq.heappush(due, (((served[index] + 1) * scale - 1) / parts[index], index))
        index = heapq.heappop(due)[1]
        turns.append(index)
        served[index] += 1
        heapq.heappush(waiting, eligible_from(index))
    return turns


@dataclass(frozen=True)
class Phase:
    """One mixture, from global sample `start` on."""

    pattern: Pattern
    start: int = 0
    mixed: int = 0  # the place in the pattern at `start`
    used: dict[str, int] = field(default_factory=dict)  # each dataset's cursor at `start`

    def place(self, sample: int) -> int:
        return self.mixed + sample - self.start

    def cursor(self, dataset: str, sample: int) -> int:
        """The dataset's samples that were read before global sample `sample`."""
        since = self.pattern.count(dataset, self.place(sample)) - self.pattern.count(dataset, self.mixed)
        return self.used.get(dataset, 0) + since

    def cursors(self, sample: int) -> dict[str, int]:
        return {dataset: self.cursor(dataset, sample) for dataset in [*self.used, *self.pattern.datasets]}


class Schedule:
    """A run's phases. A dataset's cursor carries over a switch or a fork, and a new one starts at 0."""

    def __init__(self, job: Job, origin: Origin, fingerprints: dict[str, str]) -> None:
        self._origin, self._global_batch = origin, job.train.global_batch
        switch_step = job.data.switch_step
        pattern = Pattern(fingerprints[FIRST])
        if switch_step is not None and switch_step <= origin.step + 1:
            pattern, switch_step = Pattern(fingerprints[SWITCHED]), None

        first = Phase(pattern)
        if origin.mixture is not None:
            used = {dataset: -(-tokens // job.data.seq_len) for dataset, tokens in origin.used.items()}
            mixed = origin.mixed if origin.mixture == pattern.fingerprint else 0
            first = Phase(pattern, origin.position, mixed, used)
        self._phases = [first]
        if switch_step is not None and fingerprints[SWITCHED] != pattern.fingerprint:
            start = self.position(switch_step - 1)
            self._phases.append(Phase(Pattern(fingerprints[SWITCHED]), start, 0, first.cursors(start)))

    def position(self, step: int) -> int:
        return self._origin.position + (step - self._origin.step) * self._global_batch

    def phase(self, sample: int) -> Phase:
        return self._phases[-1 if sample >= self._phases[-1].start else 0]

    def locate(self, sample: int) -> tuple[str, int]:
        """A global sample's dataset, and that dataset's cursor."""
        phase = self.phase(sample)
        dataset = phase.pattern.dataset(phase.place(sample))
        return dataset, phase.cursor(dataset, sample)

    def cursors(self, step: int) -> dict[str, int]:
        """Each dataset's samples read up to and including `step`."""
        return self.phase(self.position(step)).cursors(self.position(step))


def fork_origin(parent: Job, origin: Origin, fingerprints: dict[str, str], step: int) -> Origin:
    """Where a fork from the parent's `step` begins. It needs the parent's record, but not its data."""
    schedule = Schedule(parent, origin, fingerprints)
    position = schedule.position(step)
    phase = schedule.phase(position)
    used = {dataset: cursor * parent.data.seq_len for dataset, cursor in schedule.cursors(step).items()}
    return Origin(step, position, phase.pattern.fingerprint, phase.place(position), used)
