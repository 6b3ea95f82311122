"""Why a job does not fit, and the settings with which it would."""

from bisect import bisect_left
from functools import partial

from forge_ray.config import Job
from forge_ray.config.parse import Settings, to_assignment, updated
from forge_ray.train.layout.group import Group, WorkerSpec, workers_like
from forge_ray.train.memory import GIB

MOST_WORKERS_ADVISED = 1024


def refusal(group: Group) -> str:
    shortage = group.shortage()
    assert shortage
    (rank, need), count = shortage, len(group.workers)
    worker = group.workers[rank]
    at = (
        f"at cluster.min_workers={count}" if count == group.job.cluster.min_workers else f"at {count} workers"
    )
    device = (worker.gpu_name or "host memory") + (f" on {worker.host}" if worker.host else "")
    fixes = _what_would_fit(group.job, list(group.workers), worker)
    return (
        f"The model does not fit: {at} a worker needs {need / GIB:.1f} GiB "
        f"and has {group.rooms[rank] / GIB:.1f} GiB ({device}). "
        + (f"It would fit with {', or with '.join(fixes)}." if fixes else "It needs more memory a worker.")
    )


def _what_would_fit(job: Job, workers: list[WorkerSpec], tightest: WorkerSpec) -> list[str]:
    """Ever more changes to the step, each with the fewest workers that then suffice, as settings to type."""
    changes: list[Settings] = [{}]
    if (job.train.micro_batch or 1) > 1:
        changes.append({"train.micro_batch": 1})
    if job.train.sharding == "hybrid":
        changes.append(changes[-1] | {"train.sharding": "auto"})
    if job.train.reshard is False:
        changes.append(changes[-1] | {"train.reshard": True})
    if not job.train.activation_checkpointing:
        changes.append(changes[-1] | {"train.activation_checkpointing": True})
    changes += [
        changes[-1] | {"data.seq_len": job.data.seq_len >> halvings}
        for halvings in (1, 2, 3, 4)
        if job.data.seq_len >> halvings
    ]
    # More workers would first fill the last node.
    last = workers[-1]
    grown = workers + [last] * (last.node_slots - sum(each.node == last.node for each in workers))
    grown += workers_like(tightest._replace(node="new"), MOST_WORKERS_ADVISED - len(grown))

    def on(count: int) -> Settings:
        settings: Settings = {"cluster.min_workers": count} if count > len(workers) else {}
        return settings | (
            {"cluster.max_workers": count} if count > (job.cluster.max_workers or count) else {}
        )

    def fits(change: Settings, count: int) -> bool:
        return Group(updated(job, change | on(count)), grown[:count]).fits()

    fixes: list[Settings] = []
    if tightest.device_type == "cpu":  # each worker takes from its neighbours' memory
        fewer = range(len(workers) - 1, job.cluster.min_workers - 1, -1)
        first = bisect_left(fewer, True, key=partial(fits, {}))
        fixes += [{"cluster.max_workers": count} for count in fewer[first : first + 1]]
    counts = range(len(workers), max(len(workers), MOST_WORKERS_ADVISED) + 1)
    for change in changes:
        if fixes and "data.seq_len" in change:  # which makes it another model, so it is the last resort
            break
        first = bisect_left(counts, True, key=partial(fits, change))
        if first < len(counts):
            fixes.append(change | on(counts[first]))
            counts = counts[:first]  # a further change is worth naming only if it needs fewer
    return [" ".join(to_assignment(*setting) for setting in each.items()) for each in fixes]
