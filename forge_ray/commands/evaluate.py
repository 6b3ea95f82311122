"""forge-ray eval: a checkpoint's loss on held-out data, in this process."""

import sys
from typing import Any

import orjson

from forge_ray import runs
from forge_ray.checkpoint import catalog
from forge_ray.config import Job
from forge_ray.data.dataset import open_dataset
from forge_ray.data.stream import HeldOut, dataset_names, open_held_out
from forge_ray.errors import BadInput
from forge_ray.imports import without_collecting
from forge_ray.models.custom.source import refuse_untrusted
from forge_ray.models.lineage import inherited_from_run
from forge_ray.models.shape import is_custom
from forge_ray.storage import Folder

TOKENS_PER_BATCH = {"cpu": 4096, "cuda": 16384}


def print_evaluation(
    run: str,
    paths: list[str],
    step: int | None,
    sequences: int | None,
    as_json: bool,
    trust_code: bool = False,
) -> None:
    submission = runs.latest_submission(Folder(run))
    runs.refuse_own_loop(submission, "eval")
    job, entry = submission.job(), catalog.find(submission.run, step)
    if is_custom(job.model) and not trust_code:
        raise refuse_untrusted(submission.run)
    trained_with = submission.record()["tokenizer"]
    limit = job.eval.sequences if sequences is None else sequences
    held_out, splits = {}, {}
    for name, path in zip(
        dataset_names([Folder(path).uri.split("/")[-1] for path in paths]), paths, strict=True
    ):
        held_out[name], tokenizer = open_held_out(path, job.data)
        if tokenizer.fingerprint != trained_with["fingerprint"]:
            raise BadInput(
                f"--data {path} has another tokenizer ({tokenizer.name}) than the run. "
                f"Prepare it with --tokenizer {trained_with['name']}."
            )
        if not len(held_out[name]):
            raise BadInput(f"--data {path} has no tokens to score.")
        splits[name] = _split_name(held_out[name], path, submission)
        if 0 < limit < len(held_out[name]):
            total = len(held_out[name])
            print(
                f"{name}: the first {limit:,} of {total:,} sequences; --sequences 0 scores all",
                file=sys.stderr,
            )

    metrics: dict[str, Any] = {"step": entry.step, **{f"split/{name}": each for name, each in splits.items()}}
    unseen = {name: each for name, each in held_out.items() if splits[name] != "train"}
    seen = {name: each for name, each in held_out.items() if splits[name] == "train"}
    of_unseen, of_seen = _evaluate(job, entry, [unseen, seen], limit)
    metrics |= of_unseen | {name.replace("eval/", "train_text/", 1): each for name, each in of_seen.items()}
    if as_json:
        print(orjson.dumps(metrics).decode())
        return
    width = max(map(len, metrics))
    for name, value in metrics.items():
        print(f"{name:{width}}  {value if isinstance(value, str) else round(value, 4)}")


def _split_name(samples: HeldOut, path: str, submission: runs.Submission) -> str:
    """A dataset that holds nothing out is a test set as a whole, unless the model trained on it."""
    if samples.split == "train" and (
        open_dataset(Folder(path)).fingerprint not in inherited_from_run(submission).datasets
    ):
        return "all"
    return samples.split


def _evaluate(
    job: Job, entry: catalog.Entry, groups: list[dict[str, HeldOut]], limit: int
) -> list[dict[str, float]]:
    # Imported here so that bad input is refused before torch loads.
    with without_collecting():
        import torch

        from forge_ray.checkpoint.reader import Reader
        from forge_ray.models.build import build, materialize
        from forge_ray.profiling.timer import Stopwatch
        from forge_ray.train.device import compute_dtype, keep_freed_memory, weight_dtype
        from forge_ray.train.evaluation import evaluate
        from forge_ray.train.loss import LossModule

    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    dtype = compute_dtype(job, device)
    network = build(job.model, job.run.seed)
    materialize(network, device, weight_dtype(job, dtype))
    Reader(entry.source()).load_weights(dict(network.named_parameters()))
    keep_freed_memory()
    rows = max(1, TOKENS_PER_BATCH[device.type] // job.data.seq_len)
    loss_module = LossModule(network, job, dtype, Stopwatch(device))
    return [evaluate(loss_module, held_out, limit, rows, device) for held_out in groups]
