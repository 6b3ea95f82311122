"""What our trainer does about bad steps: keep the checkpoint before them, and say how to get past them."""

import shlex
from dataclasses import dataclass

from forge_ray.checkpoint.retention import pin_before
from forge_ray.config import Job
from forge_ray.models.shape import is_custom
from forge_ray.runs import fork_command
from forge_ray.storage import Folder


@dataclass(frozen=True)
class PinAndAdvise:
    """The hub's `on_spike`. It runs in the hub's process, which has no torch."""

    job: Job

    def pin(self, step: int) -> int | None:
        entry = pin_before(Folder(self.job.run_uri), step)
        return entry.step if entry else None

    def advice(self, step: int, pinned: int | None) -> str:
        return ways_out(self.job, step, step, None if pinned is None else f"{self.job.run_uri}@{pinned}")


def ways_out(job: Job, first: int, last: int, parent: str | None) -> str:
    """The commands that show steps `first` to `last`, and that fork from `parent` without them."""
    text = f"  Read its text:  forge-ray inspect {shlex.quote(job.run_uri)} --step {first}"
    if parent:
        ranges = ",".join(f"[{a},{b}]" for a, b in [*job.data.skip_steps, (first, last)])
        changes = [f"data.skip_steps=[{ranges}]", *(["--trust-code"] if is_custom(job.model) else [])]
        text += f"\n  Fork past it:   {fork_command(parent, f'{job.run.name}-past-{last}', changes)}"
    return text
