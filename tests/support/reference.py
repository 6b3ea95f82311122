"""What a run's losses should be: the same job in one process, with nothing going wrong."""

import tempfile
from pathlib import Path

import torch
import torch.nn.functional as F

from forge_ray.data.batch import IGNORE
from forge_ray.data.stream import Stream
from forge_ray.models.build import fill_initial
from forge_ray.train.engine import Engine
from forge_ray.train.optimizers.schedule import learning_rate
from tests.support.networks import to_transformers, whole
from tests.support.ranks import CPU, on_ranks


def undisturbed_losses(job, last_step):
    return on_ranks(1, _train, job, last_step)[0]


def _train(job, last_step):
    stream = Stream(job)
    engine = Engine(job, CPU, len(stream.names))
    engine.initialize()
    rows = range(job.train.global_batch)
    return {step: engine.step(step, stream.batch(step, rows)).wait().loss for step in range(1, last_step + 1)}


def transformers_steps(job, batches):
    """Each step's loss and gradient norm in a plain loop on transformers' model, from our initial weights."""
    ours = whole(job.model, lambda targets: fill_initial(job.model, job.run.seed, targets))
    with tempfile.TemporaryDirectory() as folder:
        model = to_transformers(job.model, dict(ours.named_parameters()), Path(folder))
    groups = [
        {"params": [each for each in model.parameters() if each.ndim == ndim], "weight_decay": decay}
        for ndim, decay in ((2, 0.1), (1, 0.0))
    ]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95))
    for step, batch in enumerate(batches, 1):
        counted = torch.from_numpy(batch.targets != IGNORE)
        logits = model(torch.from_numpy(batch.inputs)).logits[counted]
        loss = F.cross_entropy(logits, torch.from_numpy(batch.targets)[counted])
        (loss + job.train.z_loss * logits.logsumexp(-1).square().mean()).backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for group in optimizer.param_groups:
            group["lr"] = learning_rate(job, step)
        optimizer.step()
        optimizer.zero_grad()
        yield loss.item(), norm.item()


def transformers_losses(job):
    stream, rows = Stream(job), range(job.train.global_batch)
    batches = (stream.batch(step, rows) for step in range(1, job.train.steps + 1))
    return {step: loss for step, (loss, _) in enumerate(transformers_steps(job, batches), 1)}
