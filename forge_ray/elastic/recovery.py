"""Where the run's newest state is, and what must happen before a group may start from it."""

import math
from collections import Counter, defaultdict, deque
from collections.abc import Iterable
from typing import NamedTuple

from forge_ray.checkpoint.catalog import LastSave
from forge_ray.checkpoint.snapshot_store import Snapshot, newest_complete
from forge_ray.elastic.group import Group
from forge_ray.elastic.links import Links
from forge_ray.elastic.liveness import SILENCE_LIMIT_SECONDS, Liveness, Node, Outbox, Worker
from forge_ray.elastic.messages import FenceStorage, FenceStores, SaveEnded, SaveReplica, SaveSnapshot
from forge_ray.elastic.status import HeldShard, Status, Version

SAVE_AGAIN_SECONDS = 5.0


class Replica(NamedTuple):
    """A complete copy of the state in workers' memory."""

    version: Version
    shards: list[tuple[Worker, HeldShard]]


Copy = Replica | Snapshot


def has_every_shard(workers: Iterable[Worker]) -> bool:
    """Of some replica. While they train, their last words may be of different steps."""
    shards = Counter((held.replica, held.shards) for worker in workers for held in worker.status.held)
    return any(count == needed for (_, needed), count in shards.items())


def _version(copy: Copy) -> Version:
    return copy.version if isinstance(copy, Replica) else Version(*copy.generation[:2])


class Recovery:
    def __init__(self, liveness: Liveness, links: Links, outbox: Outbox, last_save: LastSave) -> None:
        self._liveness, self._links, self._outbox = liveness, links, outbox
        self.last_save = last_save
        self.is_saving = False
        self.held_up_since = math.inf  # a group that had its workers
        self._known_saves = {last_save}
        self._failed_saves: deque[float] = deque([-math.inf], maxlen=10)  # when
        self._attempt = self._fence_asked = self._fence_written = 0
        self._branch = Version(0, 0)  # the last attempt that made a step, and the step that it began from

    def group_stepped(self, group: Group) -> None:
        self._branch = Version(group.attempt, group.first.restored[0] if group.first.restored else 0)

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
        copy = self.reachable_by(workers)
        # Replicas are at most one step apart, and that step is made again sooner than it is saved.
        is_enough = self._step_of(self.unsaved()) <= self._step_of(copy) + isinstance(copy, Replica)
        if not is_enough or (self.is_saving and not copy):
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

    def reachable_by(self, workers: list[Worker]) -> Copy | None:
        stores = self._liveness.answering_stores()
        return self._newest_copy(self._links.reached_by({worker.node for worker in workers}, stores), workers)

    def is_worth_waiting(self) -> bool:
        """Whether silent nodes hold state that is more than one snapshot ahead of what the others have."""
        liveness = self._liveness
        workers = [worker for worker in liveness.workers.values() if worker.status.held]
        heard = [worker for worker in workers if not liveness.is_silent(worker.node)]
        if has_every_shard(worker for worker in heard if self._is_on_the_branch(worker)):
            return False
        awaited = [each for each in workers if liveness.now - each.node.heard < SILENCE_LIMIT_SECONDS]
        if has_every_shard(awaited := list(filter(self._is_on_the_branch, awaited))):
            newest = max(held.version.step for worker in awaited for held in worker.status.held)
            if newest > self._step_of(self._newest(liveness.answering_stores())):
                return True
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

    def holders(self) -> list[Worker]:
        """Between groups: the workers that may hold something that is safe nowhere else."""
        return [
            worker
            for worker in self._liveness.workers.values()
            if any(held.version.step > self.last_save.step for held in worker.status.held)
        ]

    def unsaved(self) -> Copy | None:
        """State that is within reach, and only in memory."""
        liveness = self._liveness
        workers = [worker for worker in self.holders() if not liveness.is_silent(worker.node)]
        copy = self._newest_copy(liveness.answering_stores(), workers)
        return copy if self._step_of(copy) > self.last_save.step else None

    def save(self) -> None:
        is_due = not self.is_saving and self._liveness.now >= self._failed_saves[-1] + SAVE_AGAIN_SECONDS
        if is_due and (copy := self.unsaved()):
            self.is_saving = True
            if isinstance(copy, Replica):
                self._outbox.send(SaveReplica([(worker.id, held) for worker, held in copy.shards]))
            else:
                self._outbox.send(SaveSnapshot(copy))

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

    def _newest_copy(self, nodes: Iterable[Node], workers: Iterable[Worker]) -> Copy | None:
        """Of equals the replica, which needs no loading."""
        shards: defaultdict[tuple[Version, object], list[tuple[Worker, HeldShard]]] = defaultdict(list)
        for worker in workers:
            for held in worker.status.held:
                if held.version.step >= self.last_save.step and self._continues_the_branch(held.version):
                    shards[held.version, held.replica].append((worker, held))
        copies: list[Copy | None] = [
            Replica(version, sorted(found, key=lambda each: each[1].shard))
            for (version, _), found in shards.items()
            if len(found) == found[0][1].shards
        ]
        return max(filter(None, [*copies, self._newest(nodes)]), key=_version, default=None)

    def _continues_the_branch(self, version: Version) -> bool:
        """Not where a group trained on out of sight, and the run has gone back behind those steps."""
        return version.attempt >= self._branch.attempt or version.step <= self._branch.step

    def _is_on_the_branch(self, worker: Worker) -> bool:
        """Not a worker that has come back with the state of long ago."""
        return any(
            held.version.attempt >= self._branch.attempt or held.version.step == self._branch.step
            for held in worker.status.held
        )

    def _step_of(self, copy: Copy | None) -> int:
        return _version(copy).step if copy else self.last_save.step
