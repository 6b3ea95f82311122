"""Where the run's newest state is, and whether a group may start from what it can reach."""

from collections.abc import Collection, Iterable

from forge_ray.checkpoint.catalog import LastSave
from forge_ray.checkpoint.snapshot_store import Snapshot, newest_complete
from forge_ray.elastic.liveness import SILENCE_LIMIT_SECONDS, Liveness, Node
from forge_ray.elastic.messages import SaveEnded, SaveSnapshot

SAVE_AGAIN_SECONDS = 5.0


class Recovery:
    def __init__(self, liveness: Liveness, last_save: LastSave) -> None:
        self._liveness = liveness
        self.last_save = self._reported = last_save
        self.is_saving = False
        self.failed_saves = 0
        self._next_save = 0.0

    def saw_save(self, save: LastSave | None) -> None:
        """A group's word counts also for an older step, since it may have found the newer one damaged."""
        if save and save != self._reported:
            self.last_save = self._reported = save

    def save_ended(self, event: SaveEnded) -> None:
        self.is_saving = False
        if event.error:
            self.failed_saves += 1
            self._next_save = self._liveness.now + SAVE_AGAIN_SECONDS
        elif event.step >= self.last_save.step:
            self.last_save = LastSave(event.step, self._liveness.now)

    def answering(self) -> list[Node]:
        return [node for node in self._liveness.nodes.values() if not self._liveness.store_is_silent(node)]

    def newest(self, nodes: Iterable[Node]) -> Snapshot | None:
        """The newest complete snapshot on these nodes, unless storage has newer state."""
        snapshot = newest_complete({node.id: node.inventory for node in nodes if node.inventory})
        return snapshot if snapshot and snapshot.generation.step >= self.last_save.step else None

    def step_of(self, snapshot: Snapshot | None) -> int:
        return snapshot.generation.step if snapshot else self.last_save.step

    def unsaved(self) -> Snapshot | None:
        """State that is within reach, and only in memory."""
        snapshot = self.newest(self.answering())
        return snapshot if self.step_of(snapshot) > self.last_save.step else None

    def save(self) -> list[SaveSnapshot]:
        if self.is_saving or self._liveness.now < self._next_save or not (snapshot := self.unsaved()):
            return []
        self.is_saving = True
        return [SaveSnapshot(snapshot)]

    def is_worth_waiting(self) -> bool:
        """Whether silent nodes hold state that is more than one snapshot ahead of what the others have."""
        liveness = self._liveness
        silent = [
            node
            for node in liveness.nodes.values()
            if node.inventory
            and liveness.store_is_silent(node)
            and liveness.now - node.store_heard < SILENCE_LIMIT_SECONDS
        ]
        if not silent:
            return False
        answering = self.answering()
        at_hand = self.newest(answering)
        if self.step_of(self.newest([*answering, *silent])) <= self.step_of(at_hand):
            return False
        # A store holds two generations, so one that it still has is at most one behind.
        held = {generation for node in silent for generation, _ in node.inventory}
        return not (at_hand and at_hand.generation in held)

    def holds_unsaved(self, node: Node) -> bool:
        return any(generation.step > self.last_save.step for generation, _ in node.inventory)

    def reachable_from(self, nodes: Collection[str]) -> Snapshot | None:
        return self.newest(node for node in self.answering() if node.id in nodes)
