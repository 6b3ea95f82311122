"""Which checkpoints stay: the newest, the milestones, and the last ones before loss spikes."""

from forge_ray.checkpoint.catalog import MANIFEST, Entry, checkpoints, entries
from forge_ray.config import Checkpoint
from forge_ray.storage import Folder

MAX_PINS = 3


def pin_before(run: Folder, step: int) -> Entry | None:
    """Keep the last checkpoint before `step`, until MAX_PINS later ones are pinned."""
    earlier = [entry for entry in checkpoints(run) if entry.step < step]
    if not earlier:
        return None
    (run / "pins").write_json(f"{earlier[-1].step:09d}.json", {"spike_step": step})
    return earlier[-1]


def is_milestone(step: int, settings: Checkpoint) -> bool:
    return settings.keep_every is not None and step % settings.keep_every == 0


def prune(committed: Entry, settings: Checkpoint) -> None:
    """Delete what `committed` makes unnecessary, and the saves that earlier writers never finished."""
    run = committed.run
    found = entries(run)
    by_step = {entry.step: entry for entry in found if entry.step <= committed.step and entry.is_usable()}
    pins = [int(name.removesuffix(".json")) for name in (run / "pins").names()[-MAX_PINS:]]
    steps = {*sorted(by_step)[-settings.keep :], *pins, *(s for s in by_step if is_milestone(s, settings))}
    for entry in found:
        if entry.step <= committed.step:
            needed = entry.step in steps and by_step.get(entry.step) == entry
        else:
            needed = entry.writer >= committed.writer or entry.folder.exists(MANIFEST)
        if not needed and entry.writer <= committed.writer:
            entry.folder.delete(MANIFEST)  # first, so that a kill leaves no checkpoint with holes
            entry.folder.delete_all()
