"""Finds the newest state that every rank can load."""

from collections.abc import Callable
from typing import Any, NamedTuple

from forge_ray.checkpoint.catalog import DAMAGED, Damaged, Entry, Source, checkpoints
from forge_ray.checkpoint.reader import Reader
from forge_ray.errors import ForgeError
from forge_ray.storage import Folder

# Takes this rank's value, and returns the distinct values of all ranks.
Gather = Callable[[Any], list[Any]]


class Restored(NamedTuple):
    step: int
    source: str  # snapshot, checkpoint or start
    entry: Entry | None = None


def restore(
    load: Callable[[Reader], None],
    run: Folder,
    snapshot: tuple[int, Source] | None,
    event: Callable[..., None],
    *,
    rank: int,
    gather: Gather,
) -> Restored:
    """Collective. Loads the snapshot, else the newest sound checkpoint, else nothing."""
    if snapshot:
        step, source = snapshot
        if not (problem := _load_everywhere(load, lambda: source, gather)):
            return Restored(step, "snapshot")
        event("damaged", f"The snapshot of step {step} is lost ({problem}). Using a checkpoint.", step=step)

    listings = gather([(entry.step, entry.writer) for entry in checkpoints(run)] if rank == 0 else [])
    damaged: dict[Entry, str] = {}
    for entry in reversed([Entry(run, *listed) for listing in listings for listed in listing]):
        if not (problem := _load_everywhere(load, entry.source, gather)):
            if rank == 0:
                for bad, reason in damaged.items():  # so that it never counts among those kept
                    bad.folder.write_json(DAMAGED, {"reason": reason})
            return Restored(entry.step, "checkpoint", entry)
        damaged[entry] = problem
        event("damaged", f"DAMAGED checkpoint {entry.folder}: {problem}. Passing over it.", step=entry.step)
    if damaged:
        raise ForgeError(
            f"Every checkpoint in {run / 'checkpoints'} is damaged. Restore the files named above, "
            "or choose another run.name to start again."
        )
    return Restored(0, "start")


def _load_everywhere(
    load: Callable[[Reader], None], source: Callable[[], Source], gather: Gather
) -> str | None:
    """The first problem that any rank met."""
    problem = None
    try:
        load(Reader(source()))
    except Damaged as error:
        problem = str(error)
    return next(filter(None, gather(problem)), None)
