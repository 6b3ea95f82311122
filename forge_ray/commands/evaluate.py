"""forge-ray eval: a checkpoint's loss on held-out data, in this process."""

import sys

import orjson

from forge_ray import runs
from forge_ray.checkpoint import catalog
from forge_ray.config import Job
from forge_ray.data.stream import HeldOut, dataset_names, open_held_out
from forge_ray.errors import BadInput
from forge_ray.imports import without_collecting
from forge_ray.storage import Folder

TOKENS_PER_BATCH = {"cpu": 4096, "cuda": 16384}


def print_evaluation(
    run: str, paths: list[str], step: int | None, sequences: int | None, as_json: bool
) -> None:
    submission = runs.latest_submission(Folder(run))
    job, entry = submission.job(), catalog.find(submission.run, step)
    trained_with = submission.record()["tokenizer"]
    limit = job.eval.sequences if sequences is None else sequences
    held_out = {}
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
        if 0 < limit < len(held_out[name]):
            total = len(held_out[name])
            print(
                f"{name}: the first {limit:,} of {total:,} sequences; --sequences 0 scores all",
                file=sys.stderr,
            )

    metrics = {"step": entry.step, **_score(job, entry, held_out, limit)}
    if as_json:
        print(orjson.dumps(metrics).decode())
        return
    width = max(map(len, metrics))
    for name, value in metrics.items():
        print(f"{name:{width}}  {round(value, 4)}")


def _score(job: Job, entry: catalog.Entry, held_out: dict[str, HeldOut], limit: int) -> dict[str, float]:
    # Imported here so that bad input is refused before torch loads.
    with without_collecting():
        import torch

        from forge_ray.checkpoint.reader import Reader
        from forge_ray.engine.device import Stopwatch, compute_dtype, keep_freed_memory, weight_dtype
        from forge_ray.engine.evaluation import evaluate
        from forge_ray.engine.loss import Scorer
        from forge_ray.model.build import build, materialize

    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    dtype = compute_dtype(job, device)
    network = build(job.model, job.run.seed)
    materialize(network, device, weight_dtype(job, dtype))
    Reader(entry.source()).load_weights(dict(network.named_parameters()))
    keep_freed_memory()
    rows = max(1, TOKENS_PER_BATCH[device.type] // job.data.seq_len)
    return evaluate(Scorer(network, job, dtype, Stopwatch(device)), held_out, limit, rows, device)
