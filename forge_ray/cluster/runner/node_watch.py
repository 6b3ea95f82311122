"""Listens to each node's snapshot actor, and knocks at a node whose heartbeat is late."""

import contextlib
import math
import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import ray

from forge_ray.checkpoint.snapshot_store import STORE_SHARE
from forge_ray.cluster import nodes
from forge_ray.cluster.runner.inbox import Inbox
from forge_ray.cluster.snapshot_actor import SnapshotActors, start_snapshot_actor
from forge_ray.elastic import messages as m
from forge_ray.elastic.liveness import HEARTBEAT_SECONDS
from forge_ray.elastic.status import Machine

POLL_SECONDS = 0.25
KNOCK_AFTER_SECONDS = HEARTBEAT_SECONDS + 0.1
# Whether it has given the node up. That lists every node, and is too costly for each late heartbeat.
ASK_RAY_AFTER_SECONDS = 3.0


@dataclass(eq=False)
class _Watched:
    machine: Machine
    actor: Any
    heard: float
    knock_at: float
    newest_answer: int = 0
    is_being_knocked: bool = False


class NodeWatch:
    def __init__(
        self, inbox: Inbox, pids_on: Callable[[str], list[int]], on_drain: Callable[[dict[str, int]], None]
    ) -> None:
        self._inbox, self._pids_on, self._on_drain = inbox, pids_on, on_drain
        self._nodes: dict[str, _Watched] = {}
        self._is_closed = threading.Event()
        inbox.every(0.1, self._knock_at_late_nodes)
        threading.Thread(target=self._watch_drains, name="drains", daemon=True).start()

    def add(self, machine: Machine) -> None:
        now = self._inbox.now()
        self._nodes[machine.node_id] = node = _Watched(
            machine, start_snapshot_actor(machine.node_id), now, now + KNOCK_AFTER_SECONDS
        )
        self._listen(node, wait=0)

    def remove(self, node_id: str) -> None:
        if node := self._nodes.pop(node_id, None):
            ray.kill(node.actor)

    def close(self) -> None:
        self._is_closed.set()
        for node_id in list(self._nodes):
            self.remove(node_id)

    def stores(self) -> SnapshotActors:
        offers = {name: node.machine.resources for name, node in self._nodes.items()}
        room = {name: STORE_SHARE * offer.get("object_store_memory", 0) for name, offer in offers.items()}
        return SnapshotActors({name: node.actor for name, node in self._nodes.items()}, room)

    def fence(self, action: m.FenceStores) -> None:
        for node in filter(None, map(self._nodes.get, action.nodes)):
            call = node.actor.heartbeat.remote(0, self._pids_on(node.machine.node_id), action.attempt)
            self._inbox.when_done(call.future(), partial(self._on_heartbeat, node))

    def probe_links(self, action: m.ProbeLinks) -> None:
        asked = {name: self._nodes[name] for name in action.nodes if name in self._nodes}
        addresses = {name: (node.machine.address, node.machine.port) for name, node in asked.items()}
        for name, node in asked.items():
            self._inbox.when_done(
                node.actor.probe.remote(addresses).future(), partial(m.LinksProbed, action.probe, name)
            )

    def _is_watched(self, node: _Watched) -> bool:
        return self._nodes.get(node.machine.node_id) is node

    def _listen(self, node: _Watched, wait: float) -> None:
        def on_answer(answer: tuple[int, m.NodeHeard]) -> m.Event | None:
            self._listen(node, HEARTBEAT_SECONDS)
            return self._on_heartbeat(node, answer)

        def on_error(_: BaseException) -> None:
            self._knock([node])
            self._inbox.after(POLL_SECONDS, partial(self._listen, node, 0))

        if self._is_watched(node):
            call = node.actor.heartbeat.remote(wait, self._pids_on(node.machine.node_id), 0)
            self._inbox.when_done(call.future(), on_answer, on_error)

    def _on_heartbeat(self, node: _Watched, answer: tuple[int, m.NodeHeard]) -> m.Event | None:
        number, heard = answer
        if number < node.newest_answer or not self._is_watched(node):
            return None
        node.newest_answer, node.heard = number, self._inbox.now()
        node.knock_at = node.heard + KNOCK_AFTER_SECONDS
        return heard

    def _knock_at_late_nodes(self) -> None:
        self._knock([node for node in self._nodes.values() if node.knock_at <= self._inbox.now()])

    def _knock(self, late: list[_Watched]) -> None:
        if late := [node for node in late if not node.is_being_knocked]:
            for node in late:
                node.is_being_knocked = True
            threading.Thread(target=self._knock_aside, args=(late, self._inbox.now()), daemon=True).start()

    def _knock_aside(self, late: list[_Watched], since: float) -> None:
        answers = nodes.knock(
            {each.machine.node_id: (each.machine.address, each.machine.port) for each in late}
        )
        with contextlib.suppress(Exception):  # Ray may be shutting down
            if any(since - node.heard > ASK_RAY_AFTER_SECONDS for node in late):
                answers |= dict.fromkeys(answers.keys() - nodes.living().keys(), "refused")
        for node in late:
            self._inbox.soon(partial(self._on_knock, node, answers[node.machine.node_id], since))

    def _on_knock(self, node: _Watched, answer: nodes.Answer, since: float) -> m.Event | None:
        node.is_being_knocked = False
        if answer == "accepted":
            node.knock_at = max(node.knock_at, self._inbox.now() + HEARTBEAT_SECONDS)
            return None
        name = node.machine.node_id
        return m.NodeDied(name) if answer == "refused" else m.NodeUnreachable(name, since)

    def _watch_drains(self) -> None:
        known: dict[str, int] = {}
        while not self._is_closed.wait(POLL_SECONDS):
            with contextlib.suppress(Exception):
                if (deadlines := nodes.draining()) != known:
                    known = deadlines
                    self._inbox.soon(partial(self._on_drain, deadlines))
                    self._inbox.put(
                        m.Draining({node: ms / 1000 or math.inf for node, ms in deadlines.items()})
                    )
