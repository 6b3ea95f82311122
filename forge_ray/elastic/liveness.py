"""The workers and nodes that the controller knows, and which of them answer.

A node is judged by its snapshot actor and by its kernel, so neither a long step nor a held interpreter lock
makes it silent.
"""

import math
from dataclasses import dataclass, field

from forge_ray.checkpoint.snapshot_store import Inventory
from forge_ray.elastic.messages import Action, NodeHeard, NodeUnreachable, Tier, WorkerHeard
from forge_ray.elastic.status import HeldShard, Machine, Status

HEARTBEAT_SECONDS = 0.5
# Nothing new is entrusted to a node that is late.
LATE_SECONDS = 2.0
# A node that still takes connections may only be busy.
PAUSED_SECONDS = 7.0
# The longest wait for a silent node that the run cannot do without. Ray gives a node up at about this time.
SILENCE_LIMIT_SECONDS = 60.0


@dataclass(eq=False)
class Node:
    id: str
    arrived: float
    heard: float  # from any of its processes
    store_asked: float  # to start
    workers: list["Worker"] = field(default_factory=list)
    settled: float = -math.inf  # by when all its connections are awake again, after it was last late
    store_heard: float = -math.inf
    inventory: Inventory = field(default_factory=dict)
    fenced: int = 0
    stopped_since: dict[int, float] = field(default_factory=dict)  # by pid
    is_unreachable: bool = False
    is_dead: bool = False


@dataclass(eq=False)
class Worker:
    id: int
    machine: Machine
    tier: Tier
    node: Node
    arrived: float
    heard: float
    back: float = -math.inf  # when it was last heard after being late
    status: Status = field(default_factory=Status)
    held: tuple[HeldShard, ...] = ()  # its last word of them from outside an update
    rank: int = 0  # in its last group
    is_gone: bool = False

    @property
    def is_idle(self) -> bool:
        return self.status.is_warm and (not self.status.attempt or self.status.outcome is not None)

    @property
    def is_stopped(self) -> bool:
        return self.machine.pid in self.node.stopped_since

    @property
    def stopped_seconds(self) -> float:
        """For how long its node has seen the process stopped, as by SIGSTOP or a debugger."""
        return self.node.store_heard - self.node.stopped_since[self.machine.pid] if self.is_stopped else 0


