"""Words the controller's events: what happened, where, and what it cost."""

from collections.abc import Callable, Sequence
from typing import Any

from forge_ray.elastic.group import Group
from forge_ray.elastic.liveness import Node
from forge_ray.elastic.messages import Log, SaveEnded, Settings
from forge_ray.elastic.status import Status

# Starting an actor takes a moment even where there is room.
QUIET_WAIT_SECONDS = 10.0
SOURCES = {
    "replica": "the replica in memory",
    "snapshot": "the snapshot in memory",
    "checkpoint": "the checkpoint",
    "start": "the beginning",
}
MOST_NAMED = 8


def describe_failure(group: Group, departed: set[str], broken_link: tuple[Node, Node] | None) -> str:
    parts = []
    for rank, loss in sorted(group.lost.items())[:MOST_NAMED]:
        worker = group.workers[rank]
        is_preempted = worker.node.id in departed and loss.what == "died"
        parts.append(
            f"Rank {rank} on {worker.machine} {'was lost with its node' if is_preempted else loss.what}."
        )
    if len(group.lost) > MOST_NAMED:
        parts.append(f"{len(group.lost) - MOST_NAMED} more ranks were lost.")
    if broken_link:
        parts.append(
            "{} and {} cannot reach each other.".format(*(_host(group, node) for node in broken_link))
        )
    if (cause := group.first_cause()) and not (cause[1].from_peer and parts):
        parts.insert(0, f"Rank {cause[0]} on {group.workers[cause[0]].machine} raised {cause[1].summary}")
    if group.start_failure and not (group.start_failure.from_peer and parts):
        parts.insert(0, f"The group could not start: {group.start_failure.summary}")
    if not parts:
        parts = [f"All ranks waited for each other for {group.stalled_for:.0f} s."]
    stuck = (rank for rank, loss in sorted(group.lost.items()) if loss.what.startswith("made no progress"))
    shown = next(stuck, 0 if group.stalled_for and not group.lost and not broken_link else None)
    stack = "" if shown is None else group.statuses[shown].stack
    when = f"After step {group.step}" if group.step else "Before the group's first step"
    return f"{when}: {' '.join(parts)}" + (f"\nRank {shown} stood here:\n{stack.rstrip()}" if stack else "")


def _host(group: Group, node: Node) -> str:
    machine = next(worker.machine for worker in group.workers if worker.node is node)
    return f"{machine.host} (node {node.id[:8]})"


class EventLog:
    def __init__(self, settings: Settings, act: Callable[[Log], None]) -> None:
        self._settings, self._act = settings, act
        self._told: set[object] = set()
        self._furthest: Status | None = None  # of the last group that made a step
        self._next_reminder = QUIET_WAIT_SECONDS

    def say(self, kind: str, message: str, *, once: object = None, **fields: Any) -> None:
        if once not in self._told:
            self._act(Log(kind, message, fields))
        if once is not None:
            self._told.add(once)

    def group_began(self, group: Group) -> None:
        """When it has made its first step."""
        first = group.first
        assert first.restored
        assert first.first_step_began is not None
        self._next_reminder = QUIET_WAIT_SECONDS
        step, source = first.restored
        fields = {"step": step, "attempt": group.attempt, "source": source, "world_size": len(group.workers)}
        where = f"{len(group.workers)} worker(s), from {SOURCES[source]}" + (
            f" of step {step}" if step else ""
        )
        if (before := self._furthest) is None:
            is_new_run = not step and self._settings.is_first_submission
            self.say("start" if is_new_run else "restore", f"Training on {where}.", **fields)
        else:
            redone = max(0, before.step - step)
            pause = max(0, first.first_step_began - (before.last_step_ended or first.first_step_began))
            lost = max(0, pause + (before.step - step) * before.step_seconds)
            no_snapshot = (
                " No newer snapshot was left."
                if redone and source in ("checkpoint", "start") and first.uses_steps
                else ""
            )
            message = f"Regrouped on {where}: {lost:.1f} s lost, {redone} step(s) redone.{no_snapshot}"
            self.say("regroup", message, seconds_lost=lost, steps_redone=redone, **fields)
        if self._settings.snapshots and first.uses_steps:
            self._tell_of_snapshots(len(group.nodes), first)

    def group_ended(self, group: Group) -> None:
        stepped = [status for status in group.statuses if status.first_step_began is not None]
        self._furthest = max(stepped, key=lambda status: status.step, default=self._furthest)

    def fault(self, group: Group, story: str) -> None:
        ranks = sorted(group.lost) or [cause[0] for cause in [group.first_cause()] if cause]
        nodes = [group.workers[rank].node.id for rank in ranks]
        self.say("fault", story, step=group.step, ranks=ranks, nodes=nodes)

    def drain(self, group: Group, node: Node) -> None:
        if ("drain", node.id) not in self._told:
            ranks = [rank for rank, worker in enumerate(group.workers) if worker.node is node]
            when = "the next step" if group.first.uses_steps else "its next checkpoint"
            message = f"{group.workers[ranks[0]].machine} is being drained. The group resizes after {when}."
            self.say(
                "fault",
                message,
                once=("drain", node.id),
                step=group.step,
                ranks=ranks,
                nodes=[node.id],
                drain=True,
            )

    def waiting_for_silent(self, group: Group, nodes: Sequence[Node]) -> None:
        if len(nodes) == len(group.nodes) > 1:
            message = "No worker answers. The head's own link may be down, so the group is left to train."
        else:
            message = f"{_host(group, nodes[0])} does not answer, and the run needs it. Waiting."
        self.say("notice", message, once=("silent", group.attempt, group.moved))

    def waiting(self, have: int, waited: float) -> None:
        if waited >= self._next_reminder:
            self._next_reminder = waited + min(300, max(30, waited))
            need, left = self._settings.min_workers, self._settings.wait_seconds - waited
            message = (
                f"Waiting for workers: {have} of {need} (cluster.min_workers). Giving up in {left:.0f} s."
            )
            self.say("waiting", message, have=have, need=need)

    def save_ended(self, event: SaveEnded) -> None:
        if event.error:
            message = f"Could not save step {event.step}: {event.error}"
            self.say("checkpoint_failed", message, once=("unsaved", event.step), step=event.step)
        else:
            self.say("checkpoint", f"Saved step {event.step} from memory.", step=event.step)

    def _tell_of_snapshots(self, n_nodes: int, first: Status) -> None:
        copies = min(map(len, first.holders or []), default=0)
        if first.holders is not None and copies < min(2, n_nodes):
            result = "a lost node" if copies else "a fault"
            message = (
                f"Ray's object store has no room for {'a second copy of ' if copies else ''}snapshots, so "
                f"{result} goes back to the last checkpoint. They need about "
                f"{first.store_bytes / 2**30:.1f} GiB on each node."
            )
            self.say("notice", message, once=("room", copies, n_nodes))
