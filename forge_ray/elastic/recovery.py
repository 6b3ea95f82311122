"""Where the run's newest state is, and what must happen before a group may start from it."""

import math
from collections import deque
from collections.abc import Iterable

from forge_ray.checkpoint.catalog import LastSave
from forge_ray.checkpoint.snapshot_store import Snapshot, newest_complete
from forge_ray.elastic.group import Group
from forge_ray.elastic.links import Links
from forge_ray.elastic.liveness import SILENCE_LIMIT_SECONDS, Liveness, Node, Outbox, Worker
from forge_ray.elastic.messages import FenceStorage, FenceStores, SaveEnded, SaveSnapshot
from forge_ray.elastic.status import Status

SAVE_AGAIN_SECONDS = 5.0


class Recovery:
    def __init__(self, liveness: Liveness, links: Links, outbox: Outbox, last_save: LastSave) -> None:
        self._liveness, self._links, self._outbox = liveness, links, outbox
        self.last_save = last_save
        self.is_saving = False
        self.held_up_since = math.inf  # a group that had its workers
        self._known_saves = {last_save}
        self._failed_saves: deque[float] = deque([-math.inf], maxlen=10)  # when
        self._attempt = self._fence_asked = self._fence_written = 0

    def group_formed(self, attempt: int) -> None:
        self._attempt, self.held_up_since = attempt, math.inf

    def note_save(self, status: Status) -> None:
        """The latest group's word counts also for an older step: it may have found the newer one damaged."""
        if (save := status.last_save) and save not in self._known_saves:
            self._known_saves.add(save)
            if status.attempt == self._attempt or save.step > self.last_save.step:
                self.last_save = save

    # Starting a group.

    def fence_stores(self, ended: Group) -> bool:
        """True once every store that answers has said what it holds, and takes no more from that group."""
        ranked = set(ended.nodes)
        unfenced = [
            node.id
            for node in self._liveness.answering_stores()
            if node.fenced < ended.attempt and (node in ranked or node.inventory)
        ]
        if unfenced:
            self._outbox.repeat(FenceStores(ended.attempt, unfenced), key=ended.attempt)
        return not unfenced

    def prepare_start(self, workers: list[Worker], ended: Group | None) -> bool:
        """True once these workers can load the newest state, and the last group can commit no other."""
        self.held_up_since = min(self.held_up_since, self._liveness.now)
        if self.is_worth_waiting():
            return False
        snapshot = self.reachable_by(workers)
        if self._step_of(self.unsaved()) > self._step_of(snapshot) or (self.is_saving and not snapshot):
            self.save()  # it reaches them through storage
            return False
        return not ended or self.fence_storage(ended)

    def fence_storage(self, ended: Group) -> bool:
        """Waited for only if that group may still be training, so that storage is not part of a regroup."""
        if self._fence_asked < ended.attempt:
            self._fence_asked = ended.attempt
            self._outbox.send(FenceStorage(ended.attempt))
        return self._fence_written >= ended.attempt or not ended.may_still_train

    def storage_fenced(self, attempt: int) -> None:
        self._fence_written = max(self._fence_written, attempt)

    def reachable_by(self, workers: list[Worker]) -> Snapshot | None:
        stores = self._liveness.answering_stores()
        return self._newest(self._links.reached_by({worker.node for worker in workers}, stores))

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
        answering = liveness.answering_stores()
        at_hand = self._newest(answering)
        if self._step_of(self._newest([*answering, *silent])) <= self._step_of(at_hand):
            return False
        # A store holds two generations, so one that it still has is at most one behind.
        held = {generation for node in silent for generation, _ in node.inventory}
        return not (at_hand and at_hand.generation in held)

    # Keeping what is only in memory.

    def needs(self, node: Node, group: Group | None) -> bool:
        """Whether a node's store may hold something that is safe nowhere else."""
        if group and group.first.has_own_snapshot:
            return False
        if self._liveness.store_is_silent(node):  # it may have been given more since it was last heard
            return True
        return any(generation.step > self.last_save.step for generation, _ in node.inventory)

    def unsaved(self) -> Snapshot | None:
        """State that is within reach, and only in memory."""
        snapshot = self._newest(self._liveness.answering_stores())
        return snapshot if self._step_of(snapshot) > self.last_save.step else None

    def save(self) -> None:
        is_due = not self.is_saving and self._liveness.now >= self._failed_saves[-1] + SAVE_AGAIN_SECONDS
        if is_due and (snapshot := self.unsaved()):
            self.is_saving = True
            self._outbox.send(SaveSnapshot(snapshot))

    def save_ended(self, event: SaveEnded) -> None:
        self.is_saving = False
        if event.error:
            self._failed_saves.append(self._liveness.now)
        elif event.step >= self.last_save.step:
            self.last_save = LastSave(event.step, self._liveness.now)
            self._known_saves.add(self.last_save)

    def failed_saves_since(self, time: float) -> int:
        return sum(when > time for when in self._failed_saves)

    def _newest(self, nodes: Iterable[Node]) -> Snapshot | None:
        """The newest complete snapshot on these nodes, unless storage has newer state."""
        snapshot = newest_complete({node.id: node.inventory for node in nodes if node.inventory})
        return snapshot if snapshot and snapshot.generation.step >= self.last_save.step else None

    def _step_of(self, snapshot: Snapshot | None) -> int:
        return snapshot.generation.step if snapshot else self.last_save.step
