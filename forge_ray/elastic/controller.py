"""Decides when a group forms, resizes and ends: events and the time go in, and actions come out.

It never blocks, and touches neither Ray nor storage, so tests/elastic can simulate a cluster around it.
Each step does one of three things: it watches a group, takes stock of one that has ended, or forms the next.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Literal

from forge_ray.checkpoint.catalog import LastSave
from forge_ray.elastic import messages as m
from forge_ray.elastic.event_log import EventLog, describe_failure
from forge_ray.elastic.failures import FailurePolicy
from forge_ray.elastic.group import Group
from forge_ray.elastic.health import Health, Offence
from forge_ray.elastic.links import PROBE_SECONDS, Links
from forge_ray.elastic.liveness import LATE_SECONDS, SILENCE_LIMIT_SECONDS, Liveness, Node, Worker
from forge_ray.elastic.membership import Membership
from forge_ray.elastic.recovery import Recovery
from forge_ray.elastic.scaling import GATHER_SECONDS, ScaleUpPolicy
from forge_ray.errors import ForgeError, Interrupted

# A resize by choice waits this long for a checkpoint in progress, which it would otherwise drop.
SAVE_SECONDS = 120
# A function without `steps` can only leave at a checkpoint of its own. A stop waits this long for one.
STOP_SECONDS = 60


class TooFewWorkers(ForgeError):
    """cluster.wait_seconds have passed."""


class Controller:
    def __init__(
        self, settings: m.Settings, last_save: LastSave, offences: Sequence[Offence], now: float
    ) -> None:
        self._settings = settings
        self._actions: list[m.Action] = []
        self._liveness, self._links, self._health = (
            Liveness(settings.head_node, now),
            Links(),
            Health(offences),
        )
        self._log = EventLog(settings, self._act)
        self._members = Membership(settings, self._liveness, self._links, self._health, self._log, self._act)
        self._recovery = Recovery(self._liveness, last_save)
        self._failures, self._scale_up = FailurePolicy(settings), ScaleUpPolicy()
        self._group: Group | None = None  # running, or on its way out
        self._last: Group | None = None  # ended
        self._is_judged = True
        self._attempt = self._announced = self._storage_fenced = 0
        self._first_nodes: set[Node] = set()
        self._must_check_gpus = settings.check_gpus
        self._must_regroup = self._is_finished = False
        self._ending: Literal["finished", "stopped"] | ForgeError | None = None
        self._ending_since = math.inf
        self._failed_saves_before_ending = 0
        self._idle_since = now
        self._few_since = self._could_resize_since = math.inf
        self._sent: dict[object, float] = {}

    def step(self, events: Iterable[m.Event], now: float) -> list[m.Action]:
        """Call with every event, and a few times a second without. `now` is a Unix time that never jumps."""
        if self._is_finished:
            return []
        self._liveness.advance(now)
        for event in events:
            self._hear(event)
        self._links.conclude(now)
        if self._members.problem:
            self._end_with(self._members.problem)
        if self._settings.head_node in self._members.draining:
            self._end_with(Interrupted("The head node is being drained. The run is saved."))
        if self._group:
            self._watch(self._group)
        if not self._group and self._take_stock():
            self._finish() if self._ending else self._form()
        self._abort_leftovers()
        if self._links.are_broken:
            self._probe_links(unless_within=PROBE_SECONDS)
        actions, self._actions = self._actions, []
        return actions

    def _hear(self, event: m.Event) -> None:
        group = self._group
        match event:
            case m.WorkerHeard():
                self._liveness.worker_heard(event)
            case m.NodeHeard():
                self._liveness.node_heard(event)
            case m.NodeUnreachable():
                self._liveness.node_unreachable(event)
            case m.WorkerArrived():
                self._members.admit(event)
            case m.WorkerDied():
                self._members.bury(event)
            case m.NodeDied():
                self._members.bury_node(event.node)
            case m.Draining():
                self._members.note_draining(event.nodes)
            case m.LinksProbed():
                self._links.hear(event)
            case m.SaveEnded():
                self._recovery.save_ended(event)
                self._log.save_ended(event)
            case m.StorageFenced():
                self._storage_fenced = max(self._storage_fenced, event.attempt)
            case m.StartFailed() if group and group.attempt == event.attempt and not group.is_broken:
                group.fail_to_start(event.failure)
            case m.Straggling() if group and group.attempt == event.attempt:
                machines = [worker.machine for worker in group.workers]
                if self._health.note_straggler(
                    machines[event.rank], event.ratio, machines, self._liveness.now
                ):
                    self._members.blame(machines[event.rank], "slow")
            case m.Requested("stop"):
                self._end_with("stopped")
            case m.Requested("regroup"):
                self._must_regroup = group is not None

    # While there is a group.

    def _watch(self, group: Group) -> None:
        group.update()
        self._follow_progress(group)
        for worker in group.lose_frozen():
            self._members.release(worker)
        if group.over_since is None and not group.is_broken and len(group.inside()) == len(group.workers):
            self._tend(group)
        if group.is_broken or len(group.inside()) < len(group.workers):
            self._wind_up(group)

    def _follow_progress(self, group: Group) -> None:
        first = group.statuses[0]
        self._recovery.saw_save(first.last_save)
        for machine, what in self._failures.note_progress(group.step):
            self._members.blame(machine, what)
        if first.first_step_began is not None and self._announced < group.attempt:
            self._announced = group.attempt
            self._log.group_began(group)
            self._members.note_training()
            self._must_check_gpus &= len(group.workers) == 1
            self._scale_up.regrouped(first.start_seconds, self._liveness.now)

    def _tend(self, group: Group) -> None:
        """The group is complete, as far as anyone knows."""
        liveness, members, first = self._liveness, self._members, group.statuses[0]
        ranked = set(group.workers)
        wanted = members.wanted(ranked, self._failures.suspect)
        silent = [node for node in group.nodes if liveness.is_silent(node)]
        has_begun = first.first_step_began is not None
        # Starting a replacement any sooner would only slow the regroup down.
        if has_begun or silent or liveness.now - group.formed > GATHER_SECONDS:
            members.recruit(wanted, ranked)
            members.release_nodes(
                lambda node: not first.has_own_snapshot and self._recovery.holds_unsaved(node)
            )
            members.end_trials([worker.machine for worker in group.workers] if self._health.offences else [])
        if silent and group.stall > LATE_SECONDS:  # a group that moves has no trouble with them
            self._weigh_silence(group, silent, wanted)
        elif group.stall > LATE_SECONDS + 2 * min(group.step_seconds, 1):
            self._find_hang(group)
        if self._ending:
            self._ask_to_leave(group, durably=True)
            has_waited = liveness.now - self._ending_since > STOP_SECONDS
            if not first.uses_steps and (has_waited or members.problem):
                group.call_off()
        elif draining := [node for node in group.nodes if node.id in members.draining]:
            for node in draining:
                self._log.drain(group, node)
            self._ask_to_leave(
                group, durably=any(members.draining.issuperset(each) for each in first.holders or [[]])
            )
        elif self._must_regroup or (has_begun and self._should_resize(group, wanted)):
            self._ask_to_leave(group, durably=False)
            if self._must_regroup and not first.uses_steps:
                group.call_off()

    def _weigh_silence(self, group: Group, silent: list[Node], wanted: list[Worker]) -> None:
        """A silent node may come back, so the group is given up only for something better."""
        liveness = self._liveness
        ranked = set(group.workers)
        at_hand = [each for each in wanted if each in ranked or self._members.is_ready(each)]
        may_be_training = all(map(liveness.is_late, group.nodes))
        is_hopeless = liveness.now - min(node.heard for node in silent) > SILENCE_LIMIT_SECONDS
        has_enough = sum(not liveness.is_late(each.node) for each in at_hand) >= self._settings.min_workers
        if is_hopeless or (has_enough and not may_be_training and not self._recovery.is_worth_waiting()):
            group.lose_silent()
        elif liveness.now - max(node.heard for node in silent) > PROBE_SECONDS:
            self._log.waiting_for_silent(group, silent)
            if not may_be_training:
                self._actions += self._recovery.save()

    def _find_hang(self, group: Group) -> None:
        if self._broken_link(group) and self._links.probed_since >= group.moved:
            return group.give_up()
        if len(group.nodes) > 1:
            self._probe_links(unless_within=max(PROBE_SECONDS, group.stall / 2))
        if self._links.probed_since >= group.moved or len(group.nodes) == 1:
            for worker in group.lose_stuck():
                self._members.release(worker)
        return None

    def _should_resize(self, group: Group, wanted: list[Worker]) -> bool:
        """For a warm newcomer, or to be rid of a device."""
        now, first, ranked = self._liveness.now, group.statuses[0], set(group.workers)
        probation = self._scale_up.probation(now)
        better = {
            each
            for each in wanted
            if each in ranked
            or (
                self._members.is_ready(each)
                and self._scale_up.is_paid_back(now)
                and now - each.node.arrived >= probation
            )
        }
        if (
            better == ranked
            or len(better) < self._settings.min_workers
            or not (first.uses_steps or first.reports_checkpoints)
            or any(map(self._liveness.is_late, group.nodes))
        ):
            return False
        self._could_resize_since = min(self._could_resize_since, now)
        is_saving = any(status.is_saving for status in group.statuses)
        all_are_ready = all(each in ranked or self._members.is_ready(each) for each in wanted)
        has_gathered = self._scale_up.gather(all_are_ready=all_are_ready, now=now)
        return has_gathered and not (is_saving and now - self._could_resize_since < SAVE_SECONDS)

    def _ask_to_leave(self, group: Group, *, durably: bool) -> None:
        """One rank's flag is enough."""
        begun = (each for each in group.workers if each.status.attempt == group.attempt)
        if worker := next(filter(self._liveness.answers, begun), None):
            self._repeat(m.AskToLeave(worker.id, group.attempt, durably))

    def _wind_up(self, group: Group) -> None:
        group.end()
        group.lose_silent()
        for worker in group.lose_slow_leavers():
            self._members.release(worker)
        inside = group.inside()
        for rank in inside if group.is_broken else []:
            self._repeat(m.Abort(group.workers[rank].id, group.attempt))
        if not inside:
            has_finished = all(status.outcome == "finished" for status in group.statuses)
            self._group, self._last, self._is_judged = None, group, has_finished
            self._idle_since, self._sent = self._liveness.now, {}
            self._log.group_ended(group)
            self._act(
                m.EndGroup(
                    group.attempt, {rank: each.what for rank, each in group.lost.items()}, has_finished
                )
            )
            if has_finished:
                self._ending = "finished"

    # Between groups.

    def _take_stock(self) -> bool:
        """True once the last group's stores are fenced, and its end is explained."""
        group, liveness = self._last, self._liveness
        if not group or self._ending == "finished":
            return True
        ranked = set(group.nodes)
        unfenced = [
            node.id
            for node in self._recovery.answering()
            if node.fenced < group.attempt and (node in ranked or node.inventory)
        ]
        if unfenced:
            if self._is_due("fence"):
                self._act(m.FenceStores(group.attempt, unfenced))
            return False
        if self._is_judged:
            return True
        departed = {node.id for node in group.nodes if node.is_dead or liveness.is_silent(node)}
        departed |= self._members.draining
        if group.has_no_known_cause and self._links.probed_since < group.moved and not self._ending:
            self._probe_links(unless_within=0)
            return False
        self._is_judged = True
        for node in group.nodes:
            if node.id in departed and node not in self._first_nodes:
                self._scale_up.node_left(liveness.now - node.arrived, liveness.now)
        if group.is_broken and not group.was_called_off:
            self._judge(group, departed)
        return True

    def _judge(self, group: Group, departed: set[str]) -> None:
        link = self._broken_link(group)
        story = describe_failure(group, departed, link)
        usable = [worker.machine for worker in self._members.wanted((), None)]
        verdict = self._failures.judge(
            group, story, departed, has_broken_link=link is not None, usable=usable, now=self._liveness.now
        )
        if not any(failure.final for failure in group.failures.values()):
            self._log.fault(group, story)
        for machine, what in verdict.blamed:
            self._members.blame(machine, what)
        if verdict.is_new_suspect:
            self._log.say("notice", f"It happened again. Trying once without {self._failures.suspect}.")
        if verdict.end:
            self._end_with(verdict.end)

    def _form(self) -> None:
        settings, members, now = self._settings, self._members, self._liveness.now
        veterans = set(self._last.workers if self._last else ())
        wanted = members.wanted(veterans, self._failures.suspect)
        ready = [worker for worker in wanted if members.is_ready(worker)]
        probation = self._scale_up.probation(now)
        proven = [each for each in ready if each.status.attempt or now - each.node.arrived >= probation]
        workers = proven if len(proven) >= settings.min_workers else ready
        if len(workers) >= settings.min_workers and (
            self._attempt or self._scale_up.gather(all_are_ready=len(ready) == len(wanted), now=now)
        ):
            self._start(workers)
        if not self._group:
            members.recruit(wanted, ())
            members.release_nodes(self._recovery.holds_unsaved)
            if len(wanted) < settings.min_workers:
                self._wait_for_workers(wanted)

    def _start(self, workers: list[Worker]) -> None:
        """Unless newer state than they can load is about to come within their reach."""
        recovery, last = self._recovery, self._last
        if recovery.is_worth_waiting():
            return
        snapshot = recovery.reachable_from(
            self._links.all_reach({worker.node.id for worker in workers}, self._liveness.nodes)
        )
        if recovery.step_of(recovery.unsaved()) > recovery.step_of(snapshot) or (
            recovery.is_saving and not snapshot
        ):
            self._actions += recovery.save()
            return
        if last and self._is_due("storage fence", every=math.inf):
            self._act(m.FenceStorage(last.attempt))
        if last and last.may_still_train and self._storage_fenced < last.attempt:
            return
        self._attempt += 1
        workers = sorted(workers, key=lambda worker: (worker.node.arrived, worker.node.id))
        self._group = group = Group(self._attempt, workers, self._liveness, last.step_seconds if last else 0)
        self._first_nodes = self._first_nodes or set(self._liveness.nodes.values())
        self._few_since = self._could_resize_since = math.inf
        self._must_regroup = False
        self._scale_up.group_formed()
        check_gpus = self._must_check_gpus and len(workers) > 1 and workers[0].machine.gpu_name is not None
        self._act(
            m.StartGroup(
                group.attempt, [each.id for each in workers], snapshot, recovery.last_save, check_gpus
            )
        )

    def _wait_for_workers(self, wanted: list[Worker]) -> None:
        settings, now = self._settings, self._liveness.now
        waited, have = now - self._idle_since, len(wanted)
        self._actions += self._recovery.save()
        self._log.waiting(have, waited)
        self._few_since = min(self._few_since, now) if have else math.inf
        if waited > settings.wait_seconds:
            message = (
                f"Gave up after {waited:.0f} s (cluster.wait_seconds) with {have} of {settings.min_workers} "
                "workers (cluster.min_workers)."
            )
            self._end_with(TooFewWorkers(message))
        elif now - self._few_since > settings.hold_seconds and not self._recovery.unsaved():
            self._log.say(
                "notice", f"Releasing {have} idle worker(s) until {settings.min_workers} can be had."
            )
            for worker in wanted:
                self._members.release(worker)

    def _finish(self) -> None:
        """However the run ends, what is only in memory is saved first."""
        recovery, ending = self._recovery, self._ending
        assert ending
        if ending != "finished" and (recovery.is_saving or recovery.unsaved() or recovery.is_worth_waiting()):
            if recovery.failed_saves == self._failed_saves_before_ending:
                self._actions += recovery.save()
                return
            if ending == "stopped" or isinstance(ending, Interrupted):
                ending = ForgeError("The job had to end, and its last steps could not be saved.")
        self._is_finished = True
        self._act(m.Finish(ending))

    # At any time.

    def _end_with(self, ending: Literal["stopped"] | ForgeError) -> None:
        if not self._ending:
            self._ending, self._ending_since = ending, self._liveness.now
            self._failed_saves_before_ending = self._recovery.failed_saves

    def _abort_leftovers(self) -> None:
        """Workers that were silent when their group ended."""
        ended = self._last.attempt if self._last else 0
        for worker in self._liveness.workers.values():
            if (
                0 < worker.status.attempt <= ended
                and not worker.status.outcome
                and self._liveness.answers(worker)
            ):
                self._repeat(m.Abort(worker.id, ended))

    def _broken_link(self, group: Group) -> tuple[Node, Node] | None:
        if not self._links.are_broken:
            return None
        ids = [node.id for node in group.nodes]
        reached = self._links.all_reach(ids, ids)
        if not (one := next((node for node in group.nodes if node.id not in reached), None)):
            return None
        return one, next(node for node in group.nodes if not self._links.can_talk(one.id, node.id))

    def _probe_links(self, *, unless_within: float) -> None:
        liveness = self._liveness
        nodes = [node.id for node in self._recovery.answering() if not liveness.is_late(node)]
        self._actions += self._links.probe(nodes, liveness.now, unless_within=unless_within)

    def _repeat(self, action: m.Action) -> None:
        if self._is_due((type(action), action)):
            self._act(action)

    def _is_due(self, key: object, every: float = LATE_SECONDS) -> bool:
        if is_due := key not in self._sent or self._liveness.now - self._sent[key] >= every:
            self._sent[key] = self._liveness.now
        return is_due

    def _act(self, action: m.Action) -> None:
        self._actions.append(action)
