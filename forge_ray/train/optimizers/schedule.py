"""The learning rate as a pure function of the step, and the defaults that suit a job."""

import math

from forge_ray.config import Job, Optimizer

DEFAULT = Optimizer()
WIDEST_AT_DEFAULT_RATE = 384  # Adam's best rate falls about in proportion to the width
CONTINUED_RATE_SHARE = 0.1  # trained weights are ruined by the rate that trains new ones


def default_optimizer(job: Job) -> Optimizer:
    """The job's optimizer, with `lr` and `warmup_steps` filled in where unset. The model must be resolved."""
    lr = DEFAULT.lr * min(1, WIDEST_AT_DEFAULT_RATE / (job.model.dim or 1))
    fitted = Optimizer(
        lr=float(f"{lr * (CONTINUED_RATE_SHARE if job.model.init_from else 1):.2g}"),
        warmup_steps=min(DEFAULT.warmup_steps, job.train.steps // 2),
    )
    return fitted.model_copy(update=job.optimizer.model_dump(exclude_unset=True))


def rewarmed(parent: Job, fork: Job, step: int) -> Optimizer:
    """The fork's optimizer. Where its schedule would undo a decay that the parent made, it warms up again."""

    def share(job: Job) -> float:
        return learning_rate(job, step + 1) / job.optimizer.lr

    rate = learning_rate(parent, step)
    if share(fork) <= share(parent) + 1e-9 or learning_rate(fork, step + 1) <= rate:
        return fork.optimizer
    return fork.optimizer.model_copy(update={"rewarm_from": (step, rate)})


def learning_rate(job: Job, step: int) -> float:
    """Steps count from 1. Warm-up reaches the peak at its last step, and decay its floor at the run's."""
    optimizer, scheduled = job.optimizer, _scheduled(job, step)
    if optimizer.rewarm_from:
        start, rate = optimizer.rewarm_from
        done = (step - start) / max(optimizer.warmup_steps, DEFAULT.warmup_steps)
        if 0 <= done < 1:
            return min(scheduled, rate + (optimizer.lr - rate) * done)
    return scheduled


def _scheduled(job: Job, step: int) -> float:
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
