"""Where the wall time went, from the start of a run's first step to the end of its last."""

import numpy as np

from forge_ray.metrics.history import Timeline

COLUMNS = ("data_sec", "checkpoint_sec", "network_sec")


def wall_time(line: Timeline) -> dict[str, float]:
    """Seconds by cause. Those up to the checkpoints are the steps that were kept, which goodput counts."""
    steps = np.flatnonzero(line.is_step)
    seconds, kept = line["seconds"][steps], line.is_kept[steps]
    data, checkpoints, network = (float(np.nansum(line[name][steps][kept])) for name in COLUMNS)
    gaps = np.diff(line["time"][steps]) - seconds[1:]
    resubmitted = np.diff(line["submission"][line.made_by[steps]]) != 0
    causes = {
        "Training": seconds[kept].sum() - data - checkpoints - network,
        "Waiting for data": data,
        "Waiting for the network": network,
        "Checkpoints": checkpoints,
        "Steps undone": seconds[~kept].sum(),
        "Recovering and regrouping": gaps[~resubmitted].sum(),
        "Between submissions": gaps[resubmitted].sum(),
    }
    if np.isnan(line["network_sec"]).all():
        del causes["Waiting for the network"]
    return {cause: max(0.0, float(total)) for cause, total in causes.items()}
