"""Who may train: admits each newcomer, warms it up, asks for more, and lets the useless go."""

import math
from collections import Counter
from collections.abc import Callable, Collection

from forge_ray.elastic import messages as m
from forge_ray.elastic.event_log import EventLog
from forge_ray.elastic.group import ALL_FROZEN_SECONDS, LEAVE_SECONDS, ROWS_STEPS, CanSpare
from forge_ray.elastic.health import Health
from forge_ray.elastic.links import Links
from forge_ray.elastic.liveness import LATE_SECONDS, SILENCE_LIMIT_SECONDS, Liveness, Node, Outbox, Worker
from forge_ray.elastic.status import Failure, Machine
from forge_ray.errors import ForgeError

# With no max_workers, this many more than have come are asked for.
LOOKAHEAD = 8
FAILED_STARTS_OF_A_BUG = 3
# A node that has lost its worker usually gets another soon, which would need the snapshot actor again.
LINGER_SECONDS = 10


class Membership:
    def __init__(
        self,
        settings: m.Settings,
        liveness: Liveness,
        links: Links,
        health: Health,
        log: EventLog,
        outbox: Outbox,
    ) -> None:
        self._settings, self._liveness, self._links = settings, liveness, links
        self._health, self._log, self._outbox = health, log, outbox
        self.draining: dict[str, float] = {}  # the deadline of each node
        self.problem: ForgeError | None = None  # why no worker will ever start
        self._has_trained = False
        self._tier = settings.lowest_tier
        self._has_newcomers = False
        self._avoided: set[str] = set()
        self._told_to_warm_up: dict[Worker, float] = {}  # when
        self._leftovers: dict[Worker, float] = {}  # since when each has been told to abort
        self._died_warming: list[tuple[Worker, Failure]] = []
        self._failed_starts: list[float] = []  # when each round of them began
        self._request: m.RequestWorkers | None = None
        self._unused_since: dict[Node, float] = {}

    # News.

    def note_draining(self, deadlines: dict[str, float]) -> None:
        self.draining = deadlines

    def note_training(self) -> None:
        self._has_trained = True

    def admit(self, event: m.WorkerArrived) -> None:
        machine, self._request = event.machine, None
        if machine.node_id in self._avoided:
            return self._outbox.send(m.ReleaseWorker(event.worker))
        if machine.node_id not in self._liveness.nodes:
            self._outbox.send(m.WatchNode(machine))
        self._liveness.add_worker(event.worker, machine, event.tier)
        if machine.node_is_named_in(self._settings.exclude):
            self._avoid(machine, ", which cluster.exclude names.")
        elif event.tier.level < self._tier:
            self._avoid(machine, f": {event.tier.why_left_out}")
        elif event.refusal:
            self._refuse(machine, event.refusal)
        else:
            self._has_newcomers = True
            self._announce_quarantine(machine)
        return None

    def bury(self, event: m.WorkerDied) -> None:
        self._request, now = None, self._liveness.now
        if worker := self._liveness.workers.get(event.worker):
            self._forget(worker)
            if not worker.status.is_warm:  # judged once it is known whether its node lives
                summary = "It died while warming up."
                self._died_warming.append((worker, Failure(summary, f"{event.reason}\n{summary}", now)))
        elif event.reason and not self._liveness.has_known(event.worker):
            self._count_failed_start(event.reason, arrived=now)

    def bury_node(self, node_id: str) -> None:
        if node := self._liveness.nodes.get(node_id):
            self.release(*node.workers)
            self._release_node(node, has_died=True)

    # Who trains.

    def usable(self) -> list[Worker]:
        """Those of one tier that could train, whatever their record."""
        liveness, exclude = self._liveness, self._settings.exclude
        nodes = {node for node in liveness.nodes.values() if not self.has_departed(node)}
        allowed = [
            each
            for each in liveness.workers.values()
            if each.node in nodes
            and each.tier.level >= self._tier
            and not (exclude and each.machine.is_named_in(exclude))
        ]
        lowest = min((each.tier.level for each in allowed), default=0)
        return [each for each in allowed if each.tier.level == lowest]

    def wanted(self, ranked: Collection[Worker], suspect: Machine | None) -> list[Worker]:
        """The trusted, and as many of the others as it takes to reach min_workers."""
        self._raise_tier()
        settings, usable = self._settings, self.usable()
        distrusted = self._distrusted(usable, suspect)
        if self._links.are_broken:
            weights: Counter[str] = Counter()
            newest = max((each.status.step for each in usable if each in ranked), default=0)
            for each in usable:  # of equal sets, the more trusted wins, and then the one that is training
                weights[each.node.id] += 1_000_000 - 10_000 * (each in distrusted) + 100 * (each in ranked)
                # A cut in the middle of a commit leaves one side a step ahead.
                weights[each.node.id] += each in ranked and each.is_idle and each.status.step == newest
            cut_off = self._links.cut_off(weights)
            usable = [each for each in usable if each.node.id not in cut_off]
        trusted = [each for each in usable if each not in distrusted]
        if len(trusted) > settings.max_workers:
            trusted.sort(key=lambda each: (each not in ranked, not each.status.is_warm))
        reserve = [each for each in usable if each in distrusted]
        reserve.sort(key=lambda each: each.machine.device == (suspect and suspect.device))
        return trusted[: settings.max_workers] + reserve[: max(0, settings.min_workers - len(trusted))]

    def is_ready(self, worker: Worker) -> bool:
        liveness, node = self._liveness, worker.node
        has_store = node.store_heard > -math.inf and not liveness.store_is_silent(node)
        return (
            worker.is_idle and liveness.answers(worker) and has_store and not self._links.is_unknown(node.id)
        )

    def has_departed(self, node: Node) -> bool:
        return node.is_dead or node.id in self.draining or self._liveness.is_silent(node)

    def has_unprobed_node(self) -> bool:
        return any(self._links.is_unknown(node.id) for node in self._liveness.answering_stores())

    # Getting workers, and letting them go.

    def recruit(self, wanted: list[Worker], needed: Collection[Worker], suspect: Machine | None) -> None:
        """Let go of the useless, unless they are `needed`, warm up the wanted, and ask for more."""
        self._judge_deaths_in_warm_up()
        liveness, settings, is_wanted = self._liveness, self._settings, set(wanted)
        trusted = len(wanted) - len(self._distrusted(wanted, suspect))
        for worker in [each for each in liveness.workers.values() if each not in needed]:
            is_surplus = trusted >= settings.max_workers and worker not in is_wanted
            if not worker.status.is_warm and isinstance(failure := worker.status.outcome, Failure):
                self.release(worker)
                self._failed_to_start(worker, failure)
            elif worker.tier.level < self._tier:
                if not any(each in needed for each in worker.node.workers):
                    self._avoid(worker.machine, f": {worker.tier.why_left_out}")
                    self.release(worker)
            elif self._is_useless(worker) or (is_surplus and self._can_hand_back(worker)):
                self.release(worker)
        for worker in wanted:
            if not (worker.status.is_warm or worker.is_gone):
                self._warm_up(worker)
        most = settings.max_workers
        if not settings.asks_for_all:
            most = min(most, max(settings.min_workers, trusted + LOOKAHEAD))
        request = m.RequestWorkers(max(0, most - trusted), gang=not liveness.workers)
        if request != self._request:
            self._request = request
            self._outbox.send(request)

    def abort_leftovers(self, ended_attempt: int, can_spare: CanSpare) -> None:
        """Workers that were silent when their group ended, and answer again."""
        now = self._liveness.now
        self._leftovers = {
            each: self._leftovers.get(each, now)
            for each in self._liveness.workers.values()
            if 0 < each.status.attempt <= ended_attempt and not each.status.outcome
            if self._liveness.answers(each)
        }
        for worker, since in self._leftovers.items():
            status = worker.status
            waited = now - since - (ROWS_STEPS * status.step_seconds if status.replicas > 1 else 0)
            if waited > SILENCE_LIMIT_SECONDS or (
                waited > LEAVE_SECONDS and can_spare(list(self._leftovers))
            ):
                self.release(worker)
            else:  # named, it no longer waits for the rest of its replica
                named = frozenset([worker.rank] if waited > LATE_SECONDS else [])
                self._outbox.repeat(m.Abort(worker.id, status.attempt, named))

    def hold_too_few(self, workers: list[Worker], idle_since: float) -> None:
        """For a while. Then another job may have them."""
        since = max(idle_since, min((each.arrived for each in workers), default=math.inf))
        if self._liveness.now - since > self._settings.hold_seconds:
            need = self._settings.min_workers
            self._log.say("notice", f"Releasing {len(workers)} idle worker(s) until {need} can be had.")
            self.release(*workers)

    def release(self, *workers: Worker) -> None:
        for worker in workers:
            if not worker.is_gone:
                self._forget(worker)
                self._outbox.send(m.ReleaseWorker(worker.id))

    def release_nodes(self, is_needed: Callable[[Node], bool]) -> None:
        """A snapshot actor keeps the autoscaler from removing its node, so it goes once it has no use."""
        now = self._liveness.now
        for node in list(self._liveness.nodes.values()):
            if not node.workers:
                linger = 0 if node.id in self.draining or node.id in self._avoided else LINGER_SECONDS
                if now - self._unused_since.setdefault(node, now) >= linger and not is_needed(node):
                    self._release_node(node, has_died=False)
                continue
            self._unused_since.pop(node, None)
            if self._liveness.store_is_hung(node):
                self._liveness.forget_store(node)
                self._outbox.send(m.ReleaseNode(node.id))
                self._outbox.send(m.WatchNode(node.workers[0].machine))

    def _warm_up(self, worker: Worker) -> None:
        """Once, and again if its node was out of reach meanwhile or it takes long."""
        now, told = self._liveness.now, self._told_to_warm_up.get(worker, -math.inf)
        if self._liveness.answers(worker) and (told < worker.back or now - told > SILENCE_LIMIT_SECONDS):
            self._told_to_warm_up[worker] = now
            self._outbox.send(m.WarmUp(worker.id))

    def _forget(self, worker: Worker) -> None:
        self._liveness.remove_worker(worker)
        self._told_to_warm_up.pop(worker, None)
        self._request = None

    def _is_useless(self, worker: Worker) -> bool:
        is_frozen = worker.stopped_seconds >= ALL_FROZEN_SECONDS
        is_unwelcome = worker.node.id in self.draining or (worker.is_idle and worker.node.id in self._avoided)
        return is_unwelcome or is_frozen or self._liveness.is_mute(worker)

    def _can_hand_back(self, worker: Worker) -> bool:
        """Not one of a higher tier, or one whose device or node is bad, since Ray would hand it out again."""
        is_bad = worker.machine.is_named_in(self._settings.exclude) or self._is_quarantined(worker)
        is_sound = self._liveness.answers(worker) and not self._liveness.store_is_late(worker.node)
        return is_sound and worker.tier.level == self._tier and not is_bad

    def _release_node(self, node: Node, *, has_died: bool) -> None:
        self._liveness.remove_node(node, has_died=has_died)
        self._unused_since.pop(node, None)
        self._outbox.send(m.ReleaseNode(node.id))

    def _avoid(self, machine: Machine, why: str) -> None:
        if machine.node_id not in self._avoided:
            self._avoided.add(machine.node_id)
            self._log.say("excluded", f"Leaving out {machine}{why}", node_id=machine.node_id)
            self._outbox.send(m.AvoidNode(machine.node_id))
        if node := self._liveness.nodes.get(machine.node_id):
            unused = [each for each in node.workers if each.is_idle or not each.status.is_warm]
            self.release(*(each for each in unused if not each.held))

    def _raise_tier(self) -> None:
        if not self._has_newcomers:
            return
        self._has_newcomers, exclude = False, self._settings.exclude
        tiers = [
            each.tier for each in self._liveness.workers.values() if not each.machine.is_named_in(exclude)
        ]
        counts = Counter(tier.level for tier in tiers)
        enough = [level for level, count in counts.items() if count >= self._settings.min_workers]
        self._tier = max([self._tier, *enough])
        if len(counts) > 1 and (highest := max(tiers)).level > self._tier:
            self._log.say("notice", highest.why_idle, once=highest)

    # Bad devices.

    def blame(self, machine: Machine, what: str) -> None:
        self._health.blame(machine, what, self._liveness.now)
        self._outbox.send(m.WriteOffences(self._health.offences))
        self._announce_quarantine(machine)

    def note_straggler(self, worker: Worker, ratio: float, peers: list[Worker]) -> None:
        if self._is_quarantined(worker):  # it is known to be slow, and min_workers needs it
            return
        machines = [each.machine for each in peers]
        if self._health.note_straggler(worker.machine, ratio, machines, self._liveness.now):
            self.blame(worker.machine, "slow")

    def end_trials(self, training: list[Worker]) -> None:
        for machine in self._health.end_trials([each.machine for each in training], self._liveness.now):
            self._outbox.send(m.WriteOffences(self._health.offences))
            self._log.say("notice", f"{machine} has passed its trial, and its faults are forgotten.")

    def _distrusted(self, workers: list[Worker], suspect: Machine | None) -> set[Worker]:
        device = suspect and suspect.device
        return {each for each in workers if each.machine.device == device or self._is_quarantined(each)}

    def _is_quarantined(self, worker: Worker) -> bool:
        return self._health.quarantine_left(worker.machine, self._liveness.now) > 0

    def _announce_quarantine(self, machine: Machine) -> None:
        if left := self._health.quarantine_left(machine, self._liveness.now):
            message = (
                f"Leaving out {machine} after repeated faults, unless min_workers needs it. "
                f"It gets a trial in {left / 60:.0f} minutes."
            )
            once = (machine.device, round(self._liveness.now + left))
            self._log.say("excluded", message, once=once, node_id=machine.node_id, device=machine.device)

    # Workers that do not start.

    def _judge_deaths_in_warm_up(self) -> None:
        deaths = [
            (worker, failure)
            for worker, failure in self._died_warming
            if worker.node.id in self._liveness.nodes and not self.has_departed(worker.node)
        ]
        together = Counter(failure.time for _, failure in deaths)
        self._died_warming = []
        for worker, failure in deaths:
            if worker.node.store_heard <= failure.time:
                self._died_warming.append((worker, failure))
            else:
                self._failed_to_start(worker, failure, is_alone=together[failure.time] == 1)

    def _failed_to_start(self, worker: Worker, failure: Failure, *, is_alone: bool = True) -> None:
        machine = worker.machine
        if failure.final:
            return self._refuse(machine, failure.final)
        once = (machine.node_id, failure.summary) if failure.from_storage else None
        self._log.say("notice", f"A worker failed to start on {machine}: {failure.summary}", once=once)
        if not failure.from_storage:
            self._count_failed_start(failure.traceback, worker.arrived)
            if is_alone and any(each.status.is_warm for each in self._liveness.workers.values()):
                self.blame(machine, "failed to start")
        return None

    def _refuse(self, machine: Machine, problem: ForgeError) -> None:
        """Before the first step it is probably the job's fault, and afterwards the node's."""
        if self._has_trained:
            self._avoid(machine, f": {problem}")
        else:
            self.problem = self.problem or problem

    def _count_failed_start(self, reason: str, arrived: float) -> None:
        """Workers that started together are one try. It is the job's fault once no other may yet succeed."""
        if self._has_trained:
            return
        if not self._failed_starts or arrived > self._failed_starts[-1]:
            self._failed_starts.append(self._liveness.now)
        if len(self._failed_starts) >= FAILED_STARTS_OF_A_BUG and not any(
            each.status.is_warm or (each in self._told_to_warm_up and each.arrived <= self._failed_starts[0])
            for each in self._liveness.workers.values()
        ):
            self.problem = self.problem or ForgeError(f"Workers keep failing to start:\n{reason}")
