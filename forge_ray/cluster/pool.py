"""The workers that a run holds or has asked for.

Asking is creating an actor: it waits in Ray's queue, where the autoscaler sees it, and starts the
moment a node has room. Only actors that have answered are counted.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group

from forge_ray.cluster.messages import Status
from forge_ray.cluster.nodes import Need
from forge_ray.cluster.worker import TrainWorker
from forge_ray.config import Job
from forge_ray.train.machine import Machine

HEARTBEAT_SECONDS = 0.5
# With no max_workers, this many more than have come are asked for.
LOOKAHEAD = 8


@dataclass(eq=False)
class Member:
    actor: Any
    call: ray.ObjectRef  # always one: first hello, then status
    greeting: Machine | None = None
    status: Status = field(default_factory=Status)
    answered: float = field(default_factory=time.monotonic)
    was_told_to_warm_up: bool = False
    attempt: int = 0  # the last in which it had a seat
    is_gone: bool = False

    @property
    def machine(self) -> Machine:
        assert self.greeting
        return self.greeting

    @property
    def is_idle(self) -> bool:
        has_left = self.attempt == 0 or (self.status.attempt == self.attempt and bool(self.status.outcome))
        return self.status.is_warm and has_left

    @property
    def silence(self) -> float:
        return time.monotonic() - self.answered


class Pool:
    def __init__(self, job: Job, need: Need, paths: list[str]) -> None:
        self._job, self._need, self._paths = job, need, paths
        self._members: list[Member] = []
        self._ticket: PlacementGroup | None = None
        self.barred_nodes: set[str] = set()

    @property
    def arrived(self) -> list[Member]:
        return [member for member in self._members if member.greeting]

    def ask(self, benched: int) -> None:
        """Ask for as many as the job can use, besides the `benched` ones that only hold a bad device."""
        minimum = self._job.cluster.min_workers
        if not self._members and minimum > 1 and not self._has_ticket():
            return
        usable = self._job.cluster.max_workers or max(minimum, len(self.arrived) + LOOKAHEAD)
        for _ in range(min(usable, self._job.most_workers) + benched - len(self._members)):
            self._members.append(self._create())
        self._return_ticket()  # only now, so that our actors are first in the queue for its room

    def listen(self, timeout: float, on_death: Callable[[Member, RayError], None]) -> list[Member]:
        """Wait for news from anyone. Returns the members that have just arrived."""
        by_call = {member.call: member for member in self._members}
        if not by_call:
            time.sleep(timeout)
            return []
        ray.wait(list(by_call), timeout=timeout)
        newcomers = []
        for call in ray.wait(list(by_call), num_returns=len(by_call), timeout=0)[0]:
            member = by_call[call]
            try:
                answer = ray.get(call)
            except RayError as error:
                self.dismiss(member)
                on_death(member, error)
                continue
            if member.greeting:
                member.status = answer
            else:
                member.greeting = answer
                newcomers.append(member)
            member.answered = time.monotonic()
            member.call = member.actor.status.remote(HEARTBEAT_SECONDS)
        return newcomers

    def dismiss(self, member: Member) -> None:
        if not member.is_gone:
            member.is_gone = True
            self._members.remove(member)
            ray.kill(member.actor)

    def bar(self, node_id: str) -> None:
        """Leave a node to others. Waiting actors are asked for again, with the new rule."""
        self.barred_nodes.add(node_id)
        for member in list(self._members):
            if not member.greeting or member.machine.node_id == node_id:
                self.dismiss(member)

    def release(self) -> None:
        for member in list(self._members):
            self.dismiss(member)
        self._return_ticket()

    def _has_ticket(self) -> bool:
        """The first min_workers come all or nothing, so that two jobs never hold half of the room each."""
        if self._ticket is None:
            bundles = [self._need.resources] * self._job.cluster.min_workers
            selectors = [self._selector()] * len(bundles) if self.barred_nodes else None
            self._ticket = placement_group(bundles, bundle_label_selector=selectors)
        return self._ticket.wait(0.05)

    def _return_ticket(self) -> None:
        if self._ticket is not None:
            remove_placement_group(self._ticket)
            self._ticket = None

    def _selector(self) -> dict[str, str]:
        return {"ray.io/node-id": f"!in({','.join(sorted(self.barred_nodes))})"} if self.barred_nodes else {}

    def _create(self) -> Member:
        actor = _WORKER.options(
            num_cpus=self._need.cpus,
            num_gpus=self._need.gpus,
            runtime_env=self._need.runtime_env,
            label_selector=self._selector(),
        ).remote(self._job.run.name)
        return Member(actor, actor.hello.remote(self._paths))


# Heartbeats would flood the dashboard's list of tasks.
_WORKER = ray.remote(max_concurrency=8, enable_task_events=False)(TrainWorker)
