"""Counts faults and lasting slowness per device and node, across submissions."""

import contextlib
import statistics
import threading
import time
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from forge_ray.storage import Folder
from forge_ray.train.machine import Machine

FILE = "offences.json"
FORMAT_VERSION = 1
STRIKES = 3
MEMORY_SECONDS = 24 * 3600
SLOW_RATIO = 1.3
SLOW_SECONDS = 300


class Offenders:
    def __init__(self, run: Folder) -> None:
        self._run = run
        self._offences: list[dict[str, Any]] = (run.read_json(FILE) or {}).get("offences", [])
        self._slow_since: dict[str, float] = {}
        self._writing = threading.Lock()

    def add(self, machine: Machine, what: str) -> threading.Thread:
        offence = {"time": time.time(), "device": machine.device, "node": machine.node_id, "what": what}
        self._offences = [*self._recent(), offence]
        # Storage may be down, and a regroup must not wait for it.
        writer = threading.Thread(target=self._write, daemon=True)
        writer.start()
        return writer

    def shuns(self, machine: Machine) -> bool:
        """After STRIKES offences of its device, or of that many devices of its node."""
        recent = self._recent()
        on_device = sum(each["device"] == machine.device for each in recent)
        neighbours = {each["device"] for each in recent if each["node"] == machine.node_id}
        return max(on_device, len(neighbours)) >= STRIKES

    def lastingly_slow(self, paces: Sequence[tuple[Machine, float]], now: float) -> list[Machine]:
        """Those that have computed slower than their kind for SLOW_SECONDS. Their clock starts again."""
        kinds = defaultdict(list)
        for machine, pace in paces:
            kinds[machine.gpu_name].append(pace)
        usual = {kind: statistics.median_low(values) for kind, values in kinds.items()}
        slow = [machine for machine, pace in paces if pace > SLOW_RATIO * usual[machine.gpu_name]]
        self._slow_since = {each.device: self._slow_since.get(each.device, now) for each in slow}
        lasting = [each for each in slow if now - self._slow_since[each.device] >= SLOW_SECONDS]
        self._slow_since |= {each.device: now for each in lasting}
        return lasting

    def _recent(self) -> list[dict[str, Any]]:
        return [each for each in self._offences if time.time() - each["time"] < MEMORY_SECONDS]

    def _write(self) -> None:
        with self._writing, contextlib.suppress(OSError):
            self._run.write_json(FILE, {"format_version": FORMAT_VERSION, "offences": self._offences})
