"""The learning rate as a pure function of the step."""

import math

from forge_ray.config import Job


def learning_rate(job: Job, step: int) -> float:
    """Steps count from 1. Warm-up reaches the peak at its last step, and decay its floor at the run's."""
    optimizer, steps = job.optimizer, job.train.steps
    if step < optimizer.warmup_steps:
        return optimizer.lr * step / optimizer.warmup_steps
    last_at_peak = max(optimizer.warmup_steps, 1)
    if optimizer.schedule == "wsd":
        last_at_peak = max(last_at_peak, steps - round(optimizer.decay_share * steps))
    if min(step, steps) <= last_at_peak:
        return optimizer.lr
    done = min(1.0, (step - last_at_peak) / (steps - last_at_peak))
    left = (1 + math.cos(math.pi * done)) / 2 if optimizer.schedule == "cosine" else 1 - done
    return optimizer.lr * (optimizer.final_lr_share + (1 - optimizer.final_lr_share) * left)
