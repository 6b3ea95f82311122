"""What the cluster's nodes offer, and whether they can be reached."""

from __future__ import annotations

import contextlib
import errno
import os
import selectors
import socket
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import ray
from ray._private.state import state as ray_state
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from forge_ray.cluster.connect import cluster_is_named
from forge_ray.elastic.status import CUDA_ENVIRONMENT, Machine
from forge_ray.errors import BadInput

if TYPE_CHECKING:
    from forge_ray.config import Cluster

# Each knock is a new packet. The last one leaves after 1.1 s, so a blip of a second goes unnoticed.
KNOCKS, KNOCK_SECONDS = 7, 0.18
SURVEY_SECONDS = 20
# Every worker sees all of its node's GPUs, as NCCL wants, and picks the one that Ray gave it.
GPU_ENVIRONMENT = {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"} | CUDA_ENVIRONMENT
# Training runs in a thread, and only the main arena can keep large blocks for the next step.
CPU_ENVIRONMENT = {"MALLOC_ARENA_MAX": "1"}

Address = tuple[str, int]
Answer = Literal["accepted", "refused", "none"]
_ANSWERS: dict[int, Answer] = {0: "accepted", errno.ECONNREFUSED: "refused"}


@dataclass(frozen=True)
class Need:
    """What one worker asks of Ray."""

    resources: dict[str, float]
    environment: dict[str, Any] = field(default_factory=dict)  # a runtime_env
    labels: dict[str, str] = field(default_factory=dict)
    spreads: bool = False
    may_turn_to_gpus: bool = False  # if that is what the cluster answers with

    @property
    def gpus(self) -> float:
        return self.resources.get("GPU", 0)

    @property
    def runtime_env(self) -> dict[str, Any]:
        ours = GPU_ENVIRONMENT if self.gpus else CPU_ENVIRONMENT
        return self.environment | {"env_vars": self.environment.get("env_vars", {}) | ours}

    def with_gpu(self) -> Need:
        return replace(self, resources=self.resources | {"GPU": 1}, may_turn_to_gpus=False)

    def slots(self, offer: Mapping[str, float]) -> int:
        return int(min(offer.get(name, 0) / amount for name, amount in self.resources.items()) + 1e-6)

    def __str__(self) -> str:
        return " and ".join(f"{amount:g} {name}" for name, amount in self.resources.items())


def on_node(node_id: str) -> dict[str, Any]:
    return {"scheduling_strategy": NodeAffinitySchedulingStrategy(node_id, soft=False)}


def own_id() -> str:
    return ray.get_runtime_context().get_node_id()


def draining() -> dict[str, int]:
    """Each node's deadline, in Unix milliseconds."""
    return dict(ray_state.get_draining_nodes())


def living() -> dict[str, dict[str, Any]]:
    return {node["NodeID"]: node for node in ray.nodes() if node["Alive"]}


def knock(addresses: Mapping[str, Address]) -> dict[str, Answer]:
    """Connects to each node's raylet. The kernel answers, however busy the node or this process is."""
    answers: dict[str, Answer] = {}
    with selectors.DefaultSelector() as tries, contextlib.ExitStack() as sockets:
        for _ in range(KNOCKS):
            for node in addresses.keys() - answers.keys():
                family = socket.AF_INET6 if ":" in addresses[node][0] else socket.AF_INET
                connection = sockets.enter_context(
                    socket.socket(family, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
                )
                if (code := connection.connect_ex(addresses[node])) == errno.EINPROGRESS:
                    tries.register(connection, selectors.EVENT_WRITE, node)
                elif code in _ANSWERS:
                    answers[node] = _ANSWERS[code]
            deadline, is_last = time.monotonic() + KNOCK_SECONDS, False
            while len(answers) < len(addresses) and not is_last:
                is_last = (left := deadline - time.monotonic()) <= 0
                for key, _ in tries.select(max(0, left)):
                    tries.unregister(connection := key.fileobj)  # type: ignore[assignment]
                    if (code := connection.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)) in _ANSWERS:
                        answers.setdefault(key.data, _ANSWERS[code])
    return {node: answers.get(node, "none") for node in addresses}


def wants_gpus(*offers: Mapping[str, float]) -> bool:
    """KubeRay does not tell Ray what it can scale to, so a cluster with no GPU node up may say it here."""
    if (stated := os.environ.get("FORGE_RAY_GPU_WORKERS")) in ("0", "1"):
        return stated == "1"
    return any(offer.get("GPU") for offer in offers)


def need_of(cluster: Cluster) -> Need:
    """A GPU each where the cluster has or can scale to them. Refuses what no waiting could bring."""
    ceiling = ray_state.get_max_resources_from_cluster_config() or {}
    now = ray.cluster_resources()
    need = Need({"CPU": cluster.cpus_per_worker}, may_turn_to_gpus=True)
    need = need.with_gpu() if wants_gpus(now, ceiling) else need
    most = max(need.slots(now), need.slots(ceiling))
    if most < cluster.min_workers and (ceiling or not cluster_is_named()):
        raise BadInput(
            f"cluster.min_workers={cluster.min_workers} needs {need} each, but this cluster can never "
            f"have room for more than {most}. Lower it, or cluster.cpus_per_worker."
        )
    return need


def describe_shortage(need: Need) -> str:
    offers = [node["Resources"] for node in living().values()]
    room = sum(map(need.slots, offers))
    return f"Each needs {need}; Ray lists {len(offers)} node(s) with room for {room}, busy or free."


def describe_machine(paths: list[str], gpu_index: int | None) -> Machine:
    """This node as a worker on it would find it."""
    device: dict[str, Any] = {}
    if gpu_index is not None:
        from forge_ray.elastic.worker.gpu_check import describe_gpu  # not at the top: it brings torch

        device = describe_gpu(gpu_index)
    node = living()[own_id()]
    return Machine(
        node_id=own_id(),
        host=socket.gethostname(),
        address=node["NodeManagerAddress"],
        port=node["NodeManagerPort"],
        pid=os.getpid(),
        resources=node["Resources"],
        unseen_paths=[path for path in paths if not Path(path).exists()],
        gpu_index=gpu_index,
        **device,
    )


def survey(need: Need, paths: list[str], meanwhile: Callable[[], None]) -> list[tuple[Machine, int]]:
    """One node of each kind that could host a worker now, and the workers that its kind has room for.

    Other nodes take a second or more to answer, and `meanwhile` is called to use that time.
    """
    kinds: dict[tuple[bool, frozenset], tuple[str, int]] = {}
    here, gpu_index = own_id(), 0 if need.gpus else None
    for node_id, node in living().items():
        if slots := need.slots(node["Resources"]):
            kind = (node_id == here, _kind(node["Resources"]))
            kinds[kind] = (node_id, kinds.get(kind, ("", 0))[1] + slots)
    room = dict(kinds.values())
    remote = ray.remote(num_cpus=0, runtime_env=need.runtime_env)(describe_machine)
    calls = [remote.options(**on_node(node)).remote(paths, gpu_index) for node in room if node != here]
    machines = [describe_machine(paths, gpu_index)] if here in room else []
    if calls:
        meanwhile()
        calls = ray.wait(calls, num_returns=len(calls), timeout=SURVEY_SECONDS)[0]
    for call in calls:
        try:
            machines.append(ray.get(call))
        except ray.exceptions.RayError:
            continue  # it has just left
    return [(machine, room[machine.node_id]) for machine in machines]


def _kind(offer: Mapping[str, float]) -> frozenset:
    """Its devices and labels. Memory is left out, since Ray reports what was free when the node started."""
    own = ("node:", "memory", "object_store_memory")
    return frozenset((name, amount) for name, amount in offer.items() if not name.startswith(own))
