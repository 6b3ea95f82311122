"""forge-ray history: the journal as JSON lines."""

from typing import BinaryIO

import orjson

from forge_ray import runs
from forge_ray.metrics.history import events, history
from forge_ray.storage import Folder


def write_history(run: Folder, output: BinaryIO, *, every_step: bool, only_events: bool) -> None:
    """JSON has no NaN or infinity: they become null."""
    runs.latest_submission(run).record()  # refuses a folder that is no run, or too new a one
    rows = events(run) if only_events else history(run, every_step=every_step)
    output.writelines(orjson.dumps(row, option=orjson.OPT_APPEND_NEWLINE) for row in rows)
    output.flush()
