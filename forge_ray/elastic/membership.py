"""Who may train: admits each newcomer, warms it up, asks for more, and lets the useless go."""

import math
from collections import Counter
from collections.abc import Callable, Collection

from forge_ray.elastic.event_log import EventLog
from forge_ray.elastic.health import Health
from forge_ray.elastic.links import Links
from forge_ray.elastic.liveness import FROZEN_SECONDS, SILENCE_LIMIT_SECONDS, Liveness, Node, Worker
from forge_ray.elastic.messages import (
    Action,
    AvoidNode,
    ReleaseNode,
    ReleaseWorker,
    RequestWorkers,
    Settings,
    WarmUp,
    WatchNode,
    WorkerArrived,
    WorkerDied,
    WriteOffences,
)
from forge_ray.elastic.status import Failure, Machine
from forge_ray.errors import ForgeError

# With no max_workers, this many more than have come are asked for.
LOOKAHEAD = 8
FAILED_STARTS_OF_A_BUG = 3
IDLE_SILENCE_SECONDS = 120
# A node that has lost its worker usually gets another soon, which would need the snapshot actor again.
LINGER_SECONDS = 10


class Membership:
    def __init__(
        self,
        settings: Settings,
        liveness: Liveness,
        links: Links,
        health: Health,
        log: EventLog,
        act: Callable[[Action], None],
    ) -> None:
        self._settings, self._liveness, self._links = settings, liveness, links
        self._health, self._log, self._act = health, log, act
        self.draining: frozenset[str] = frozenset()
        self.problem: ForgeError | None = None  # why no worker will ever start
        self._has_trained = False
        self._tier = settings.lowest_tier
        self._avoided: set[str] = set()
        self._told_to_warm_up: set[int] = set()
        self._died_warming: list[tuple[Worker, str, float]] = []
        self._failed_starts = 0
        self._request: RequestWorkers | None = None
        self._last_used: dict[str, float] = {}

    def note_draining(self, nodes: frozenset[str]) -> None:
        self.draining = nodes

    def note_training(self) -> None:
        self._has_trained = True

    def admit(self, event: WorkerArrived) -> None:
        machine, self._request = event.machine, None
        if machine.node_id in self._avoided:
            return self._act(ReleaseWorker(event.worker))
        if machine.node_id not in self._liveness.nodes:
            self._act(WatchNode(machine))
        self._liveness.add_worker(event.worker, machine, event.tier)
        if machine.node_is_named_in(self._settings.exclude):
            self._avoid(machine, ", which cluster.exclude names.")
        elif event.tier.level < self._tier:
            self._avoid(machine, f": {event.tier.why_left_out}")
        elif event.refusal:
            self._refuse(machine, event.refusal)
        else:
            self._raise_tier()
            self._announce_quarantine(machine)
        return None

    def bury(self, event: WorkerDied) -> None:
        self._request = None
        if not (worker := self._liveness.workers.get(event.worker)):
            return self._count_failed_start(event.reason) if event.reason else None
        self._liveness.remove_worker(worker)
        self._told_to_warm_up.discard(worker.id)
        if not worker.status.is_warm:  # judged once it is known whether its node lives
            self._died_warming.append((worker, event.reason, self._liveness.now))
        return None

    def bury_node(self, node_id: str) -> None:
        if node := self._liveness.nodes.get(node_id):
            for worker in self._workers_on(node_id):
                self.release(worker)
            self._release_node(node, has_died=True)

    def release(self, worker: Worker) -> None:
        if not worker.is_gone:
            self._liveness.remove_worker(worker)
            self._told_to_warm_up.discard(worker.id)
            self._request = None
            self._act(ReleaseWorker(worker.id))

    def blame(self, machine: Machine, what: str) -> None:
        self._health.blame(machine, what, self._liveness.now)
        self._act(WriteOffences(self._health.offences))
        self._announce_quarantine(machine)

    def end_trials(self, training: list[Machine]) -> None:
        for machine in self._health.end_trials(training, self._liveness.now):
            self._act(WriteOffences(self._health.offences))
            self._log.say("notice", f"{machine} has passed its trial, and its faults are forgotten.")

    def wanted(self, ranked: Collection[Worker], suspect: Machine | None) -> list[Worker]:
        """The trusted, and as many of the others as it takes to reach min_workers."""
        settings, liveness = self._settings, self._liveness
        closed = {node.id for node in liveness.nodes.values() if liveness.is_silent(node)} | self.draining
        allowed = [each for each in liveness.workers.values() if each.node.id not in closed]
        if settings.exclude:
            allowed = [each for each in allowed if not each.machine.is_named_in(settings.exclude)]
        level = min((each.tier.level for each in allowed if each.tier.level >= self._tier), default=0)
        allowed = [each for each in allowed if each.tier.level == max(level, self._tier)]
        distrusted = {
            each
            for each in (allowed if suspect or self._health.offences else [])
            if self._health.quarantine_left(each.machine, liveness.now)
            or (suspect and suspect.device == each.machine.device)
        }
        if self._links.are_broken:
            weights: Counter[str] = Counter()
            for each in allowed:  # of equal sets, the one that is training stays
                weights[each.node.id] += 1_000_000 + 100 * (each in ranked) - 10_000 * (each in distrusted)
            cut_off = self._links.cut_off(weights)
            allowed = [each for each in allowed if each.node.id not in cut_off]
        trusted = [each for each in allowed if each not in distrusted]
        if len(trusted) > settings.max_workers:
            trusted.sort(key=lambda each: (each not in ranked, not each.status.is_warm))
        reserve = [each for each in allowed if each in distrusted]
        return trusted[: settings.max_workers] + reserve[: max(0, settings.min_workers - len(trusted))]

    def is_ready(self, worker: Worker) -> bool:
        has_store = worker.node.store_heard > -math.inf and not self._liveness.store_is_silent(worker.node)
        return (
            worker.is_idle
            and self._liveness.answers(worker)
            and has_store
            and not self._links.is_unknown(worker.node.id)
        )

    def recruit(self, wanted: list[Worker], ranked: Collection[Worker]) -> None:
        """Warm up the wanted, let go of the useless, and ask for more."""
        self._judge_failed_starts()
        liveness, settings, is_wanted = self._liveness, self._settings, set(wanted)
        trusted = sum(not self._health.quarantine_left(each.machine, liveness.now) for each in wanted)
        for worker in [each for each in liveness.workers.values() if each not in ranked]:
            if not worker.status.is_warm and isinstance(failure := worker.status.outcome, Failure):
                self.release(worker)
                self._failed_to_start(worker.machine, failure)
            elif worker.tier.level < self._tier:
                if all(each.node is not worker.node for each in ranked):
                    self._avoid(worker.machine, f": {worker.tier.why_left_out}")
            elif self._is_useless(worker) or (
                trusted >= settings.max_workers and worker not in is_wanted and self._is_spare(worker)
            ):
                self.release(worker)
        for worker in wanted:
            if worker.id not in self._told_to_warm_up and not worker.is_gone:
                self._told_to_warm_up.add(worker.id)
                self._act(WarmUp(worker.id))
        most = settings.max_workers
        if not settings.asks_for_all:
            most = min(most, max(settings.min_workers, trusted + LOOKAHEAD))
        request = RequestWorkers(max(0, most - trusted), gang=not liveness.workers)
        if request != self._request:
            self._request = request
            self._act(request)

    def release_nodes(self, is_needed: Callable[[Node], bool]) -> None:
        """A snapshot actor keeps the autoscaler from removing its node, so it goes once it has no use."""
        liveness, now = self._liveness, self._liveness.now
        used = {worker.node.id for worker in liveness.workers.values()}
        for node in list(liveness.nodes.values()):
            if node.id not in used:
                linger = 0 if node.id in self.draining or node.id in self._avoided else LINGER_SECONDS
                if now - self._last_used.setdefault(node.id, now) >= linger and not is_needed(node):
                    self._release_node(node, has_died=False)
                continue
            self._last_used.pop(node.id, None)
            is_hung = liveness.silence(max(node.store_heard, node.arrived)) > SILENCE_LIMIT_SECONDS
            if (
                is_hung
                and node.heard - max(node.store_heard, node.arrived) > SILENCE_LIMIT_SECONDS
                and not liveness.is_late(node)
            ):
                liveness.forget_store(node)
                self._act(ReleaseNode(node.id))
                self._act(WatchNode(self._workers_on(node.id)[0].machine))

    def _workers_on(self, node_id: str) -> list[Worker]:
        return [worker for worker in self._liveness.workers.values() if worker.node.id == node_id]

    def _is_useless(self, worker: Worker) -> bool:
        is_mute = self._liveness.silence(worker.heard) > IDLE_SILENCE_SECONDS and not self._liveness.is_late(
            worker.node
        )
        return worker.node.id in self.draining or is_mute or worker.stopped_seconds >= 3 * FROZEN_SECONDS

    def _is_spare(self, worker: Worker) -> bool:
        """Not one that holds a bad device, which Ray would hand out again, or one of a higher tier."""
        return (
            self._liveness.answers(worker)
            and worker.tier.level == self._tier
            and not worker.machine.is_named_in(self._settings.exclude)
            and not self._health.quarantine_left(worker.machine, self._liveness.now)
        )

    def _release_node(self, node: Node, *, has_died: bool) -> None:
        self._liveness.remove_node(node, has_died=has_died)
        self._last_used.pop(node.id, None)
        self._act(ReleaseNode(node.id))

    def _avoid(self, machine: Machine, why: str) -> None:
        if machine.node_id not in self._avoided:
            self._avoided.add(machine.node_id)
            self._log.say("excluded", f"Leaving out {machine}{why}", node_id=machine.node_id)
            self._act(AvoidNode(machine.node_id))
        for worker in self._workers_on(machine.node_id):
            if worker.is_idle or not worker.status.is_warm:
                self.release(worker)

    def _raise_tier(self) -> None:
        exclude = self._settings.exclude
        tiers = [
            each.tier for each in self._liveness.workers.values() if not each.machine.is_named_in(exclude)
        ]
        counts = Counter(tier.level for tier in tiers)
        self._tier = max(
            [self._tier, *(level for level in counts if counts[level] >= self._settings.min_workers)]
        )
        if len(counts) > 1 and (highest := max(tiers)).level > self._tier:
            self._log.say("notice", highest.why_idle, once=highest)

    def _announce_quarantine(self, machine: Machine) -> None:
        if left := self._health.quarantine_left(machine, self._liveness.now):
            message = (
                f"Leaving out {machine} after repeated faults, unless min_workers needs it. "
                f"It gets a trial in {left / 60:.0f} minutes."
            )
            once = (machine.device, round(self._liveness.now + left))
            self._log.say("excluded", message, once=once, node_id=machine.node_id, device=machine.device)

    def _judge_failed_starts(self) -> None:
        undecided = []
        for worker, reason, when in self._died_warming:
            node = worker.node
            if (
                node.id in self.draining
                or node.id not in self._liveness.nodes
                or self._liveness.is_silent(node)
            ):
                continue
            if node.store_heard <= when:
                undecided.append((worker, reason, when))
            else:
                summary = "It died while warming up."
                self._failed_to_start(worker.machine, Failure(summary, f"{reason}\n{summary}", when))
        self._died_warming = undecided

    def _failed_to_start(self, machine: Machine, failure: Failure) -> None:
        if failure.final:
            return self._refuse(machine, failure.final)
        self._log.say("notice", f"A worker failed to start on {machine}: {failure.summary}")
        if not failure.from_storage:
            self._count_failed_start(failure.traceback)
            if any(each.status.is_warm for each in self._liveness.workers.values()):
                self.blame(machine, "failed to start")
        return None

    def _refuse(self, machine: Machine, problem: ForgeError) -> None:
        """Before the first step it is probably the job's fault, and afterwards the node's."""
        if self._has_trained:
            self._avoid(machine, f": {problem}")
        else:
            self.problem = self.problem or problem

    def _count_failed_start(self, reason: str) -> None:
        self._failed_starts += 1
        others_work = self._has_trained or any(
            each.status.is_warm for each in self._liveness.workers.values()
        )
        if self._failed_starts >= FAILED_STARTS_OF_A_BUG * self._settings.min_workers and not others_work:
            self.problem = self.problem or ForgeError(f"Workers keep failing to start:\n{reason}")
