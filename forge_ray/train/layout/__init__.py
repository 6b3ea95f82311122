"""How a job is laid out on its workers: replicas, micro-batches, and what a step then costs.

The run, the fit check and the dry run all ask `choose_layout`. Needs no torch.
"""

from collections.abc import Sequence

from forge_ray.config import Job
from forge_ray.config.parse import updated
from forge_ray.errors import BadInput
from forge_ray.models.shape import is_custom
from forge_ray.train.layout.explanation import explain
from forge_ray.train.layout.group import Group, Layout, ReplicaLayout, WorkerSpec, teams_of, workers_like
from forge_ray.train.layout.refusal import refusal
from forge_ray.train.memory import compiles, reshards, tokens_per_chunk

__all__ = [
    "Layout",
    "ReplicaLayout",
    "WorkerSpec",
    "accumulation_steps",
    "choose_layout",
    "compiles",
    "micro_batches_for",
    "reshards",
    "teams_of",
    "tokens_per_chunk",
    "warm_up_rows",
    "with_recomputation_settled",
    "workers_like",
]

ASSUMED_GBIT = 25
ASSUMED_MFU = 0.4


def choose_layout(
    job: Job, workers: Sequence[WorkerSpec], gbit: float = ASSUMED_GBIT, mfu: float = ASSUMED_MFU
) -> Layout:
    """The least traffic that memory allows. `workers` are by rank, with a node's side by side."""
    group = Group(with_recomputation_settled(job, workers), workers)
    if not group.fits():
        raise BadInput(refusal(group))
    layout = group.layout(group.replicas(gathers_once=False), gbit, mfu)
    if group.gathers_often(layout.replicas):
        larger = group.replicas(gathers_once=True)
        if not group.gathers_often(larger):
            layout = min(layout, group.layout(larger, gbit, mfu), key=lambda each: each.sent_bytes)
    return layout._replace(explanation=explain(group, layout, gbit, mfu))


def micro_batches_for(
    job: Job, workers: Sequence[WorkerSpec], replicas: list[ReplicaLayout], counts: Sequence[int]
) -> list[int] | None:
    """By rank, where the ranks take these numbers of rows. None if that does not fit."""
    group, sizes = Group(job, workers), []
    for replica in replicas:
        rows = max(counts[rank] for rank in replica.ranks)
        sizes += (own := group.micro_batches(replica, len(replicas), rows))
        if not group.holds(replica, len(replicas), own, rows):
            return None
    return sizes


def with_recomputation_settled(job: Job, workers: Sequence[WorkerSpec]) -> Job:
    """Left open, it is on if `min_workers` of any kind need it. So a resize alone compiles nothing anew."""
    if job.train.activation_checkpointing is not None:
        return job
    off, on = (updated(job, {"train.activation_checkpointing": each}) for each in (False, True))
    for kind in {(each.device_type, each.memory, each.node_slots): each for each in workers}.values():
        fewest = workers_like(kind, job.cluster.min_workers)
        if not Group(off, fewest).fits() and (Group(on, fewest).fits() or not Group(off, workers).fits()):
            return on
    return off


def accumulation_steps(total_rows: int, world_size: int, micro_batch: int | None) -> int:
    """Every rank runs as many micro-batches as the one with the most rows needs."""
    return -(-total_rows // (world_size * micro_batch)) if micro_batch else 1


def warm_up_rows(job: Job, spec: WorkerSpec) -> list[int]:
    """Compiled code serves any row count except exactly 1: so a usual count, and 1 if a group may meet it."""
    if not compiles(job):
        return [1]
    fewest = job.cluster.min_workers
    group = Group(job, workers_like(spec, fewest))
    rows, room = group.most_rows, min(group.rooms)

    def largest(room: int, shards: int, *, resharding: bool) -> int:
        return min(rows, group.largest_micro_batch(room, shards, 2, rows, resharding, accumulates=True))

    usual = largest(room, fewest, resharding=reshards(job, fewest))
    # Only a built-in model is warmed up with one layer, which leaves room for a second row.
    if not is_custom(job.model) and largest(spec.memory, job.most_workers, resharding=True) > 1:
        usual = max(usual, 2)
    sharers = min(spec.node_slots, job.most_workers) if spec.device_type == "cpu" else 1
    tightest = largest(spec.memory // sharers, sharers, resharding=False)
    return [usual, 1] if usual > 1 and fewest_rows(job, tightest) <= 1 else [usual]


def fewest_rows(job: Job, micro_batch: int | None = None) -> int:
    """A lower bound on the rows of a micro-batch, at any size that the group may have."""
    if job.train.context_parallel > 1:
        return 1  # so no rank fills its micro-batch up, which would leave a team with unequal ones
    share = job.train.global_batch // job.most_workers
    most = job.train.micro_batch or micro_batch
    if not most or most >= job.train.rows_per_rank(job.cluster.min_workers):
        return share
    # The worst split is that of one row more than fits, on a rank that has one row fewer than the others.
    return min(share, max(most // 2, 1))
