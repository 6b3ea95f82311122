"""The worker actors that a run holds or has asked for.

Asking is creating an actor: it waits in Ray's queue, where the autoscaler sees it, and starts the
moment a node has room. Only actors that have answered are counted.
"""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Protocol

import ray
from ray.exceptions import ActorUnavailableError
from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group

from forge_ray.cluster import nodes
from forge_ray.cluster.ray_train.worker_group import TrainWorkerHandle
from forge_ray.cluster.runner.inbox import Inbox
from forge_ray.cluster.worker import Imports, Prepare, Setup, TrainWorker
from forge_ray.elastic import messages as m
from forge_ray.elastic.liveness import HEARTBEAT_SECONDS
from forge_ray.elastic.status import Machine, Status
from forge_ray.errors import BadInput

RETRY_SECONDS = 0.1
NODE_DIED = "The actor died because its node has died."  # Ray's error has no field for it
# Heartbeats would flood the dashboard's list of tasks.
_WORKER = ray.remote(max_concurrency=16, enable_task_events=False)(TrainWorker)


class Admission(Protocol):
    def tier(self, machine: Machine) -> m.Tier: ...

    def admit(self, machine: Machine, neighbours: int) -> Prepare:
        """Its warm-up, given the workers that its node has room for. Raises BadInput if it is unfit."""


@dataclass
class _Arrived:
    actor: Any
    machine: Machine
    metadata: Any  # Ray Train's
    prepare: Prepare | None


