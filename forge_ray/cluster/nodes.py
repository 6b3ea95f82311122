"""What the cluster offers, and whether a node can take part in a run."""

import os
import socket
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray
from ray._private.state import state as ray_state
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from forge_ray.cluster.connect import cluster_is_named
from forge_ray.config import Job
from forge_ray.errors import BadInput
from forge_ray.train.machine import CUDA_ENVIRONMENT, Machine, fitted

CONNECT_SECONDS = 1.5
# Every worker sees all of its node's GPUs, as NCCL wants, and picks the one that Ray gave it.
GPU_ENVIRONMENT = {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"} | CUDA_ENVIRONMENT
# Training runs in a thread, and only the main arena can keep large blocks for the next step.
CPU_ENVIRONMENT = {"MALLOC_ARENA_MAX": "1"}


@dataclass
class Need:
    """One worker's resources."""

    cpus: float
    gpus: int
    bf16: bool = False  # once the run has GPUs with it, it takes none without

    @property
    def resources(self) -> dict[str, float]:
        return {"CPU": self.cpus} | ({"GPU": self.gpus} if self.gpus else {})

    @property
    def runtime_env(self) -> dict[str, Any]:
        return {"env_vars": GPU_ENVIRONMENT if self.gpus else CPU_ENVIRONMENT}

    def slots(self, resources: Mapping[str, float]) -> int:
        return int(min(resources.get(name, 0) / amount for name, amount in self.resources.items()) + 1e-6)

    def __str__(self) -> str:
        return " and ".join(f"{amount:g} {name}" for name, amount in self.resources.items())


def on_node(node_id: str) -> dict[str, Any]:
    return {"scheduling_strategy": NodeAffinitySchedulingStrategy(node_id, soft=False)}


def own_id() -> str:
    return ray.get_runtime_context().get_node_id()


def draining() -> set[str]:
    return set(ray_state.get_draining_nodes())


def node_resources() -> dict[str, dict[str, float]]:
    return {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}


def unreachable(node_ids: set[str]) -> set[str]:
    """The nodes whose raylet takes no connection. Ray itself needs many missed heartbeats to know."""
    addresses = {
        node["NodeID"]: (node["NodeManagerAddress"], node["NodeManagerPort"])
        for node in ray.nodes()
        if node["Alive"]
    }

    def is_gone(node_id: str) -> bool:
        try:
            socket.create_connection(addresses[node_id], timeout=CONNECT_SECONDS).close()
        except (KeyError, OSError):
            return True
        return False

    with ThreadPoolExecutor(32) as pool:
        return {node_id for node_id, gone in zip(node_ids, pool.map(is_gone, node_ids), strict=True) if gone}


def wants_gpus(*offers: Mapping[str, float]) -> bool:
    """KubeRay does not tell Ray what it can scale to, so a cluster with no GPU node up may say it here."""
    if (stated := os.environ.get("FORGE_RAY_GPU_WORKERS")) in ("0", "1"):
        return stated == "1"
    return any(offer.get("GPU") for offer in offers)


def _worker_need(job: Job) -> Need:
    """A GPU each where the cluster has or can scale to them. Refuses what no waiting could bring."""
    ceiling = ray_state.get_max_resources_from_cluster_config() or {}
    now = ray.cluster_resources()
    need = Need(job.cluster.cpus_per_worker, int(wants_gpus(now, ceiling)))
    most = max(need.slots(now), need.slots(ceiling))
    if most < job.cluster.min_workers and (ceiling or not cluster_is_named()):
        raise BadInput(
            f"cluster.min_workers={job.cluster.min_workers} needs {need} each, but this cluster can never "
            f"have room for more than {most}. Lower it, or cluster.cpus_per_worker."
        )
    return need


def preflight(job: Job, shared_paths: list[str]) -> Need:
    """Refuse a job that the nodes cannot see or hold. Each worker is checked again as it comes."""
    need = _worker_need(job)
    found = [
        each for each in _survey(need, shared_paths) if not each[0].node_is_named_in(job.cluster.exclude)
    ]
    newer = {
        _kind(offer) for each, offer in found if each.has_bf16 and not each.is_named_in(job.cluster.exclude)
    }
    room = sum(need.slots(offer) for offer in node_resources().values() if _kind(offer) in newer)
    need.bf16 = job.train.dtype == "auto" and room >= job.cluster.min_workers
    for machine, resources in found:
        if not (need.bf16 and machine.lacks_bf16):
            fit_on_node(job, need, machine, resources)
    return need


def fit_on_node(job: Job, need: Need, machine: Machine, resources: dict[str, float]) -> Job:
    neighbours = max(1, min(job.cluster.min_workers, need.slots(resources)))
    return fitted(job, machine, resources.get("memory", 0), neighbours)


def describe_shortage(need: Need) -> str:
    nodes = node_resources().values()
    room = sum(map(need.slots, nodes))
    return f"Each needs {need}; Ray lists {len(nodes)} node(s) with room for {room}, busy or free."


def describe_machine(paths: list[str], gpu_index: int | None) -> Machine:
    """This node as a worker on it would find it."""
    device: dict[str, Any] = {}
    if gpu_index is not None:
        from forge_ray.elastic.worker.gpu_check import describe_gpu  # not at the top: it brings torch

        device = describe_gpu(gpu_index)
    return Machine(
        node_id=own_id(),
        host=socket.gethostname(),
        address=ray.util.get_node_ip_address(),
        pid=os.getpid(),
        unseen_paths=[path for path in paths if not Path(path).exists()],
        **device,
    )


def _kind(offer: Mapping[str, float]) -> frozenset:
    """Its devices and labels. Memory is left out, since Ray reports what was free when the node started."""
    own = ("node:", "memory", "object_store_memory")
    return frozenset((name, amount) for name, amount in offer.items() if not name.startswith(own))


def _survey(need: Need, paths: list[str], timeout: float = 20) -> list[tuple[Machine, dict[str, float]]]:
    """One node of each kind that could host a worker now, and its resources. Each costs a new process."""
    offers = {node: offer for node, offer in node_resources().items() if need.slots(offer)}
    kinds = {(node == own_id(), _kind(offer)): node for node, offer in offers.items()}
    resources = {node: offers[node] for node in kinds.values()}
    here, gpu_index = own_id(), 0 if need.gpus else None
    remote = ray.remote(num_cpus=0, runtime_env=need.runtime_env)(describe_machine)
    calls = [remote.options(**on_node(node)).remote(paths, gpu_index) for node in resources if node != here]
    machines = [describe_machine(paths, gpu_index)] if here in resources else []
    for call in ray.wait(calls, num_returns=len(calls), timeout=timeout)[0] if calls else []:
        try:
            machines.append(ray.get(call))
        except ray.exceptions.RayError:
            continue  # it has just left
    return [(machine, resources[machine.node_id]) for machine in machines]
