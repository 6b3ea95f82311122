"""Asks a run to save and end, through its folder, so that it works from any machine."""

from forge_ray.checkpoint.catalog import checkpoints
from forge_ray.errors import ForgeError
from forge_ray.runs import is_alive, latest_submission
from forge_ray.storage import Folder


def stop(run: Folder) -> None:
    submission, was_alive = latest_submission(run), False
    # An expired lease is no proof of death: after a storage outage, a live job has one too.
    if not submission.ending():
        submission.request_stop()
        print("Asked the run to save and stop. Waiting for it...", flush=True)
        while is_alive(submission):
            was_alive = True
    state, kept = submission.state(), checkpoints(run)
    saved = f"Its last checkpoint is of step {kept[-1].step}." if kept else "It has no checkpoint."
    if was_alive and state not in ("stopped", "finished"):
        raise ForgeError(f"The run did not stop in good order: it is {state}. {saved}")
    print(f"The run is {state}. {saved}")
