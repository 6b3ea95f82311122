"""The scale-up policy: who is in the next group, and when another group is worth a regroup."""

import math
from collections import deque

from forge_ray.elastic.group import Group
from forge_ray.elastic.liveness import Liveness, Node, Worker
from forge_ray.elastic.membership import Membership
from forge_ray.elastic.messages import Settings

# Workers that start together should join together.
GATHER_SECONDS = 10
# Regroups by choice take at most about one part in this many of the time.
PAYBACK = 10
# For the payback, a probation, or a checkpoint in progress, which a resize would drop.
LONGEST_WAIT_SECONDS = 120.0
SHORT_LIFE_SECONDS = 25.0
MEMORY_SECONDS = 600.0


class ScaleUpPolicy:
    def __init__(self, settings: Settings, liveness: Liveness, members: Membership) -> None:
        self._settings, self._liveness, self._members = settings, liveness, members
        self._first_formed = math.inf
        self._short_lives: deque[tuple[float, float]] = deque(maxlen=5)
        self._paid_back = 0.0
        self._possible_since = math.inf

    def group_formed(self) -> None:
        self._first_formed = min(self._first_formed, self._liveness.now)
        self._possible_since = math.inf

    def regrouped(self, seconds: float) -> None:
        self._paid_back = self._liveness.now + min(PAYBACK * seconds, LONGEST_WAIT_SECONDS)

    def note_departures(self, nodes: list[Node]) -> None:
        """The first group's nodes may be much older than the run."""
        now = self._liveness.now
        for node in nodes:
            lifetime = now - node.arrived
            if node.arrived > self._first_formed and lifetime < max(SHORT_LIFE_SECONDS, self.probation()):
                self._short_lives.append((now, lifetime))

    def probation(self) -> float:
        """Once nodes keep vanishing young, a new one must first outlive them."""
        now = self._liveness.now
        lives = [lifetime for when, lifetime in self._short_lives if now - when < MEMORY_SECONDS]
        return min(2 * max(lives), LONGEST_WAIT_SECONDS) if len(lives) >= 2 else 0.0

    def pick_group(self, wanted: list[Worker]) -> list[Worker]:
        """Empty if there are too few. Only the run's first group waits for those that are nearly ready."""
        ready = [worker for worker in wanted if self._members.is_ready(worker)]
        if len(ready) < self._settings.min_workers:
            return []
        if self._first_formed == math.inf and len(ready) < len(wanted):
            self._possible_since = min(self._possible_since, self._liveness.now)
            return ready if self._liveness.now - self._possible_since > GATHER_SECONDS else []
        proven = self._proven(ready)
        return proven if len(proven) >= self._settings.min_workers else ready

    def consider_resize(self, group: Group, wanted: list[Worker]) -> bool:
        """True once the group should leave: for a warm newcomer, or to be rid of a device."""
        now = self._liveness.now
        newcomers = [worker for worker in wanted if worker not in group.ranked]
        ready = [worker for worker in newcomers if self._members.is_ready(worker)]
        joining = self._proven(ready) if now >= self._paid_back else []
        staying = len(wanted) - len(newcomers)
        is_different = bool(joining) or staying < len(group.workers)
        if not (is_different and staying + len(joining) >= self._settings.min_workers and group.can_resize):
            self._possible_since = math.inf
            return False
        self._possible_since = min(self._possible_since, now)
        waited = now - self._possible_since
        if any(status.is_saving for status in group.statuses):
            return waited > LONGEST_WAIT_SECONDS
        return len(ready) == len(newcomers) or waited > GATHER_SECONDS

    def _proven(self, workers: list[Worker]) -> list[Worker]:
        latest = self._liveness.now - self.probation()
        return [worker for worker in workers if worker.status.attempt or worker.node.arrived <= latest]
