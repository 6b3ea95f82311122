"""Which nodes can talk to each other. Links are probed only when a group stalls or fails without a cause."""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping

from forge_ray.elastic.liveness import Liveness, Node, Outbox
from forge_ray.elastic.messages import LinksProbed, ProbeLinks

PROBE_SECONDS = 5.0
# While a group trains beside a broken link, to see whether it has been mended.
REPROBE_SECONDS = 30.0
# Beyond this many kinds of node with broken links, the worst are dropped without a search.
MOST_SEARCHED = 14


class Links:
    def __init__(self, liveness: Liveness, outbox: Outbox) -> None:
        self._liveness, self._outbox = liveness, outbox
        self.probed_since = -math.inf  # when the last finished probe began
        self._probe = 0
        self._began: float | None = None
        self._ended = -math.inf
        self._asked: set[str] = set()
        self._answers: dict[str, frozenset[str]] = {}
        # Nodes whose links are broken alike stand or fall together, so a partition is two kinds at any size.
        self._kind_of: dict[str, int] = {}
        self._conflicts: dict[int, set[int]] = {}
        self._last_choice: tuple[dict[int, float], set[int]] = ({}, set())

    @property
    def are_broken(self) -> bool:
        return bool(self._conflicts)

    def is_unknown(self, node: str) -> bool:
        """While some links are broken, a new node's must be probed first."""
        return self.are_broken and node not in self._kind_of

    def reached_by(self, nodes: Collection[Node], others: list[Node]) -> list[Node]:
        """Those of `others` that all of `nodes` can talk to."""
        kinds = {self._kind_of.get(node.id, -1) for node in nodes}
        barred = {other for kind in kinds for other in self._conflicts.get(kind, ())}
        return [node for node in others if self._kind_of.get(node.id) not in barred]

    def broken_among(self, nodes: list[Node]) -> tuple[Node, Node] | None:
        """Two of them that cannot talk."""
        one_of_each = {self._kind_of.get(node.id, -1): node for node in reversed(nodes)}
        for kind, node in reversed(one_of_each.items()):
            for other in sorted(self._conflicts.get(kind, set()) & one_of_each.keys()):
                return node, one_of_each[other]
        return None

    def probe(self, *, unless_within: float) -> None:
        liveness = self._liveness
        if self._began is None and liveness.now - self._ended >= unless_within:
            nodes = [node for node in liveness.nodes.values() if not liveness.is_late(node)]
            self._probe += 1
            self._began, self._asked = liveness.now, {node.id for node in nodes}
            # One whose snapshot actor is silent will not answer, but the others can tell of it.
            self._answers = {node.id: frozenset() for node in nodes if liveness.store_is_silent(node)}
            self._outbox.send(ProbeLinks(self._probe, [node.id for node in nodes]))

    def hear(self, event: LinksProbed) -> None:
        if event.probe == self._probe and self._began is not None:
            self._answers[event.node] = event.unreachable

    def conclude(self) -> None:
        """A node that has not answered is left to the test for silence."""
        now, have_all_answered = self._liveness.now, len(self._answers) >= len(self._asked)
        if self._began is None or (not have_all_answered and now - self._began < PROBE_SECONDS):
            return
        self.probed_since, self._began, self._ended = self._began, None, now
        findings = {unreachable: number for number, unreachable in enumerate(set(self._answers.values()))}
        named_in = defaultdict(list)
        for unreachable, number in findings.items():
            for node in unreachable:
                named_in[node].append(number)
        kinds: dict[tuple[int, tuple[int, ...]], int] = {}
        self._kind_of = {
            node: kinds.setdefault((findings[unreachable], tuple(named_in[node])), len(kinds))
            for node, unreachable in self._answers.items()
        }
        by_finding = defaultdict(list)
        for (finding, _), kind in kinds.items():
            by_finding[finding].append(kind)
        self._conflicts, self._last_choice = {}, ({}, set())
        for (_, named_by), kind in kinds.items():
            for other in (other for finding in named_by for other in by_finding[finding]):
                self._conflicts.setdefault(kind, set()).add(other)
                self._conflicts.setdefault(other, set()).add(kind)

    def cut_off(self, weights: Mapping[str, float]) -> set[str]:
        """The nodes outside the heaviest set in which all can talk."""
        if not self.are_broken:
            return set()
        by_kind: dict[int, float] = defaultdict(float)
        for node, weight in weights.items():
            if (kind := self._kind_of.get(node, -1)) in self._conflicts:
                by_kind[kind] += weight
        if by_kind != self._last_choice[0]:
            self._last_choice = (by_kind, by_kind.keys() - self._heaviest(set(by_kind), by_kind))
        return {node for node in weights if self._kind_of.get(node) in self._last_choice[1]}

    def _heaviest(self, kinds: set[int], weights: Mapping[int, float]) -> set[int]:
        rivals = {kind: self._conflicts[kind] & kinds for kind in sorted(kinds)}

        def trouble(kind: int) -> float:
            return sum(weights[rival] for rival in rivals[kind]) / weights[kind]

        while len(contested := [kind for kind in rivals if rivals[kind]]) > MOST_SEARCHED:
            worst = max(contested, key=trouble)
            for rival in rivals.pop(worst):
                rivals[rival].discard(worst)
        if not contested:
            return set(rivals)
        worst = max(contested, key=trouble)
        choices = [rivals.keys() - {worst}, rivals.keys() - rivals[worst]]
        return max(
            (self._heaviest(choice, weights) for choice in choices),
            key=lambda chosen: sum(weights[kind] for kind in chosen),
        )
