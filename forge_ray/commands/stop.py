"""Asks a run to save and end, through its folder, so that it works from any machine."""

import time

from forge_ray.checkpoint.catalog import checkpoints
from forge_ray.errors import ForgeError
from forge_ray.runs import latest_submission
from forge_ray.storage import Folder


def stop(run: Folder) -> None:
    submission = latest_submission(run)
    if (state := submission.state()) != "running":
        print(f"{run} is not running: it is {state}.")
        return
    submission.request_stop()
    print("Asked the run to save and stop. Waiting for it...", flush=True)
    while (state := submission.state()) == "running":
        time.sleep(0.25)
    kept = checkpoints(run)
    saved = f"Its last checkpoint is of step {kept[-1].step}." if kept else "It has no checkpoint."
    if state not in ("stopped", "finished"):
        raise ForgeError(f"The run did not stop in good order: it is {state}. {saved}")
    print(f"The run is {state}. {saved}")
