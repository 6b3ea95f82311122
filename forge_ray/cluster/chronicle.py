"""Words the supervisor's events: what happened, where, and what it cost."""

import time

from forge_ray.cluster import nodes
from forge_ray.cluster.group import Group, Wreck
from forge_ray.cluster.keeper import STORE_SHARE
from forge_ray.cluster.messages import Status
from forge_ray.cluster.roster import Assignment
from forge_ray.train.machine import GIB, state_bytes

# Starting an actor takes a moment even where there is room.
QUIET_WAIT_SECONDS = 10.0
SOURCES = {"snapshot": "the snapshot in memory", "checkpoint": "the checkpoint", "start": "the beginning"}


def describe_wreck(group: Group, wreck: Wreck, preempted: set[int]) -> str:
    def rank_at(rank: int) -> str:
        return f"Rank {rank} on {group.members[rank].machine}"

    parts = [
        f"{rank_at(rank)} {'was lost with its node' if rank in preempted else what}."
        for rank, what in sorted(wreck.lost.items())
    ]
    cause = wreck.first_cause()
    if cause and not (cause[1].from_peer and parts):
        parts.insert(0, f"{rank_at(cause[0])} raised {cause[1].summary}")
    if not parts:
        parts = [f"All ranks waited for each other for {wreck.stalled_seconds:.0f} s."]
    when = f"After step {group.step}" if group.step else "Before the group's first step"
    return f"{when}: {' '.join(parts)}{wreck.stacks}"


class Chronicle:
    def __init__(self, assignment: Assignment) -> None:
        self._assignment, self._event = assignment, assignment.hub.event
        self._told: set[object] = set()
        self._furthest: Status | None = None  # of the last group that made a step
        self._next_reminder = QUIET_WAIT_SECONDS

    def group_began(self, group: Group) -> bool:
        """Once per group, when it has made a step. False if that is old news."""
        first = group.statuses[0]
        if not self._is_new(("began", group.attempt)) or not (first.restored and first.first_step_began):
            return False
        self._next_reminder = QUIET_WAIT_SECONDS
        step, source = first.restored
        fields = {"step": step, "attempt": group.attempt, "source": source, "world_size": len(group.members)}
        where = f"{len(group.members)} worker(s), from {SOURCES[source]}" + (
            f" of step {step}" if step else ""
        )
        if (before := self._furthest) is None:
            is_new_run = not step and self._assignment.submission.number == 1
            self._event("start" if is_new_run else "restore", f"Training on {where}.", **fields)
        else:
            redone = max(0, before.step - step)
            pause = max(0, first.first_step_began - (before.last_step_ended or time.time()))
            lost = pause + redone * before.step_seconds
            no_snapshot = " No newer snapshot was left." if redone and source != "snapshot" else ""
            message = f"Regrouped on {where}: {lost:.1f} s lost, {redone} step(s) redone.{no_snapshot}"
            self._event("regroup", message, seconds_lost=lost, steps_redone=redone, **fields)
        self._tell_of_snapshots(group, first.holders or [])
        return True

    def group_ended(self, group: Group) -> None:
        stepped = [status for status in group.statuses if status.first_step_began]
        self._furthest = max(stepped, key=lambda status: status.step, default=self._furthest)

    def fault(self, group: Group, wreck: Wreck, story: str) -> None:
        ranks = sorted(wreck.lost) or [cause[0] for cause in [wreck.first_cause()] if cause]
        self._event(
            "fault", story, step=group.step, ranks=ranks, nodes=[group.node_ids[rank] for rank in ranks]
        )

    def yielding_for_drain(self, group: Group, draining: set[str]) -> None:
        for node in sorted(draining):
            if self._is_new(("drain", node)):
                ranks = [rank for rank, each in enumerate(group.node_ids) if each == node]
                message = f"{group.members[ranks[0]].machine} is being drained. Yielding at the next step."
                self._event("fault", message, step=group.step, ranks=ranks, nodes=[node], drain=True)

    def waiting(self, have: int, waited: float) -> None:
        if waited >= self._next_reminder:
            self._next_reminder = waited + min(300, max(30, waited))
            cluster = self._assignment.job.cluster
            message = (
                f"Waiting for workers: {have} of {cluster.min_workers} (cluster.min_workers). "
                f"{nodes.describe_shortage(self._assignment.need)} "
                f"Giving up in {cluster.wait_seconds - waited:.0f} s."
            )
            self._event("waiting", message, have=have, need=cluster.min_workers)

    def notice(self, message: str) -> None:
        self._event("notice", message)

    def saved_snapshot(self, step: int) -> None:
        self._event("checkpoint", f"Saved step {step} from its snapshot.", step=step)

    def could_not_save(self, step: int, error: Exception) -> None:
        if self._is_new(("unsaved", step)):
            reason = str(error).strip().splitlines()[-1]
            self._event(
                "checkpoint_failed", f"Could not save the snapshot of step {step}: {reason}", step=step
            )

    def _tell_of_snapshots(self, group: Group, holders: list[list[str]]) -> None:
        job, n_nodes = self._assignment.job, len(set(group.node_ids))
        copies = min(map(len, holders), default=0)
        if job.checkpoint.snapshots and copies < min(2, n_nodes) and self._is_new(("room", copies, n_nodes)):
            need = 2 * min(2, n_nodes) * state_bytes(job) / n_nodes / STORE_SHARE / GIB
            result = "a lost node" if copies else "a fault"
            message = (
                f"Ray's object store has no room for {'a second copy of ' if copies else ''}snapshots, so "
                f"{result} goes back to the last checkpoint. They need about {need:.1f} GiB on each node."
            )
            self._event("notice", message)

    def _is_new(self, news: object) -> bool:
        is_new = news not in self._told
        self._told.add(news)
        return is_new
