"""Decides that a group hangs, and on whose account."""

from collections.abc import Sequence
from typing import NamedTuple

from forge_ray.cluster.messages import Status
from forge_ray.elastic.worker.progress import Phase

# A process that does not even answer is frozen, unless it is loading libraries or compiling.
SILENT_SECONDS = 8.0
SILENT_WHILE_STARTING_SECONDS = 60.0
# One that answers may just be slow.
STUCK_SECONDS = 20.0
SLOW_PHASE_SECONDS = 1800.0
STEPS_OF_GRACE = 5


class Hang(NamedTuple):
    ranks: list[int]  # empty where all wait in the same collective
    seconds: float
    answers: bool


def find_hang(
    statuses: Sequence[Status], silences: Sequence[float], known_step_seconds: float
) -> Hang | None:
    """`silences` is the time since each rank's last answer."""
    running = {rank: status for rank, status in enumerate(statuses) if status.outcome is None}
    if not running:
        return None
    grace = STEPS_OF_GRACE * max(known_step_seconds, *(status.step_seconds for status in statuses))

    def is_silent(rank: int) -> bool:
        starting = running[rank].phase == Phase.STARTING
        return silences[rank] > max(grace, SILENT_WHILE_STARTING_SECONDS if starting else SILENT_SECONDS)

    if silent := [rank for rank in running if is_silent(rank)]:
        return Hang(silent, max(silences[rank] for rank in silent), answers=False)

    stalled = min(status.seconds_in_phase for status in running.values())
    all_stepping = all(status.phase == Phase.STEPPING for status in running.values())
    if stalled <= max(2 * grace, STUCK_SECONDS if all_stepping else SLOW_PHASE_SECONDS):
        return None
    fewest = min(status.collectives for status in running.values())
    behind = [rank for rank, status in running.items() if status.collectives == fewest]
    return Hang(behind if len(behind) < len(statuses) or len(statuses) == 1 else [], stalled, answers=True)
