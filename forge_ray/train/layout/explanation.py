"""What the log says of a layout."""

from collections.abc import Sequence

from forge_ray.metrics.lines import size
from forge_ray.train.layout.group import Group, Layout, ReplicaLayout, teams_of


def explain(group: Group, layout: Layout, gbit: float, mfu: float) -> str:
    train = group.job.train
    teams = len(teams_of(layout.replicas, train.context_parallel))
    sharing = _sharing(train.context_parallel, len(group.workers) - teams * train.context_parallel)
    recomputing = " Activation checkpointing is on." if train.activation_checkpointing else ""
    costs = _costs(layout, group.rows(layout.replicas), gbit, mfu)
    return f"{_choice(group, layout.replicas)}{sharing}{recomputing} {costs}"


def _choice(group: Group, replicas: list[ReplicaLayout]) -> str:
    sizes = _span([len(each.ranks) for each in replicas])
    if len(group.nodes) == 1:
        return f"One replica of {sizes} worker(s), since there is one node."
    if len(replicas) == len(group.nodes):
        return f"{len(replicas)} replicas of {sizes} worker(s), since each node can hold the state."
    if group.job.train.sharding == "full":
        reason = "train.sharding is full"
    elif min(map(len, group.nodes)) < group.job.train.context_parallel:
        reason = "not every node has train.context_parallel workers"
    else:
        reason = "not every node can hold the state"
    if not group.gathers_often(replicas):
        gathers = "once a step"
    elif group.job.train.reshard:
        gathers = "for each micro-batch, as train.reshard asks"
    else:
        gathers = "for each micro-batch, to save memory"
    return (
        f"{len(replicas)} replica(s) of {sizes} workers on {len(group.nodes)} nodes, since {reason}; "
        f"weights cross the network {gathers}."
    )


def _span(numbers: Sequence[int]) -> str:
    return " to ".join(map(str, sorted({min(numbers), max(numbers)})))


def _sharing(team_size: int, left_over: int) -> str:
    idle = f", and {left_over} worker(s) that are left over compute nothing" if left_over else ""
    return f" {team_size} workers share each sequence{idle}." if team_size > 1 else ""


def _costs(layout: Layout, rows: int, gbit: float, mfu: float) -> str:
    parts = [f"Micro-batches have {_span([min(each, rows) for each in layout.micro_batches])} row(s)"]
    if layout.compute_seconds is not None:
        parts.append(f"a step should compute for {layout.compute_seconds:.3g} s at {mfu:.0%} MFU")
    if layout.sent_bytes:
        parts.append(
            f"a node sends {size(layout.sent_bytes)} a step, "
            f"which takes {layout.network_seconds:.3g} s at {gbit:g} Gbit/s"
        )
    return "; ".join(parts) + "."
