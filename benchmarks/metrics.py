"""What watching costs. Run from the checkout: python -m benchmarks.metrics [reporting hub readers outage]"""

import argparse
import contextlib
import itertools
import os
import random
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import psutil

from forge_ray.cluster.connect import connected
from forge_ray.metrics.history import history
from forge_ray.metrics.hub.group import INTERVAL_PEAKS, REDUCTIONS, WITH_MEAN_AND_MIN
from forge_ray.metrics.journal.segments import MERGED_SIZES, Journal
from forge_ray.metrics.journal.summary import latest_summary
from forge_ray.metrics.reports import Batch, StepReport, send_interval
from tests.support.jobs import FORGE_RAY, start_job
from tests.support.trackers import MLflowServer, WandbServer
from tests.support.watching import BEGAN, simulated, submit, worker

VALUES = {"loss": 2.5, "grad_norm": 0.7, "lr": 3e-4, "compute_sec": 0.9, "data_loading_sec": 0.01}
SAMPLE = dict.fromkeys(
    [*REDUCTIONS, *WITH_MEAN_AND_MIN, *INTERVAL_PEAKS, "gpu/used_gb", "gpu/temperature_c"], 0.5
)


def reporting(folder: Path, options: argparse.Namespace) -> None:
    """In a Ray Train worker, with a pause between steps so that caches are cold and threads get to run."""

    def measure(config: dict) -> None:
        import mlflow
        import ray.train
        import torch
        import wandb

        from forge_ray import MetricsTracker

        def timed(name: str, call, count: int) -> None:
            times = []
            for step in range(1, count + 1):
                time.sleep(0.002)
                started = time.perf_counter()
                call(step)
                times.append(1e6 * (time.perf_counter() - started))
            median, mean = statistics.median(times), statistics.fmean(times)
            with (folder / "results").open("a") as file:
                print(
                    f"{name:44} median {median:11,.1f}  mean {mean:11,.1f} us",
                    file=file,
                )

        with MetricsTracker(config["hub"], flops_per_token=1e9) as tracker:
            timed("MetricsTracker.step", lambda step: tracker.step(step, tokens=8, **VALUES), 1000)
            loss = torch.ones(())
            timed(
                "MetricsTracker.step, a tensor",
                lambda step: tracker.step(1000 + step, tokens=8, loss=loss),
                1000,
            )
        client, board = mlflow.MlflowClient(config["mlflow"]), wandb.init(mode="offline", dir=folder)
        run_id = client.create_run("0").info.run_id

        def log(step: int, synchronous: bool) -> None:
            points = [mlflow.entities.Metric(name, value, 0, step) for name, value in VALUES.items()]
            client.log_batch(run_id, points, synchronous=synchronous)
            board.log(VALUES)

        timed("MLflow and W&B in the loop", lambda step: log(step, True), 100)
        timed("the same, with MLflow's background queue", lambda step: log(100 + step, False), 300)
        board.finish()
        timed("ray.train.report", lambda _: ray.train.report(VALUES), 5)

    with MLflowServer(folder) as server, connected():
        import ray.train.torch

        from forge_ray.cluster.metrics.hub import Hub

        server.start()
        hub = Hub.start(submit(folder, steps=2000, log_interval=1000))
        ray.train.torch.TorchTrainer(
            measure,
            train_loop_config={"hub": hub, "mlflow": server.url},
            run_config=ray.train.RunConfig(storage_path=str(folder)),
        ).fit()
        hub.close("finished", 20)
    print((folder / "results").read_text(), end="")


def hub(folder: Path, options: argparse.Namespace) -> None:
    """The real actor, pinned to one core. This process sends what the ranks would, when they would."""
    ranks, seconds, interval = options.ranks, options.seconds, send_interval(options.ranks)
    with connected():
        from forge_ray.cluster.metrics.hub import Hub

        submission = submit(folder, steps=seconds)
        handle, workers = (
            Hub.start(submission),
            [worker(rank, ranks, peak_tflops=20) for rank in range(ranks)],
        )
        handle.send(Batch(workers[0], [], {})).result()
        [actor] = [
            each for each in psutil.Process().children(True) if "MetricsHub" in " ".join(each.cmdline())
        ]
        for thread in actor.threads():
            with contextlib.suppress(ProcessLookupError):
                os.sched_setaffinity(thread.id, {min(os.sched_getaffinity(0))})
        began, cpu, sent, calls, memory, lags = (
            time.time(),
            sum(actor.cpu_times()[:2]),
            [0] * ranks,
            0,
            [],
            [],
        )
        while min(sent) < seconds:
            for rank in range(ranks):
                time.sleep(max(0, began + calls * interval / ranks - time.time()))
                calls, done = calls + 1, min(seconds, int(time.time() - began))
                steps = [
                    StepReport(
                        n,
                        n + 1,
                        8192,
                        rank,
                        began + n,
                        began + n + 1,
                        0.7,
                        3e-4,
                        compute_sec=random.gauss(0.9, 0.01),
                    )
                    for n in range(sent[rank], done)
                ]
                stored, sent[rank] = handle.send(Batch(workers[rank], steps, SAMPLE)), done
            memory.append(actor.memory_info().rss >> 20)
            lags.append(done - latest_summary(submission.run)["step"])
        stored.result()
        share = (sum(actor.cpu_times()[:2]) - cpu) / (time.time() - began)
        handle.close("finished", 20)
    rows = list(history(submission.run, every_step=True))
    assert [row["train/loss"] for row in rows] == [(ranks - 1) / 2] * seconds, (
        "every step must have all its ranks"
    )
    print(f"{ranks} ranks, {seconds} steps: the hub used {share:.0%} of one core")
    print(f"every {interval:.0f} s, its memory in MiB: {memory}; steps that status was behind: {lags}")