class Pool:
    def __init__(
        self,
        inbox: Inbox,
        setup: Setup,
        need: nodes.Need,
        admission: Admission,
        paths: Sequence[str],
        shares_imports: bool,
    ) -> None:
        self._inbox, self._setup, self.need, self._admission, self._paths = (
            inbox,
            setup,
            need,
            admission,
            list(paths),
        )
        self._numbers = itertools.count(1)
        self._waiting: dict[int, Any] = {}
        self._arrived: dict[int, _Arrived] = {}
        self._pids: defaultdict[str, set[int]] = defaultdict(set)
        self._group: list[int] = []
        self._request = m.RequestWorkers(0, gang=False)
        self._reservation: PlacementGroup | None = None
        self._avoided: set[str] = set()
        self._imports: Imports | None = None
        self._must_learn_imports = shares_imports

    def actor(self, number: int) -> Any:
        return self._arrived[number].actor

    def pids_on(self, node_id: str) -> list[int]:
        return list(self._pids.get(node_id, ()))

    def request(self, request: m.RequestWorkers) -> None:
        self._request = request
        for number in list(self._waiting)[request.number :]:
            self.release(number)
        if (
            request.gang
            and request.number > 1
            and not self._waiting
            and self._setup.job.cluster.min_workers > 1
        ):
            self._reserve()
        else:
            self._ask()

    def warm_up(self, number: int) -> None:
        if (worker := self._arrived.get(number)) and worker.prepare:
            worker.actor.warm_up.options(max_task_retries=-1).remote(
                self._setup, worker.prepare, self._imports
            )

    def form(self, numbers: list[int]) -> list[TrainWorkerHandle]:
        self._group = numbers
        workers = map(self._arrived.__getitem__, numbers)
        return [TrainWorkerHandle(each.actor, each.metadata, self.need.resources) for each in workers]

    def tell_of_drain(self, deadlines: dict[str, int]) -> None:
        """For `ray.train.get_preemption_info`, which every rank asks of rank 0."""
        ranks = defaultdict(list)
        for rank, worker in enumerate(map(self._arrived.get, self._group)):
            if worker and worker.machine.node_id in deadlines:
                ranks[worker.machine.node_id].append(rank)
        if ranks and (first := self._arrived.get(self._group[0])):
            first.actor.mark_drained.remote(min(deadlines[node] for node in ranks), dict(ranks))

    def release(self, number: int) -> None:
        if actor := self._waiting.pop(number, None):
            ray.kill(actor)
        elif worker := self._arrived.pop(number, None):
            self._pids[worker.machine.node_id].discard(worker.machine.pid)
            ray.kill(worker.actor)

    def avoid(self, node_id: str) -> None:
        """Leave a node to others. Waiting actors are asked for again, with the new rule."""
        self._avoided.add(node_id)
        self._ask_again()

    def close(self) -> None:
        for number in [*self._waiting, *self._arrived]:
            self.release(number)
        self._cancel_reservation()

    def _ask(self) -> None:
        resources = dict(self.need.resources)
        options = {f"num_{name.lower()}s": resources.pop(name, 0) for name in ("CPU", "GPU")}
        worker_class = _WORKER.options(
            **options,
            memory=resources.pop("memory", None),
            resources=resources,
            runtime_env=self.need.runtime_env,
            label_selector=self._labels(),
            scheduling_strategy="SPREAD" if self.need.spreads else "DEFAULT",
        )
        for number in itertools.islice(self._numbers, max(0, self._request.number - len(self._waiting))):
            self._waiting[number] = worker_class.remote(self._setup.job.run.name)
            self._greet(number)
        self._cancel_reservation()  # only now, so that our actors are first in the queue for its room

    def _ask_again(self) -> None:
        for number in list(self._waiting):
            self.release(number)
        self._cancel_reservation()
        self.request(self._request)

    def _reserve(self) -> None:
        """The first min_workers come all or nothing, so that two jobs never hold half of the room each."""
        if self._reservation is None:
            bundles = [self.need.resources] * self._setup.job.cluster.min_workers
            selectors = [labels] * len(bundles) if (labels := self._labels()) else None
            self._reservation = reservation = placement_group(bundles, bundle_label_selector=selectors)
            self._inbox.after(0, partial(self._await_reservation, reservation))

    def _await_reservation(self, reservation: PlacementGroup) -> None:
        is_wanted = reservation is self._reservation
        if is_wanted and reservation.wait(0.02):
            self._ask()
        elif is_wanted:
            self._inbox.after(RETRY_SECONDS, partial(self._await_reservation, reservation))

    def _cancel_reservation(self) -> None:
        if self._reservation is not None:
            remove_placement_group(self._reservation)
            self._reservation = None

    def _labels(self) -> dict[str, str]:
        avoided = {"ray.io/node-id": f"!in({','.join(sorted(self._avoided))})"} if self._avoided else {}
        return avoided | self.need.labels

    def _greet(self, number: int) -> None:
        if actor := self._waiting.get(number):
            call = actor.hello.remote(self._paths).future()
            self._inbox.when_done(call, partial(self._on_arrival, number), partial(self._on_error, number))

    def _on_arrival(self, number: int, greeting: tuple[Machine, Any]) -> m.Event | None:
        machine, metadata = greeting
        if number not in self._waiting:
            return None
        if self.need.may_turn_to_gpus and nodes.wants_gpus(machine.resources):
            # The cluster had no GPU node when the job came, and has answered our request with one.
            self.need = self.need.with_gpu()
            self._ask_again()
            return None
        self.need = replace(self.need, may_turn_to_gpus=False)
        prepare = refusal = None
        try:
            prepare = self._admission.admit(machine, self.need.slots(machine.resources))
        except BadInput as problem:
            refusal = problem
        self._arrived[number] = _Arrived(self._waiting.pop(number), machine, metadata, prepare)
        self._request = m.RequestWorkers(max(0, self._request.number - 1), gang=False)
        self._pids[machine.node_id].add(machine.pid)
        self._listen(number)
        return m.WorkerArrived(number, machine, self._admission.tier(machine), refusal)

    def _listen(self, number: int, wait: float = HEARTBEAT_SECONDS) -> None:
        if worker := self._arrived.get(number):
            call = worker.actor.status.remote(wait).future()
            self._inbox.when_done(call, partial(self._on_status, number), partial(self._on_error, number))

    def _on_status(self, number: int, status: Status) -> m.Event:
        self._listen(number)
        if self._must_learn_imports and status.first_step_began and number in self._arrived:
            self._must_learn_imports = False
            self._inbox.when_done(self.actor(number).imports.remote().future(), self._learn_imports)
        return m.WorkerHeard(number, status)

    def _learn_imports(self, imports: Imports) -> None:
        self._imports = imports

    def _on_error(self, number: int, error: BaseException) -> m.Event | None:
        if number not in self._waiting and number not in self._arrived:
            return None
        if isinstance(error, ActorUnavailableError):  # a broken connection, which proves nothing
            again = (
                partial(self._greet, number) if number in self._waiting else partial(self._listen, number, 0)
            )
            self._inbox.after(RETRY_SECONDS, again)
            return None
        self.release(number)
        return m.WorkerDied(number, reason_to_blame(error))


def reason_to_blame(error: BaseException) -> str:
    """Empty for an actor that went with its node. A dead node takes along all that waited in its queue."""
    return "" if getattr(error, "preempted", False) or NODE_DIED in str(error) else str(error)
