"""Counts faults against devices, across submissions, and quarantines those with too many."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from forge_ray.elastic.status import Machine

FILE = "offences.json"
FORMAT_VERSION = 1
STRIKES = 3
MEMORY_SECONDS = 24 * 3600
# Doubled by each fault in a trial.
QUARANTINE_SECONDS = 1800
TRIAL_SECONDS = 600
SLOW_RATIO = 1.3
SLOW_SECONDS = 300
SLOW_GAP_SECONDS = 30

Offence = dict[str, Any]  # time, device, node and what


class Health:
    """Times are Unix times."""

    def __init__(self, offences: Sequence[Offence] = ()) -> None:
        self.offences: list[Offence] = []
        self._ends: dict[str, float] = {}  # of the quarantine, by device or node
        self._trials: dict[str, float] = {}  # when each began
        self._slow: tuple[str, float, float] | None = None  # the device, since when, and last seen
        self._keep(offences)

    def blame(self, machine: Machine, what: str, now: float) -> None:
        offence = {"time": now, "device": machine.device, "node": machine.node_id, "what": what}
        self._keep([*(each for each in self.offences if now - each["time"] < MEMORY_SECONDS), offence])

    def quarantine_left(self, machine: Machine, now: float) -> float:
        return max(0, self._end(machine) - now) if self._ends else 0

    def end_trials(self, training: Sequence[Machine], now: float) -> list[Machine]:
        """Clears the record of those that have trained for long enough after a quarantine."""
        if not self._ends:
            return []
        on_trial = {machine.device: machine for machine in training if 0 < self._end(machine) <= now}
        self._trials = {device: self._trials.get(device, now) for device in on_trial}
        passed = {device for device, began in self._trials.items() if now - began >= TRIAL_SECONDS}
        if passed:
            self._keep([each for each in self.offences if each["device"] not in passed])
        return [on_trial[device] for device in sorted(passed)]

    def note_straggler(self, machine: Machine, ratio: float, peers: Sequence[Machine], now: float) -> bool:
        """True once it has been slow for long enough to count. Its clock then starts again."""
        is_usual_kind = 2 * sum(peer.gpu_name == machine.gpu_name for peer in peers) > len(peers)
        if ratio < SLOW_RATIO or not is_usual_kind:
            return False
        device, since, seen = self._slow or ("", now, now)
        if device != machine.device or now - seen > SLOW_GAP_SECONDS:
            since = now
        is_lasting = now - since >= SLOW_SECONDS
        self._slow = (machine.device, now if is_lasting else since, now)
        return is_lasting

    def _end(self, machine: Machine) -> float:
        return max(self._ends.get(machine.device, 0), self._ends.get(machine.node_id, 0))

    def _keep(self, offences: Sequence[Offence]) -> None:
        """A device is quarantined at STRIKES offences, and a node at offences of that many devices."""
        self.offences, self._ends = list(offences), {}
        counts: Counter[str] = Counter()
        devices = defaultdict(set)
        for offence in offences:
            device, node = offence["device"], offence["node"]
            counts[device] += 1
            devices[node].add(device)
            for name, count in ((device, counts[device]), (node, len(devices[node]))):
                if count >= STRIKES:
                    length = min(QUARANTINE_SECONDS * 2 ** (count - STRIKES), MEMORY_SECONDS)
                    self._ends[name] = offence["time"] + length
