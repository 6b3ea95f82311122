"""Decides when a group forms, yields and is given up. Lives in Ray Train's controller."""

import random
import time
from collections.abc import Callable
from typing import Literal

from ray.exceptions import RayError

from forge_ray.checkpoint.catalog import LastSave
from forge_ray.checkpoint.shelf import Snapshot
from forge_ray.cluster import nodes
from forge_ray.cluster.budget import Budget
from forge_ray.cluster.chronicle import Chronicle, describe_wreck
from forge_ray.cluster.group import Group, Wreck
from forge_ray.cluster.growth import Growth
from forge_ray.cluster.pool import Member
from forge_ray.cluster.roster import Assignment, Roster
from forge_ray.errors import ForgeError

POLL_SECONDS = 0.2
# Workers that start together should join together.
GATHER_SECONDS = 10
# Too few workers are held this long, so that another job can then have them.
HOLD_SECONDS = 120


class Stopped(ForgeError):
    """The run was asked to stop, and its state is saved."""


class Supervisor:
    def __init__(self, assignment: Assignment) -> None:
        self._assignment, self._cluster = assignment, assignment.job.cluster
        self._roster = Roster(assignment)
        self._chronicle = Chronicle(assignment)
        self._budget, self._growth = Budget(), Growth()
        self._group: Group | None = None
        self._attempts = 0
        self._snapshot: Snapshot | None = None
        self._last_save = assignment.last_save
        self._step_seconds = 0.0
        self._idle_since = time.monotonic()
        self._hold_until: float | None = None
        self._gathering_since: float | None = None
        self._suspect: Member | None = None
        self._first_nodes: set[str] = set()
        self.stop_requested = False

    def next_group_size(self) -> int:
        """Between groups: how many can start now, or 0."""
        roster, minimum = self._roster, self._cluster.min_workers
        if self.stop_requested:
            raise Stopped
        ready = self._ready()
        if len(ready) >= minimum and (self._attempts or self._has_gathered()):
            return len(ready)
        roster.recruit(seated=[])
        roster.listen(POLL_SECONDS)
        if len(wanted := roster.wanted()) < minimum:
            self._wait_below_minimum(len(wanted))
        return 0

    def start_group(self, train_fn: Callable) -> None:
        self._attempts += 1
        self._group = Group(self._attempts, self._ready(), self._roster)
        self._hold_until = self._gathering_since = None
        self._first_nodes = self._first_nodes or set(self._roster.node_arrivals)
        newer = self._snapshot and self._snapshot.generation.step >= self._last_save.step
        self._group.start(train_fn, self._snapshot if newer else None, self._last_save)

    def poll_group(self) -> Literal["running", "finished", "regroup"]:
        group = self._group
        assert group
        self._roster.listen(POLL_SECONDS)
        wreck = group.find_wreck(self._step_seconds)
        self._observe(group)
        if group.all_ended("finished"):
            return "finished"
        if not wreck and not group.all_ended("yielded"):
            self._steer(group)
            return "running"
        self._group, self._idle_since = None, time.monotonic()
        self._chronicle.group_ended(group)
        departed = self._take_stock(group, wreck.lost_nodes if wreck else set())
        if wreck:
            self._judge(group, wreck, departed)
        return "regroup"

    def close(self) -> None:
        """However the run ends, what is only in memory is saved first."""
        self._save_snapshot()
        self._roster.pool.release()
        self._roster.keepers.retain(set())

    def _take_stock(self, group: Group, lost_nodes: set[str]) -> set[str]:
        """Find the newest snapshot that is left. Returns the group's nodes that are gone, silent or going."""
        roster, now = self._roster, time.monotonic()
        roster.keepers.retain(roster.keepers.actors.keys() - lost_nodes)
        healthy = {member.machine.node_id for member in group.members if not member.is_gone}
        self._snapshot, answering = roster.keepers.survey(group.attempt, healthy)
        silent = roster.keepers.actors.keys() - answering - healthy
        departed = (lost_nodes | silent | roster.draining).intersection(group.node_ids)
        for node in departed - self._first_nodes:
            self._growth.node_left(now - roster.node_arrivals[node], now)
        return departed

    def _ready(self) -> list[Member]:
        """Newcomers on probation come only where min_workers needs them."""
        now, roster = time.monotonic(), self._roster
        ready = [member for member in roster.wanted() if roster.is_ready(member)]
        probation = self._growth.probation(now)
        proven = [m for m in ready if m.attempt or now - roster.node_arrivals[m.machine.node_id] >= probation]
        return proven if len(proven) >= self._cluster.min_workers else ready

    def _has_gathered(self) -> bool:
        self._gathering_since = self._gathering_since or time.monotonic()
        all_warm = all(member.status.is_warm for member in self._roster.wanted())
        return all_warm or time.monotonic() - self._gathering_since > GATHER_SECONDS

    def _wait_below_minimum(self, have: int) -> None:
        now, minimum = time.monotonic(), self._cluster.min_workers
        waited = now - self._idle_since
        is_safe = self._save_snapshot()
        if waited > self._cluster.wait_seconds:
            raise ForgeError(
                f"Gave up after {waited:.0f} s (cluster.wait_seconds) with {have} of {minimum} workers "
                f"(cluster.min_workers). {nodes.describe_shortage(self._assignment.need)}"
            )
        self._chronicle.waiting(have, waited)
        if not have:
            self._hold_until = None
        elif self._hold_until is None:
            self._hold_until = now + HOLD_SECONDS * random.uniform(0.5, 1)  # so that two jobs do not tie
        elif now > self._hold_until and is_safe:
            self._assignment.hub.event(
                "notice", f"Releasing {have} idle worker(s) until {minimum} can be had."
            )
            self._roster.pool.release()
            self._roster.keepers.retain(set())
            self._snapshot = None

    def _save_snapshot(self) -> bool:
        """True if storage has the newest state."""
        if not self._snapshot or (step := self._snapshot.generation.step) <= self._last_save.step:
            return True
        try:
            self._roster.keepers.save(self._snapshot, self._assignment.submission)
        except (RayError, OSError, ForgeError) as error:
            self._chronicle.could_not_save(step, error)
            self._snapshot, _ = self._roster.keepers.survey(self._attempts, set())
            return False
        self._last_save = LastSave(step, time.time())
        self._assignment.hub.event("checkpoint", f"Saved step {step} from its snapshot.", step=step)
        return True

    def _observe(self, group: Group) -> None:
        first = group.statuses[0]
        self._last_save = first.last_save or self._last_save
        self._step_seconds = first.step_seconds or self._step_seconds
        if first.first_step_began and self._chronicle.group_began(group):
            self._roster.has_trained = True
            self._growth.regrouped(first.first_step_began - group.formed, time.monotonic())
        if first.has_own_snapshot or (
            self._snapshot and self._last_save.step > self._snapshot.generation.step
        ):
            self._snapshot = None
        if self._budget.is_passed(group.step):
            if self._suspect:  # the step went through without it
                self._roster.blame(self._suspect.machine, "raised an error that others did not")
            self._budget.reset()
            self._suspect = self._roster.suspect = None

    def _steer(self, group: Group) -> None:
        """Ask the group to yield for what is known ahead."""
        roster, statuses, now = self._roster, group.statuses, time.monotonic()
        if self.stop_requested:
            return group.ask_to_leave(durably=True)
        if draining := roster.draining.intersection(group.node_ids):
            self._chronicle.yielding_for_drain(group, draining)
            holders = statuses[0].holders
            return group.ask_to_leave(durably=not holders or any(draining >= set(each) for each in holders))
        if not statuses[0].first_step_began:
            return None  # starting a replacement now would only slow the regroup down
        paces = [(m.machine, s.compute_per_token) for m, s in zip(group.members, statuses, strict=True)]
        for machine in roster.offenders.lastingly_slow([(m, pace) for m, pace in paces if pace], now):
            roster.blame(machine, "slow")
        roster.recruit(seated=group.members)
        if self._snapshot is None:
            roster.keepers.retain({member.machine.node_id for member in roster.pool.arrived})
        wanted = roster.wanted()
        newcomers = [
            member
            for member in wanted
            if member not in group.members
            and roster.is_ready(member)
            and self._growth.admits(now - roster.node_arrivals[member.machine.node_id], now)
        ]
        stayers = [member for member in group.members if member in wanted]
        if (
            set(stayers + newcomers) == set(group.members)
            or len(stayers + newcomers) < self._cluster.min_workers
        ):
            return None
        if self._has_gathered() and not any(status.is_saving for status in statuses):
            group.ask_to_leave(durably=False)
        return None

    def _judge(self, group: Group, wreck: Wreck, departed: set[str]) -> None:
        cause = wreck.first_cause()
        if final := next((failure.final for failure in wreck.failures.values() if failure.final), None):
            raise final
        machines = [member.machine for member in group.members]
        preempted = {rank for rank in wreck.lost if machines[rank].node_id in departed}
        story = describe_wreck(group, wreck, preempted)
        self._chronicle.fault(group, wreck, story)
        culprits = [rank for rank in wreck.lost if rank not in preempted]
        for rank in culprits:
            self._roster.blame(machines[rank], wreck.lost[rank])
        is_error = bool(cause and not cause[1].from_peer)
        if preempted and not is_error:
            return
        if cause and is_error:
            culprits, story = [cause[0]], f"{story}\n{cause[1].traceback.rstrip()}"
        suspect = group.members[culprits[0]] if culprits else None
        device = suspect.machine.device if suspect else None
        spare = sum(member.machine.device != device for member in self._roster.wanted())
        verdict = self._budget.count(
            group.step, story, device, is_error=is_error, has_spare=spare >= self._cluster.min_workers
        )
        if verdict == "give up":
            raise ForgeError(
                f"The run keeps failing at the same point. The first cause: {self._budget.first_cause}"
            )
        if suspect and verdict == "retry without the suspect":
            self._suspect, self._roster.suspect = suspect, device
            self._assignment.hub.event("notice", f"It happened again. Trying once without {suspect.machine}.")
