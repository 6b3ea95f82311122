"""Scripts as users of ElasticTrainer write them. They note what they see in FOLDER/notes.jsonl.

usage: python own_functions.py SCRIPT FOLDER STORAGE
"""

import json
import os
import sys
import tempfile
import threading
import time
import weakref
from pathlib import Path

import psutil
import ray.data
import ray.train.collective
import ray.train.torch
import torch
from ray import train
from torch.utils.data import DataLoader

import forge_ray
from forge_ray.config import Metrics
from forge_ray.errors import BadInput
from forge_ray.metrics.history import history
from forge_ray.storage import Folder

SCRIPT, FOLDER, STORAGE = sys.argv[1], Path(sys.argv[2]), sys.argv[3]
STEPS_PER_CHECKPOINT = 5
REGROUPS = 12


def note(kind, **fields):
    with (FOLDER / "notes.jsonl").open("a") as notes:
        notes.write(json.dumps({"kind": kind, "pid": os.getpid(), **fields}) + "\n")


def on_rank_zero(flag):
    return ray.train.collective.broadcast_from_rank_zero((FOLDER / flag).exists())


def fit(function, name, workers, *, mlflow=False, run=None, **options):
    return forge_ray.ElasticTrainer(
        function,
        scaling_config=train.ScalingConfig(num_workers=workers),
        run_config=train.RunConfig(name=name, storage_path=STORAGE, **run or {}),
        metrics=Metrics(enable_mlflow=mlflow),
        **options,
    ).fit()


class Noting(train.UserCallback):
    def after_report(self, run_context, metrics, checkpoint):
        name = checkpoint and Path(checkpoint.path).name
        note("report", ranks=[each["rank"] for each in metrics], checkpoint=name)

    def after_exception(self, run_context, worker_exceptions):
        note("exception", ranks=list(worker_exceptions))


def unchanged_function():
    rank, done = train.get_context().get_world_rank(), 0
    model = torch.nn.Linear(1, 1)
    if checkpoint := train.get_checkpoint():
        with checkpoint.as_directory() as folder:
            done, weights = torch.load(f"{folder}/state.pt")
        model.load_state_dict(weights)
    wrapped = ray.train.torch.prepare_model(model)
    optimizer = torch.optim.SGD(wrapped.parameters(), lr=0.01)
    loader = ray.train.torch.prepare_data_loader(DataLoader(torch.ones(8, 1), batch_size=8))
    note("began", step=done, rows=len(next(iter(loader))), world_size=train.get_context().get_world_size())
    print(f"my own print on rank {rank}")
    for step in range(done + 1, 10**6):
        loss = (wrapped(next(iter(loader))) - 5).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        time.sleep(0.05)
        metrics = {"step": step, "loss": loss.item(), "rank": rank}
        if step % STEPS_PER_CHECKPOINT:
            train.report(metrics)
            if train.get_preemption_info():
                note("preempted")
            continue
        is_last = on_rank_zero("finish")
        torch.save((step, model.state_dict()), f"{(folder := tempfile.mkdtemp(dir=FOLDER))}/state.pt")
        train.report(
            metrics,
            None if rank else train.Checkpoint.from_directory(folder),
            checkpoint_upload_mode=train.CheckpointUploadMode["ASYNC" if step % 2 else "SYNC"],
            validation=is_last and rank == 0,
        )
        if step == STEPS_PER_CHECKPOINT:
            note("journaled", steps=[row["step"] for row in history(Folder(STORAGE) / "run")])
        if is_last:
            break
    ray.train.collective.barrier()
    # The validation finds room only once the workers have gone.
    kept = train.get_all_reported_checkpoints(train.CheckpointConsistencyMode.COMMITTED)
    return {"step": step, "kept": [each.metrics["step"] for each in kept]}


def unchanged():
    run = {"callbacks": [Noting()], "checkpoint_config": train.CheckpointConfig(num_to_keep=2)}
    validation = train.ValidationConfig(fn=lambda checkpoint: {"score": 7})
    result = fit(unchanged_function, "run", (1, 2), mlflow=True, run=run, validation_config=validation)
    files = [Path(each.path, "state.pt").exists() for each, _ in result.best_checkpoints]
    note("result", metrics=result.metrics, returned=result.return_value, path=result.path, files=files)
    note("connected", value=ray.is_initialized())


def failing_function():
    note("tried")
    if os.environ.setdefault("TRIES", "") == "":  # first, an upload that fails behind the function's back
        os.environ["TRIES"] = "1"
        train.report(
            {},
            train.Checkpoint.from_directory(FOLDER / "missing"),
            checkpoint_upload_mode=train.CheckpointUploadMode.ASYNC,
        )
        train.report({})
    raise ZeroDivisionError("my own bug")


def reading_function():
    """Rank 1 dies before it reads, and Ray Data makes rank 0 wait for it."""
    shard = train.get_dataset_shard("train")
    note("reading", rank=(rank := train.get_context().get_world_rank()))
    if rank and not (FOLDER / "died").exists():
        (FOLDER / "died").touch()
        time.sleep(1)
        os._exit(1)
    train.report({"rows": sum(len(batch["id"]) for batch in shard.iter_batches())})


def twice():
    dataset = ray.data.range(64)
    try:
        fit(failing_function, "failing", 1, run={"failure_config": train.FailureConfig(max_failures=3)})
    except train.TrainingFailedError as error:
        note("error", text=str(error), failures=[repr(each) for each in error.worker_failures.values()])
    note("result", metrics=fit(reading_function, "run", 2, datasets={"train": dataset}).metrics)


class Count:
    """It ends up as the number of steps only if each counted once."""

    value = 0

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


def stepping_function(config):
    model = ray.train.torch.prepare_model(torch.nn.Linear(config.pop("width"), 1))
    optimizer, count = torch.optim.AdamW(model.parameters()), Count()
    models = vars(sys).setdefault("my_models", [])
    models.append(weakref.ref(model))
    process = psutil.Process()
    levels = {"threads": threading.active_count(), "files": process.num_fds()}
    note("began", models=sum(each() is not None for each in models), **levels)
    train.report({"before": 1})
    for step in forge_ray.steps(10**6, model=model, optimizer=optimizer, count=count):
        if len(models) <= config["errors"]:
            raise ZeroDivisionError
        (loss := model(torch.ones(4, 3)).square().mean()).backward()
        optimizer.step()
        optimizer.zero_grad()
        count.value += 1
        time.sleep(0.05)
        train.report({"loss": loss.item(), "count": count.value})
        if step % 10 == 0 and on_rank_zero("finish"):
            break
    train.report({"after": 2})
    return step


def stepping():
    result = fit(stepping_function, "run", (1, 2), train_loop_config={"width": 3, "errors": 0})
    note("result", metrics=result.metrics, returned=result.return_value)


def resumed():
    try:
        fit(stepping_function, "run", 1, train_loop_config={"width": 4, "errors": 0})
    except BadInput as error:
        note("error", text=str(error))
    run = {"failure_config": train.FailureConfig(max_failures=-1)}
    result = fit(stepping_function, "run", 1, run=run, train_loop_config={"width": 3, "errors": REGROUPS})
    note("result", metrics=result.metrics, returned=result.return_value)


if __name__ == "__main__":
    globals()[SCRIPT]()
