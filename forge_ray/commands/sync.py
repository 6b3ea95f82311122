"""forge-ray sync: feed the trackers from the journal, after the fact."""

import time

from forge_ray import runs
from forge_ray.config import Metrics
from forge_ray.config.parse import parse_assignments, updated
from forge_ray.errors import BadInput, ForgeError
from forge_ray.metrics.trackers.process import TrackerProcess
from forge_ray.metrics.trackers.states import enabled, link_lines, overview, read_state, write_state
from forge_ray.storage import Folder


def sync(run: Folder, assignments: list[str], timeout: float) -> None:
    submission = runs.latest_submission(run)
    state = submission.state()
    # A lease that has lapsed by this machine's clock may be a live job's.
    if state == "interrupted" and not submission.ending():
        state = "running" if runs.is_alive(submission) else (submission.ending() or {}).get("state", state)
    settings = _settings(submission, assignments, state)
    for name in enabled(settings):  # only what this call achieves counts
        write_state(run, name, read_state(run, name) | {"closed": None, "error": "", "needs_cure": False})
    trackers = TrackerProcess(submission, print, settings)
    try:
        trackers.end(state)
        seen, progressed = None, time.monotonic()
        while not trackers.wait(1) and time.monotonic() - progressed < timeout:
            if (steps := [each["step"] for each in overview(submission, state, settings)]) != seen:
                seen, progressed = steps, time.monotonic()
    finally:
        trackers.kill()
    problems = []
    for each in overview(submission, state, settings):
        if each["name"] not in enabled(settings):
            continue
        if each["complete"]:
            print(f"{each['name']} is up to date through step {each['step']}.")
            if each["link"]:
                print(link_lines(each))
        else:
            problems.append(f"{each['name']} is still behind: {each['error'] or 'it did not answer in time'}")
    if problems:
        raise ForgeError("\n".join(problems))


def _settings(submission: runs.Submission, assignments: list[str], state: runs.State) -> Metrics:
    changes, job = parse_assignments(assignments), submission.job()
    if other := next((key for key in changes if not key.startswith("metrics.")), None):
        raise BadInput(f"{other} does not apply here: sync takes only metrics.* settings.")
    settings = updated(job, changes).metrics
    if state == "running":  # a second writer would repeat points
        taken = job.metrics
        left = {
            name: getattr(settings, name) and not getattr(taken, name)
            for name in ("enable_mlflow", "enable_wandb", "enable_tensorboard")
        }
        own = [name for name in settings.trackers if name not in taken.trackers]
        settings = settings.model_copy(update={**left, "trackers": own})
    if not enabled(settings):
        why = "The running job feeds its own trackers" if state == "running" else "This run has no tracker on"
        raise BadInput(f"{why}. To fill another, add its switch, such as metrics.enable_tensorboard=true.")
    return settings
