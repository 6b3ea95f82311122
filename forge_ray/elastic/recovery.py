"""Where the run's newest state is, and what must happen before a group may start from it."""

import math
from collections import deque
from collections.abc import Iterable

from forge_ray.checkpoint.catalog import LastSave
from forge_ray.checkpoint.snapshot_store import Snapshot
from forge_ray.elastic.copies import Branch, Copy, Replica, step_of
from forge_ray.elastic.group import Group
from forge_ray.elastic.links import Links
from forge_ray.elastic.liveness import SILENCE_LIMIT_SECONDS, Liveness, Node, Outbox, Worker
from forge_ray.elastic.messages import FenceStorage, FenceStores, SaveEnded, SaveReplica, SaveSnapshot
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
        self._branch = Branch()

    def note_steps(self, group: Group) -> None:
        """Any rank's word counts, since rank 0 may be out of reach."""
        if group.attempt > self._branch.attempt:
            stepped = (each.restored for each in group.statuses if each.first_step_began is not None)
            if restored := next(stepped, None):
                self._branch = Branch(group.attempt, restored[0])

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
        if self._is_ahead(self.unsaved(), of=copy) or (self.is_saving and not copy):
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
        nodes, stores = {worker.node for worker in workers}, self._liveness.answering_stores()
        return self._newest(self._replicas_at_rest(workers), self._links.reached_by(nodes, stores))

    def is_worth_waiting(self) -> bool:
        """Whether those that do not answer hold much newer state than the others have."""
        liveness = self._liveness
        answering = filter(liveness.answers, liveness.workers.values())
        at_hand = self._newest(self._branch.replicas(answering), liveness.answering_stores())
        stores = [node for node in liveness.nodes.values() if self._is_awaited(node.store_heard)]
        awaited = self._newest(self._awaited_replicas(), stores)
        if isinstance(at_hand, Snapshot) and isinstance(awaited, Snapshot):
            # A store holds two generations, so one that it still has is at most one behind.
            silent = filter(liveness.store_is_silent, stores)
            if any(generation == at_hand.generation for node in silent for generation, _ in node.inventory):
                return False
        return self._is_ahead(awaited, of=at_hand)

    # Keeping what is only in memory.

    def needs(self, node: Node, group: Group | None) -> bool:
        """Whether a node's store may hold something that is safe nowhere else."""
        if group and group.first.has_own_snapshot:
            return False
        if self._liveness.store_is_silent(node):  # it may have been given more since it was last heard
            return True
        return any(generation.step > self.last_save.step for generation, _ in node.inventory)

    def holders(self) -> set[Worker]:
        """The workers whose replicas are newer than the last checkpoint."""
        unsaved = (each for each in self._awaited_replicas() if each.version.step > self.last_save.step)
        return {worker for replica in unsaved for worker, _ in replica.shards}

    def try_to_spare(self, workers: list[Worker]) -> bool:
        """Whether the run's state outlives them, on others that answer. If not, it is saved meanwhile."""
        liveness, spared = self._liveness, set(workers)
        others = [each for each in liveness.workers.values() if each not in spared and liveness.answers(each)]
        left = self._newest(self._branch.replicas(others), liveness.answering_stores())
        if are_needed := self._is_ahead(self._newest(self._awaited_replicas(), ()), of=left):
            self.save()
        return not are_needed

    def unsaved(self) -> Copy | None:
        """State that is within reach, and only in memory."""
        liveness = self._liveness
        answering = filter(liveness.answers, liveness.workers.values())
        copy = self._newest(self._replicas_at_rest(answering), liveness.answering_stores())
        return copy if self._is_ahead(copy, of=None) else None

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

    # Comparing copies. None stands for the last checkpoint.

    def _newest(self, replicas: list[Replica], stores: Iterable[Node]) -> Copy | None:
        """Of equals a replica, which needs no loading."""
        copies: list[Copy | None] = [*sorted(replicas, key=lambda each: each.version, reverse=True)]
        newest = max(filter(None, [*copies, self._branch.snapshot(stores)]), key=step_of, default=None)
        return newest if newest and step_of(newest) >= self.last_save.step else None

    def _is_ahead(self, copy: Copy | None, *, of: Copy | None) -> bool:
        """A fault can leave replicas one step apart, and that step is redone sooner than it is fetched."""
        leeway = 1 if isinstance(copy, Replica) and isinstance(of, Replica) else 0
        return copy is not None and step_of(copy) > (step_of(of) if of else self.last_save.step) + leeway

    def _replicas_at_rest(self, workers: Iterable[Worker]) -> list[Replica]:
        return [replica for replica in self._branch.replicas(workers) if replica.is_at_rest]

    def _awaited_replicas(self) -> list[Replica]:
        workers = self._liveness.workers.values()
        return self._branch.replicas(each for each in workers if each.held and self._is_awaited(each.heard))

    def _is_awaited(self, last_heard: float) -> bool:
        return last_heard > -math.inf and self._liveness.silence(last_heard) < SILENCE_LIMIT_SECONDS