def readers(folder: Path, options: argparse.Namespace) -> None:
    """A real collector's record is varied into a long journal, with a fault in each segment."""
    import orjson

    from forge_ray.metrics.reports import make_event

    for interval in (10, 1):
        with simulated(folder, name=f"every-{interval}", log_interval=interval) as simulation:
            simulation.train(range(1, 11), sample=SAMPLE, compute_sec=0.9, data_loading_sec=0.01)
        journal = Journal(simulation.submission)
        models = [row for table in journal.tables() for row in table.to_pylist() if row["seconds"]]
        models = [{name: value for name, value in row.items() if value is not None} for row in models]
        for first in range(11, options.steps + 1, MERGED_SIZES[-1]):
            records = [
                {
                    "time": BEGAN + first,
                    "event": orjson.dumps(make_event("fault", "", time=BEGAN + first)).decode(),
                }
            ]
            for step in range(first, min(first + MERGED_SIZES[-1], options.steps + 1)):
                noisy = dict.fromkeys(("train/loss", "train/grad_norm"), random.random())
                records.append(
                    models[(step - 1) % 10] | noisy | {"step": step, "time": BEGAN + step, "attempt": first}
                )
            journal.append(records)
        for command in ("status", "report", "history"):
            times = []
            for _ in range(3):
                started = time.perf_counter()
                subprocess.run(
                    [*FORGE_RAY, command, simulation.run.uri], check=True, stdout=subprocess.DEVNULL
                )
                times.append(time.perf_counter() - started)
            print(f"{command}, log_interval={interval}: {statistics.median(times):.2f} s")


def syncing(folder: Path, _: argparse.Namespace) -> None:
    """The whole command, into a tracker that has nothing yet."""
    for steps in (100, 10_000):
        with simulated(folder, name=f"of-{steps}", steps=steps) as simulation:
            simulation.train(range(1, steps + 1), sample=SAMPLE, compute_sec=0.9, data_loading_sec=0.01)
        points = sum(len(row) - 2 for row in history(simulation.run))
        for tracker in ("mlflow", "tensorboard"):
            command = [*FORGE_RAY, "sync", simulation.run.uri, f"metrics.enable_{tracker}=true"]
            started = time.perf_counter()
            subprocess.run(command, check=True, capture_output=True)
            print(f"{steps} steps, {points:,} points, to {tracker}: {time.perf_counter() - started:.2f} s")


def outage(folder: Path, options: argparse.Namespace) -> None:
    """One worker trains while a real MLflow server and a stand-in for W&B's fail in every way."""
    settings = [
        "train.steps=1000000",
        "cluster.max_workers=1",
        "metrics.enable_mlflow=true",
        "metrics.enable_wandb=true",
    ]
    with MLflowServer(folder) as mlflow, WandbServer() as wandb:
        env, phases = os.environ | wandb.env | {"MLFLOW_TRACKING_URI": mlflow.url}, {}

        def phase(name: str, *actions: str) -> None:
            for action in actions:
                for server in (wandb, mlflow):
                    getattr(server, action)()
            if actions == ("start",):
                job.until(
                    lambda: not any(each["behind"] for each in job.status()["trackers"]), "both catch up"
                )
            phases[name] = (time.time(), time.time() + options.phase)
            time.sleep(options.phase)

        with start_job(folder / "runs", *settings, env=env) as job:
            job.training_on(1, steps=20)
            phase("down at the start")
            phase("up", "start")
            phase("killed", "kill")
            phase("hanging", "start", "hang")
            phase("down at the end", "kill")
            subprocess.run([*FORGE_RAY, "stop", job.run.uri], check=True, capture_output=True)
            job.ends()
            exited = time.time()
        times = [row["time"] for row in history(job.run, every_step=True)]
        for name, (start, end) in phases.items():
            gaps = [later - earlier for earlier, later in itertools.pairwise(times) if start < later < end]
            print(f"{name:18} step: median {1e3 * statistics.median(gaps):.1f}, max {1e3 * max(gaps):.0f} ms")
        print(f"exit {exited - times[-1]:.1f} s after the last step")
        for server in (wandb, mlflow):
            server.start()
        subprocess.run([*FORGE_RAY, "sync", job.run.uri], check=True, env=env, capture_output=True)
        expected = [(row["step"], row["train/loss"]) for row in history(job.run)]
        assert mlflow.points("run") == wandb.points("run") == expected
        print(f"after sync, both servers hold the {len(expected)} logged steps exactly once")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (reporting, hub, readers, syncing, outage)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts), help=", ".join(parts))
    parser.add_argument("--ranks", type=int, default=4096)
    parser.add_argument("--seconds", type=int, default=60, help="of the hub's load")
    parser.add_argument("--steps", type=int, default=1_000_000, help="in the journal that is read")
    parser.add_argument("--phase", type=float, default=6, help="seconds of each outage")
    arguments = parser.parse_args()
    for chosen in arguments.parts:
        with tempfile.TemporaryDirectory() as scratch:
            parts[chosen](Path(scratch), arguments)
