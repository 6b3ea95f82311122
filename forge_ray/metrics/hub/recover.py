"""Where a new hub takes up the run: all of it comes from the journal."""

import numpy as np

from forge_ray.metrics.history import timeline
from forge_ray.metrics.hub.aggregate import Past
from forge_ray.metrics.hub.totals import Totals
from forge_ray.metrics.reports import Event, Place
from forge_ray.runs import Submission


def recover(submission: Submission) -> tuple[Past, Place, list[Event]]:
    """The run's totals, then the place of this submission's last stored report, and its events."""
    line = timeline(submission.run, ["number", "kept_sec", "train/tokens", "cluster/regroups"])
    position = list(line.lengths).index(submission.id)
    steps = np.flatnonzero(line.is_step & (line["submission"] <= position))
    past, stored = Past(), (-1, -1)
    reports = np.flatnonzero(~np.isnan(line["number"]) & (line["submission"] == position))
    if len(reports):
        stored = (int(line["attempt"][reports[-1]]), int(line["number"][reports[-1]]))
    if len(steps):
        first, last, kept = steps[0], steps[-1], steps[line.is_kept[steps]]
        tokens = np.nan_to_num(line["train/tokens"][kept]).astype(int).tolist()
        marks = zip(
            line["step"][kept].astype(int).tolist(),
            line["kept_sec"][kept].tolist(),
            tokens,
            strict=True,
        )
        began = float(line["time"][first] - line["seconds"][first])
        past = Past(Totals(marks), began, int(line["cluster/regroups"][last]))
        if len(kept):
            past.last_step = int(line["step"][kept[-1]]), float(line["time"][kept[-1]])
            past.step_tokens = (tokens[-1] - [0, *tokens[-2:-1]][-1]) or None
        if line["submission"][maker := line.made_by[last]] == position:
            past.attempt = int(line["attempt"][maker])
    return past, stored, [event for event in line.events if event["submission"] == position]
