"""Knows where a run's newest state is while no group holds it, and gets it to storage."""

import time

from ray.exceptions import RayError

from forge_ray.checkpoint.catalog import LastSave
from forge_ray.checkpoint.snapshot_store import Snapshot
from forge_ray.cluster.chronicle import Chronicle
from forge_ray.cluster.keeper import Keepers
from forge_ray.cluster.messages import Status
from forge_ray.cluster.roster import Assignment
from forge_ray.errors import ForgeError


class Safekeeping:
    def __init__(self, assignment: Assignment, keepers: Keepers, chronicle: Chronicle) -> None:
        self._submission, self._keepers, self._chronicle = assignment.submission, keepers, chronicle
        self.last_save = assignment.last_save
        self._snapshot: Snapshot | None = None

    @property
    def snapshot(self) -> Snapshot | None:
        """The one that a group should begin from, or has begun from and may still need."""
        is_newest = self._snapshot and self._snapshot.generation.step >= self.last_save.step
        return self._snapshot if is_newest else None

    def follow(self, first_rank: Status) -> None:
        self.last_save = first_rank.last_save or self.last_save
        if first_rank.has_own_snapshot:
            self._snapshot = None

    def take_stock(self, ended_attempt: int, healthy_nodes: set[str], lost_nodes: set[str]) -> set[str]:
        """Find the newest snapshot that is left. Returns the nodes that did not answer."""
        self._keepers.retain(self._keepers.actors.keys() - lost_nodes)
        self._snapshot, answering = self._keepers.survey(ended_attempt, healthy_nodes)
        return self._keepers.actors.keys() - answering

    def save(self) -> bool:
        """True once storage has the newest state."""
        snapshot = self.snapshot
        if not snapshot or (step := snapshot.generation.step) == self.last_save.step:
            return True
        try:
            self._keepers.save(snapshot, self._submission)
        except (RayError, OSError, ForgeError) as error:
            self._chronicle.could_not_save(step, error)
            self.take_stock(snapshot.generation.attempt, set(), set())  # a holder may have left
            return False
        self.last_save = LastSave(step, time.time())
        self._chronicle.saved_snapshot(step)
        return True

    def release(self) -> None:
        self._snapshot = None
        self._keepers.retain(())