class Liveness:
    """The only writer of `Node` and `Worker`."""

    def __init__(self, head_node: str, now: float) -> None:
        self.workers: dict[int, Worker] = {}
        self.nodes: dict[str, Node] = {}
        self.now = now
        self._head_node = head_node
        self._numbers: set[int] = set()
        self._heard_from_afar = now
        self._outage_ended = -math.inf
        self._excused_until = -math.inf

    def advance(self, now: float) -> None:
        if now - self.now > 2 * LATE_SECONDS:  # this process was paused, and heard nothing for that reason
            self._end_outage(now, seconds=0)
        self.now = now

    def add_worker(self, number: int, machine: Machine, tier: Tier) -> Worker:
        self._listen_to_newcomers()
        if machine.node_id not in self.nodes:
            self.nodes[machine.node_id] = Node(machine.node_id, self.now, self.now, self.now)
        self._hear(node := self.nodes[machine.node_id])
        self.workers[number] = worker = Worker(number, machine, tier, node, self.now, self.now)
        node.workers.append(worker)
        self._numbers.add(number)
        return worker

    def remove_worker(self, worker: Worker) -> None:
        worker.is_gone = True
        worker.node.workers.remove(worker)
        del self.workers[worker.id]

    def give_ranks(self, workers: list[Worker]) -> None:
        for rank, worker in enumerate(workers):
            worker.rank = rank

    def remove_node(self, node: Node, *, has_died: bool) -> None:
        node.is_dead = has_died
        del self.nodes[node.id]
        self._listen_to_newcomers()

    def forget_store(self, node: Node) -> None:
        node.inventory, node.fenced, node.stopped_since = {}, 0, {}
        node.store_heard, node.store_asked = -math.inf, self.now

    def worker_heard(self, event: WorkerHeard) -> None:
        if worker := self.workers.get(event.worker):
            if self.now - worker.heard > LATE_SECONDS:
                worker.back = self.now
            status = event.status
            worker.status, worker.heard = status, self.now
            is_updating = status.replicas > 1 and status.restored and not (status.held or status.outcome)
            if not is_updating:
                worker.held = status.held
            self._hear(worker.node)

    def node_heard(self, event: NodeHeard) -> None:
        if node := self.nodes.get(event.node):
            # After a gap the whole node may have been paused, which is no worker's fault.
            earlier = {} if self.store_is_late(node) else node.stopped_since
            node.stopped_since = {pid: earlier.get(pid, self.now) for pid in event.stopped_pids}
            node.inventory, node.fenced, node.store_heard = event.inventory, event.fenced, self.now
            self._hear(node)

    def node_unreachable(self, event: NodeUnreachable) -> None:
        if (node := self.nodes.get(event.node)) and event.since >= max(node.heard, self._outage_ended):
            node.is_unreachable, node.settled = True, max(node.settled, self.now)

    def is_late(self, node: Node) -> bool:
        return node.is_unreachable or self.now - node.heard > LATE_SECONDS

    def was_just_heard(self, node: Node) -> bool:
        """Later than any node that is found unreachable now, so the head's own link is not the cause."""
        return self.now - node.heard < LATE_SECONDS / 2

    def is_silent(self, node: Node) -> bool:
        return node.is_unreachable or self.silence(node.heard) > PAUSED_SECONDS

    def store_is_silent(self, node: Node) -> bool:
        return node.is_unreachable or self.silence(max(node.store_heard, node.store_asked)) > PAUSED_SECONDS

    def store_is_late(self, node: Node) -> bool:
        return self.now - node.store_heard > LATE_SECONDS

    def store_is_hung(self, node: Node) -> bool:
        """Silent for long, while its node's workers answer."""
        is_settled = self.silence(node.settled) > PAUSED_SECONDS and not self.is_late(node)
        return is_settled and self.silence(max(node.store_heard, node.store_asked)) > SILENCE_LIMIT_SECONDS

    def is_mute(self, worker: Worker) -> bool:
        """Silent for so long that Ray would have given its node up, were that the cause."""
        return self.silence(max(worker.heard, worker.node.settled)) > 2 * SILENCE_LIMIT_SECONDS

    def answering_stores(self) -> list[Node]:
        return [node for node in self.nodes.values() if not self.store_is_silent(node)]

    def has_known(self, number: int) -> bool:
        return number in self._numbers

    def answers(self, worker: Worker) -> bool:
        return self.now - worker.heard <= LATE_SECONDS and not worker.is_stopped

    def silence(self, last_heard: float) -> float:
        """Without the time for which the head's own link is to blame."""
        return max(0, self.now - max(last_heard, self._excused_until))

    def _hear(self, node: Node) -> None:
        if (gap := self.now - node.heard) > LATE_SECONDS:
            node.settled = max(node.settled, self.now + min(gap, SILENCE_LIMIT_SECONDS))
        node.heard, node.is_unreachable = self.now, False
        if self._is_witness(node):
            if (gap := self.now - self._heard_from_afar) > LATE_SECONDS:
                self._end_outage(self.now, gap)
            self._heard_from_afar = self.now

    def _is_witness(self, node: Node) -> bool:
        """To the head's own link. Not one that came while all others were silent: it may have another way."""
        return node.id != self._head_node and node.arrived <= self._heard_from_afar

    def _listen_to_newcomers(self) -> None:
        if not any(map(self._is_witness, self.nodes.values())):  # there was nobody else to hear
            self._heard_from_afar = self.now

    def _end_outage(self, now: float, seconds: float) -> None:
        """All went silent together. TCP backs off, so a connection may need as long again to wake up."""
        self._outage_ended = now
        self._excused_until = max(self._excused_until, now + min(seconds, SILENCE_LIMIT_SECONDS / 2))
        for node in self.nodes.values():
            node.is_unreachable = False


class Outbox:
    """The actions of one step. A message to a worker or a node may be lost, so some are repeated."""

    def __init__(self, liveness: Liveness) -> None:
        self._liveness = liveness
        self._actions: list[Action] = []
        self._recent: dict[object, float] = {}  # when each was sent

    def send(self, action: Action) -> None:
        self._actions.append(action)

    def repeat(self, action: Action, key: object = None) -> None:
        """Call until it has had its effect. It is sent again once its answer is late."""
        if (key := (type(action), key or action)) not in self._recent:
            self._recent[key] = self._liveness.now
            self.send(action)

    def take(self) -> list[Action]:
        now = self._liveness.now
        self._recent = {key: sent for key, sent in self._recent.items() if now - sent < LATE_SECONDS}
        actions, self._actions = self._actions, []
        return actions
