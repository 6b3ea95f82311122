"""Decides when a group forms and when it yields. Lives in Ray Train's controller."""

import random
import time
from collections.abc import Callable
from typing import Literal

from forge_ray.cluster import nodes
from forge_ray.cluster.chronicle import Chronicle
from forge_ray.cluster.group import Group, Wreck
from forge_ray.cluster.growth import Growth
from forge_ray.cluster.judge import Judge
from forge_ray.cluster.pool import Member
from forge_ray.cluster.roster import Assignment, Roster
from forge_ray.cluster.safekeeping import Safekeeping
from forge_ray.errors import ForgeError, Interrupted

POLL_SECONDS = 0.2
# Workers that start together should join together.
GATHER_SECONDS = 10
# A resize by choice waits this long for a checkpoint in progress, which it would otherwise drop.
SAVE_SECONDS = 120
# Too few workers are held this long, so that another job can then have them.
HOLD_SECONDS = 120


class Stopped(ForgeError):
    """The run was asked to stop, and its state is saved."""


class Supervisor:
    def __init__(self, assignment: Assignment) -> None:
        self._need, self._cluster = assignment.need, assignment.job.cluster
        self._roster, self._chronicle, self._growth = Roster(assignment), Chronicle(assignment), Growth()
        self._judge = Judge(self._roster, self._chronicle, self._cluster.min_workers)
        self._state = Safekeeping(assignment, self._roster.keepers, self._chronicle)
        self._group: Group | None = None
        self._attempts = 0
        self._step_seconds = 0.0
        self._idle_since = time.monotonic()
        self._hold_until: float | None = None
        self._could_regroup_since: float | None = None
        self._first_nodes: set[str] = set()
        self._own_node = nodes.own_id()
        self._must_check_gpus = self._cluster.check_gpus
        self.stop_requested = False

    def next_group_size(self) -> int:
        """Between groups: how many can start now, or 0."""
        roster, minimum = self._roster, self._cluster.min_workers
        if self._must_end():
            if not self._state.save():
                raise ForgeError("The job had to end, and its last steps could not be saved.")
            raise (
                Stopped
                if self.stop_requested
                else Interrupted("The head node is being drained. The run is saved.")
            )
        ready = self._ready()
        if len(ready) >= minimum and (self._attempts or self._is_good_moment()):
            return len(ready)
        roster.recruit(seated=set())
        roster.listen(POLL_SECONDS)
        if len(wanted := roster.wanted()) < minimum:
            self._wait_below_minimum(len(wanted))
        return 0

    def start_group(self, train_fn: Callable) -> None:
        self._attempts += 1
        self._group = Group(self._attempts, self._ready(), self._roster)
        self._hold_until = self._could_regroup_since = None
        self._first_nodes = self._first_nodes or set(self._roster.node_arrivals)
        checks_gpus = self._must_check_gpus and bool(self._need.gpus) and len(self._group.members) > 1
        self._group.start(train_fn, self._state.snapshot, self._state.last_save, checks_gpus)

    def poll_group(self) -> Literal["running", "finished", "regroup"]:
        group = self._group
        assert group
        self._roster.listen(POLL_SECONDS)
        wreck = group.find_wreck(self._step_seconds)
        self._observe(group)
        if group.all_ended("finished"):
            return "finished"
        if wreck or group.all_ended("yielded"):
            self._disband(group, wreck)
            return "regroup"
        self._steer(group)
        return "running"

    def close(self) -> None:
        """However the run ends, what is only in memory is saved first."""
        self._state.save()
        self._roster.pool.release()
        self._state.release()

    def _must_end(self) -> bool:
        return self.stop_requested or self._own_node in self._roster.draining

    def _ready(self) -> list[Member]:
        """Newcomers on probation come only where min_workers needs them."""
        ready = [member for member in self._roster.wanted() if self._roster.is_ready(member)]
        probation = self._growth.probation(time.monotonic())
        proven = [each for each in ready if each.attempt or self._node_age(each.machine.node_id) >= probation]
        return proven if len(proven) >= self._cluster.min_workers else ready

    def _node_age(self, node_id: str) -> float:
        return time.monotonic() - self._roster.node_arrivals[node_id]

    def _is_good_moment(self, is_saving: bool = False) -> bool:
        self._could_regroup_since = self._could_regroup_since or time.monotonic()
        waited = time.monotonic() - self._could_regroup_since
        all_warm = all(member.status.is_warm for member in self._roster.wanted())
        return (all_warm or waited > GATHER_SECONDS) and (not is_saving or waited > SAVE_SECONDS)

    def _wait_below_minimum(self, have: int) -> None:
        now, minimum = time.monotonic(), self._cluster.min_workers
        waited = now - self._idle_since
        is_safe = self._state.save()
        if waited > self._cluster.wait_seconds:
            raise ForgeError(
                f"Gave up after {waited:.0f} s (cluster.wait_seconds) with {have} of {minimum} workers "
                f"(cluster.min_workers). {nodes.describe_shortage(self._need)}"
            )
        self._chronicle.waiting(have, waited)
        if not have:
            self._hold_until = None
        elif self._hold_until is None:
            self._hold_until = now + HOLD_SECONDS * random.uniform(0.5, 1)  # so that two jobs do not tie
        elif now > self._hold_until and is_safe:
            self._chronicle.notice(f"Releasing {have} idle worker(s) until {minimum} can be had.")
            self._roster.pool.release()
            self._state.release()

    def _observe(self, group: Group) -> None:
        first = group.statuses[0]
        self._state.follow(first)
        self._judge.note_progress(group.step)
        self._step_seconds = first.step_seconds or self._step_seconds
        if first.first_step_began and self._chronicle.group_began(group):
            self._roster.has_trained = True
            self._must_check_gpus &= len(group.members) == 1
            self._growth.regrouped(first.first_step_began - group.formed, time.monotonic())

    def _disband(self, group: Group, wreck: Wreck | None) -> None:
        self._group, self._idle_since = None, time.monotonic()
        self._chronicle.group_ended(group)
        healthy = {member.machine.node_id for member in group.members if not member.is_gone}
        lost = wreck.lost_nodes if wreck else set()
        silent = self._state.take_stock(group.attempt, healthy, lost) - healthy
        departed = (lost | silent | self._roster.draining).intersection(group.node_ids)
        for node in departed - self._first_nodes:
            self._growth.node_left(self._node_age(node), time.monotonic())
        if wreck:
            self._judge.rule(group, wreck, departed)

    def _steer(self, group: Group) -> None:
        """Ask the group to yield for what is known ahead."""
        first = group.statuses[0]
        if self._must_end():
            group.ask_to_leave(durably=True)
        elif draining := self._roster.draining.intersection(group.node_ids):
            self._chronicle.yielding_for_drain(group, draining)
            group.ask_to_leave(
                durably=not first.holders or any(draining >= set(each) for each in first.holders)
            )
        elif first.first_step_began:  # starting a replacement sooner would only slow the regroup down
            self._tend_roster(group)
            is_saving = any(status.is_saving for status in group.statuses)
            if self._has_better_group(group) and self._is_good_moment(is_saving):
                group.ask_to_leave(durably=False)

    def _tend_roster(self, group: Group) -> None:
        roster = self._roster
        seats = zip(group.members, group.statuses, strict=True)
        paces = [(member.machine, pace) for member, status in seats if (pace := status.compute_per_token)]
        for machine in roster.offenders.lastingly_slow(paces, time.monotonic()):
            roster.blame(machine, "slow")
        roster.recruit(seated=set(group.members))
        if self._state.snapshot is None:
            roster.keepers.retain({member.machine.node_id for member in roster.pool.arrived})

    def _has_better_group(self, group: Group) -> bool:
        """One with a warm newcomer, or without a device that is now shunned."""
        seated, now = set(group.members), time.monotonic()
        better = {
            member
            for member in self._roster.wanted()
            if member in seated
            or (
                self._roster.is_ready(member)
                and self._growth.admits(self._node_age(member.machine.node_id), now)
            )
        }
        return better != seated and len(better) >= self._cluster.min_workers
