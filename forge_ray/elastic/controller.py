"""Decides when a group forms, resizes and ends: events and the time go in, and actions come out.

It never blocks, and touches neither Ray nor storage, so tests/elastic can simulate a cluster around it.
A fault goes down this file: `_watch` sees the group break, `_wind_up` gets its ranks out, `_take_stock`
fences the snapshot stores and finds the cause, and `_form` starts the next group.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Literal

from forge_ray.checkpoint.catalog import LastSave
from forge_ray.elastic import messages as m
from forge_ray.elastic.copies import Replica, replicas_on
from forge_ray.elastic.event_log import EventLog, describe_failure
from forge_ray.elastic.failures import FailurePolicy
from forge_ray.elastic.group import SLOW_PHASE_SECONDS, Group
from forge_ray.elastic.health import Health, Offence
from forge_ray.elastic.links import PROBE_SECONDS, REPROBE_SECONDS, Links
from forge_ray.elastic.liveness import (
    LATE_SECONDS,
    PAUSED_SECONDS,
    SILENCE_LIMIT_SECONDS,
    Liveness,
    Node,
    Outbox,
    Worker,
)
from forge_ray.elastic.membership import Membership
from forge_ray.elastic.recovery import Recovery
from forge_ray.elastic.scaling import GATHER_SECONDS, ScaleUpPolicy
from forge_ray.errors import ForgeError, Interrupted

# A function without `steps` can only leave at a checkpoint of its own. A stop waits this long for one.
STOP_SECONDS = 60
LAST_SAVE_TRIES = 3
# That a drained node needs after its last step.
PARTING_SECONDS = 1.0

Ending = Literal["finished", "stopped"] | ForgeError


class TooFewWorkers(ForgeError):
    """cluster.wait_seconds have passed."""


class Controller:
    def __init__(
        self, settings: m.Settings, last_save: LastSave, offences: Sequence[Offence], now: float
    ) -> None:
        self._settings = settings
        self._liveness = liveness = Liveness(settings.head_node, now)
        self._outbox = outbox = Outbox(liveness)
        self._links = Links(liveness, outbox)
        self._log = EventLog(settings, outbox.send)
        self._members = Membership(settings, liveness, self._links, Health(offences), self._log, outbox)
        self._recovery = Recovery(liveness, self._links, outbox, last_save)
        self._scale_up = ScaleUpPolicy(settings, liveness, self._members)
        self._failures = FailurePolicy(settings)
        self._group: Group | None = None  # running, or on its way out
        self._last: Group | None = None  # ended
        self._announced = self._judged = 0  # attempts
        self._idle_since = now
        self._must_check_gpus = settings.check_gpus
        self._must_regroup = self._is_finished = False
        self._ending: Ending | None = None
        self._ending_since = math.inf

    def step(self, events: Iterable[m.Event], now: float) -> list[m.Action]:
        """Call with every event, and a few times a second without. `now` is a Unix time that never jumps."""
        if self._is_finished:
            return []
        self._liveness.advance(now)
        for event in events:
            self._hear(event)
        self._links.conclude()
        if self._members.problem:
            self._end_with(self._members.problem)
        if self._settings.head_node in self._members.draining:
            self._end_with(Interrupted("The head node is being drained. The run is saved."))
        if self._group:
            self._watch(self._group)
        if not self._group and self._take_stock():
            if not self._ending:
                self._form()
            if self._ending:
                self._finish(self._ending)
        self._members.abort_leftovers(self._last.attempt if self._last else 0, self._recovery.try_to_spare)
        if self._links.are_broken:
            has_spare_time = self._group and not self._members.has_unprobed_node()
            self._links.probe(unless_within=REPROBE_SECONDS if has_spare_time else PROBE_SECONDS)
        return self._outbox.take()

    def _hear(self, event: m.Event) -> None:
        group = self._group
        match event:
            case m.WorkerHeard():
                self._liveness.worker_heard(event)
                self._recovery.note_save(event.status)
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
                self._members.note_draining(event.deadlines)
            case m.LinksProbed():
                self._links.hear(event)
            case m.SaveEnded():
                self._recovery.save_ended(event)
                self._log.save_ended(event)
            case m.StorageFenced():
                self._recovery.storage_fenced(event.attempt)
            case m.StartFailed() if group and group.attempt == event.attempt and not group.is_broken:
                group.fail_to_start(event.failure)
            case m.Straggling() if group and group.attempt == event.attempt:
                self._members.note_straggler(group.workers[event.rank], event.ratio, group.workers)
            case m.Requested("stop"):
                self._end_with("stopped")
            case m.Requested("regroup"):
                self._must_regroup = group is not None

    def _wanted(self, group: Group | None) -> list[Worker]:
        suspect = self._failures.suspect
        wanted = self._members.wanted(group.ranked if group else (), suspect)
        if suspect and self._failures.is_on_last_try:
            return [each for each in wanted if each.machine.device != suspect.device]
        return wanted

    # While there is a group.

    def _watch(self, group: Group) -> None:
        group.update()
        self._recovery.note_steps(group)
        self._follow_progress(group)
        self._members.release(*group.lose_frozen(self._recovery.try_to_spare))
        if not group.is_over:
            wanted = self._wanted(group)
            self._look_after_members(group, wanted)
            self._look_into_stall(group, wanted)
            self._consider_leaving(group, wanted)
        if group.is_over:
            self._wind_up(group)

    def _follow_progress(self, group: Group) -> None:
        for machine, what in self._failures.note_progress(group):
            self._members.blame(machine, what)
        if group.has_stepped and self._announced < group.attempt:
            self._announced = group.attempt
            self._log.group_began(group)
            self._members.note_training()
            self._must_check_gpus &= len(group.workers) == 1
            self._scale_up.regrouped(group.first.start_seconds)

    def _look_after_members(self, group: Group, wanted: list[Worker]) -> None:
        # Starting a replacement any sooner would only slow the regroup down.
        is_overdue = self._liveness.now - group.formed > GATHER_SECONDS or self._failures.keeps_crashing
        if group.has_stepped or is_overdue or group.silent_nodes():
            holders = () if group.first.has_own_snapshot else self._recovery.holders()
            self._members.recruit(wanted, group.ranked.union(holders), self._failures.suspect)
            self._members.release_nodes(lambda node: self._recovery.needs(node, group))
            self._members.end_trials(group.workers)

    def _look_into_stall(self, group: Group, wanted: list[Worker]) -> None:
        """A group that moves has no trouble, whatever the head hears of it."""
        if group.silent_nodes() and self._has_replica_at_hand(group, wanted):
            group.lose_silent()
        elif group.stall > LATE_SECONDS and (silent := group.silent_nodes()):
            self._weigh_silence(group, silent, wanted)
        elif group.is_overdue:
            if len(group.nodes) > 1:
                self._links.probe(unless_within=max(PROBE_SECONDS, group.stall / 2))
                if self._links.probed_since < group.moved:
                    return
            if self._links.broken_among(group.nodes):
                group.give_up()
            elif group.has_missed_its_start:
                group.call_off()
            else:
                self._members.release(*group.lose_stuck())

    def _has_replica_at_hand(self, group: Group, wanted: list[Worker]) -> bool:
        """Then giving the unwanted up undoes nothing, so the group need not first come to wait for them."""
        if not group.has_replicas:
            return False
        just_heard = [each for each in wanted if self._liveness.was_just_heard(each.node)]
        at_hand = [each for each in just_heard if each in group.ranked or self._members.is_ready(each)]
        has_state = bool(replicas_on(group.ranked.intersection(at_hand)))
        return has_state and len(at_hand) >= self._settings.min_workers

    def _weigh_silence(self, group: Group, silent: list[Node], wanted: list[Worker]) -> None:
        """A silent node may come back, so the group is given up only for something better."""
        liveness, now = self._liveness, self._liveness.now
        may_be_training = not any(map(liveness.was_just_heard, group.nodes))
        at_hand = [
            worker
            for worker in wanted
            if not liveness.is_late(worker.node)
            and (worker in group.ranked or self._members.is_ready(worker))
        ]
        can_go_on = not may_be_training and len(at_hand) >= self._settings.min_workers
        # After a cut at the head, TCP may need as long again to wake up.
        limit = SILENCE_LIMIT_SECONDS * (2 if may_be_training else 1)
        is_hopeless = liveness.silence(min(node.heard for node in silent)) > limit
        if is_hopeless or (can_go_on and not self._recovery.is_worth_waiting()):
            group.lose_silent()
        elif now - max(node.heard for node in silent) > PAUSED_SECONDS:
            self._log.waiting_for_silent(group, silent)
            if not may_be_training:
                self._recovery.save()

    def _consider_leaving(self, group: Group, wanted: list[Worker]) -> None:
        """The graceful ways out: the run's end, a drain and a resize."""
        draining, can_leave = self._members.draining, group.first.uses_steps
        if self._ending:
            self._ask_to_leave(group, durably=True)
            has_waited = self._liveness.now - self._ending_since > STOP_SECONDS
            if not can_leave and (has_waited or self._members.problem):
                group.call_off()
        elif self._must_regroup and not can_leave:
            group.call_off()
        elif drained := [node for node in group.nodes if node.id in draining]:
            self._part_with(drained, group, wanted)
        elif self._must_regroup or self._scale_up.consider_resize(group, wanted):
            self._ask_to_leave(group, durably=False)

    def _part_with(self, drained: list[Node], group: Group, wanted: list[Worker]) -> None:
        """After the step, or at once if they would vanish in it, which takes longer to notice."""
        draining = self._members.draining
        is_urgent = min(draining[node.id] for node in drained) < group.step_is_due + PARTING_SECONDS
        if is_urgent and self._has_replica_at_hand(group, wanted):
            return group.lose_drained(drained)
        for node in drained:
            self._log.drain(group, node)
        if group.has_replicas:
            would_lose_a_shard = not replicas_on(
                each for each in group.workers if each.node.id not in draining
            )
        else:
            would_lose_a_shard = any(draining.keys() >= set(each) for each in group.first.holders or [[]])
        return self._ask_to_leave(group, durably=would_lose_a_shard)

    def _ask_to_leave(self, group: Group, *, durably: bool) -> None:
        """One rank's flag is enough."""
        begun = (each for each in group.workers if each.status.attempt == group.attempt)
        if worker := next(filter(self._liveness.answers, begun), None):
            self._outbox.repeat(m.AskToLeave(worker.id, group.attempt, durably))

    def _wind_up(self, group: Group) -> None:
        group.end()
        group.lose_silent()
        self._members.release(*group.lose_slow_leavers(self._recovery.try_to_spare))
        if inside := group.inside():
            missing = group.missing()
            for rank in inside if group.is_broken else []:
                self._outbox.repeat(m.Abort(group.workers[rank].id, group.attempt, missing))
            return
        self._group, self._last, self._idle_since = None, group, self._liveness.now
        self._must_regroup = False
        self._log.group_ended(group)
        lost = {rank: loss.what for rank, loss in group.lost.items()}
        self._outbox.send(m.EndGroup(group.attempt, lost, group.has_finished))
        if group.has_finished:
            self._ending = "finished"

    # Between groups.

    def _take_stock(self) -> bool:
        """True once the last group's stores are fenced, and its end is explained."""
        group = self._last
        if not group or group.has_finished:
            return True
        if not self._recovery.fence_stores(group):
            return False
        if self._judged < group.attempt:
            if group.has_no_known_cause and self._links.probed_since < group.moved and not self._ending:
                self._links.probe(unless_within=0)
                return False
            self._judged = group.attempt
            self._judge(group)
        return True

    def _judge(self, group: Group) -> None:
        """Every living node has answered the fence by now, so a lost node is not taken for a bad device."""
        departed = {node.id for node in group.nodes if self._members.has_departed(node)}
        self._scale_up.note_departures([node for node in group.nodes if node.id in departed])
        if not group.is_broken or group.was_called_off:
            return
        link = self._links.broken_among(group.nodes)
        story = describe_failure(group, departed, link)
        usable = [worker.machine for worker in self._members.usable()]
        unproven = {node.id for node in group.nodes if self._liveness.store_is_silent(node)}
        verdict = self._failures.judge(
            group,
            story,
            departed | unproven,
            has_broken_link=link is not None,
            usable=usable,
            now=self._liveness.now,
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
        last, members, recovery = self._last, self._members, self._recovery
        wanted = self._wanted(last)
        workers = self._scale_up.pick_group(wanted)
        if workers and recovery.prepare_start(workers, last):
            return self._start(workers)
        members.recruit(wanted, recovery.holders(), self._failures.suspect)
        members.release_nodes(lambda node: recovery.needs(node, None))
        return self._wait_for_state() if workers else self._wait_for_workers(wanted)

    def _start(self, workers: list[Worker]) -> None:
        workers = sorted(
            workers, key=lambda worker: (worker.node.arrived, worker.node.id, worker.machine.gpu_index or 0)
        )
        self._group = group = Group(workers, self._liveness, self._last)
        self._liveness.give_ranks(workers)
        self._scale_up.group_formed()
        self._recovery.group_formed(group.attempt)
        check_gpus = self._must_check_gpus and len(workers) > 1 and workers[0].machine.gpu_name is not None
        numbers, copy = [worker.id for worker in workers], self._recovery.reachable_by(workers)
        snapshot, replica = (None, copy.version) if isinstance(copy, Replica) else (copy, None)
        self._outbox.send(
            m.StartGroup(group.attempt, numbers, snapshot, self._recovery.last_save, check_gpus, replica)
        )

    def _wait_for_state(self) -> None:
        """Silent nodes are given up sooner, so a long wait is for storage."""
        waited = self._liveness.now - self._recovery.held_up_since
        if waited > SILENCE_LIMIT_SECONDS:
            self._log.say("notice", "The next group waits for storage.", once=("storage", self._idle_since))
        if waited > max(self._settings.wait_seconds, SLOW_PHASE_SECONDS):
            self._end_with(ForgeError(f"Gave up after {waited:.0f} s of waiting for storage."))

    def _wait_for_workers(self, wanted: list[Worker]) -> None:
        settings, have = self._settings, len(wanted)
        waited, limit = self._liveness.now - self._idle_since, settings.wait_seconds
        self._recovery.save()
        if have < settings.min_workers:
            if end := self._failures.lacking_workers(self._liveness.now):
                self._end_with(end)
            self._log.waiting(have, waited)
            if not (self._recovery.holders() or self._recovery.unsaved()):
                self._members.hold_too_few(wanted, self._idle_since)
        else:  # they have come, and are warming up
            have, limit = sum(map(self._members.is_ready, wanted)), max(limit, SLOW_PHASE_SECONDS)
        if waited > limit and have < settings.min_workers:
            message = (
                f"Gave up after {waited:.0f} s (cluster.wait_seconds) with {have} of {settings.min_workers} "
                "workers (cluster.min_workers)."
            )
            self._end_with(TooFewWorkers(message))

    def _finish(self, ending: Ending) -> None:
        """However the run ends, what is only in memory is saved first."""
        recovery = self._recovery
        if ending != "finished" and (recovery.is_saving or recovery.unsaved() or recovery.is_worth_waiting()):
            if recovery.failed_saves_since(self._ending_since) < LAST_SAVE_TRIES:
                return recovery.save()
            if ending == "stopped" or isinstance(ending, Interrupted):
                ending = ForgeError("The job had to end, and its last steps could not be saved.")
        self._is_finished = True
        return self._outbox.send(m.Finish(ending))

    def _end_with(self, ending: Ending) -> None:
        if not self._ending:
            self._ending, self._ending_since = ending, self._liveness.now
