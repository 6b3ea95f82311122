"""Whole runs through the commands that users type, on a real cluster."""

import itertools
import json
import random
import re
import shlex
import shutil
import signal
from pathlib import Path

import pytest

from forge_ray.checkpoint.catalog import find
from forge_ray.config import Data, Job, Run
from forge_ray.data.stream import Stream
from forge_ray.runs import latest_submission
from tests.support.cluster import LocalCluster
from tests.support.jobs import FORGE_RAY, forge_ray, json_lines, start_job
from tests.support.reference import transformers_losses
from tests.support.saved_state import loaded

THIRTY = ["train.steps=30", "train.dtype=float32", "optimizer.lr=1e-3", "optimizer.warmup_steps=5"]


def on(workers):
    return [f"cluster.min_workers={workers}", f"cluster.max_workers={workers}"]


@pytest.fixture(scope="module")
def env():
    with LocalCluster(1, num_cpus=3) as cluster:
        yield cluster.env


def finished(storage, env, *settings, **options):
    with start_job(storage, *settings, env=env, **options) as job:
        job.ends()
    return job


def files(folder):
    return {path: path.read_bytes() for path in Path(folder.uri).rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def parent(tmp_path_factory, env):
    settings = [
        *on(2),
        "train.micro_batch=3",
        "checkpoint.keep=1",
        "checkpoint.keep_every=10",
        "metrics.log_interval=5",
    ]
    return finished(tmp_path_factory.mktemp("runs"), env, *THIRTY, *settings)


def test_two_workers_give_the_losses_of_a_plain_transformers_loop(parent):
    assert parent.losses() == pytest.approx(
        transformers_losses(latest_submission(parent.run).job()), abs=1e-4
    )
    assert parent.saved_steps() == [10, 20, 30]


def assert_rates_are_tokens_over_wall_time(rows):
    for before, row in itertools.pairwise(rows):
        assert row["train/tokens_per_sec"] == pytest.approx(
            5 * 8 * 128 / (row["time"] - before["time"]), rel=0.01
        )


def test_the_rate_is_true_with_accumulation(parent):
    rows = json_lines(forge_ray("history", parent.run).stdout)
    assert [row["step"] for row in rows] == [5, 10, 15, 20, 25, 30]
    assert_rates_are_tokens_over_wall_time(rows)


def test_a_finished_run_does_nothing(parent):
    before = files(parent.run)
    again = forge_ray("train", f"{parent.run}/config.toml")
    assert (again.returncode, "already finished" in again.stdout) == (0, True)
    assert files(parent.run) == before


def test_config_toml_alone_gives_the_same_losses_through_a_kill_and_another_worker_count(
    parent, env, tmp_path
):
    command = [*FORGE_RAY, "train", f"{parent.run}/config.toml"]
    # The whole batch is evaluated slowly after step 12, which leaves time for the kill.
    slow = ["train.micro_batch=1", "eval.every_steps=12", "eval.sequences=2000", "checkpoint.every_steps=4"]
    with start_job(tmp_path, *on(3), *slow, env=env, command=command) as job:
        job.until(job.saved_steps, "a checkpoint")
        job.process.send_signal(signal.SIGKILL)
        job.ends(-signal.SIGKILL)
    resumed = finished(tmp_path, env, *on(1), "train.micro_batch=8", command=command)
    restore = resumed.events("restore")[-1]
    assert (restore["source"], restore["world_size"]) == ("checkpoint", 1)
    assert 0 < restore["step"] < 30
    assert resumed.losses() == pytest.approx(parent.losses(), abs=1e-4)
    assert_rates_are_tokens_over_wall_time(json_lines(forge_ray("history", resumed.run).stdout)[-2:])


def test_forks_continue_from_their_parent_and_leave_it_alone(parent, env, tmp_path):
    before, theirs = files(parent.run), parent.losses()
    same = finished(tmp_path, env, f"run.fork_from={parent.run}@20", name="same")
    assert same.losses() == {step: loss for step, loss in theirs.items() if step > 20}
    assert json.loads(forge_ray("status", same.run, "--json").stdout)["parent"] == f"{parent.run}@20"
    assert files(parent.run) == before

    copy = shutil.copytree(parent.run.uri, tmp_path / "copy")
    with start_job(
        tmp_path, f"run.fork_from={copy}@20", "optimizer.lr=1e-2", env=env, name="faster"
    ) as faster:
        faster.until(faster.saved_steps, "the fork has its own copy")
        shutil.rmtree(copy)
        faster.ends()
    assert faster.losses()[21] == theirs[21]
    assert abs(faster.losses()[23] - theirs[23]) > 1e-3


def test_the_printed_commands_find_planted_garbage_and_give_a_run_without_the_spike(env, tmp_path):
    draw = random.Random(0)
    documents = [" ".join(draw.choices(["alpha", "beta", "gamma", "delta"], k=60)) for _ in range(450)]
    documents.append("GARBAGE" + "".join(draw.choices("#$%&*0123456789", k=50)))
    (tmp_path / "text.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in documents))

    def garbage_steps(seed):
        stream = Stream(Job(run=Run(seed=seed), data=Data(path=str(data))))
        targets = {step: stream.batch(step, range(8)).targets for step in range(1, 141)}
        return [step for step, ids in targets.items() if ((ids > ord(" ")) & (ids < ord("a"))).any()]

    # One spike, after the loss has stopped falling steeply: the garbage lies in one sample, of a late step.
    for shuffle in range(20):
        data = tmp_path / f"data-{shuffle}"
        options = ["--output", data, "--tokenizer", "bytes", "--seed", shuffle]
        assert forge_ray("prepare", tmp_path / "text.jsonl", *options).returncode == 0
        if max(len(garbage_steps(seed)) for seed in range(3)) == 1:
            break
    seed = next(seed for seed in range(100) if 90 < min(garbage_steps(seed), default=0) < 130)
    settings = [f"data.path={data}", f"run.seed={seed}", "train.steps=140", *on(1)]
    job = finished(tmp_path, env, *settings, "checkpoint.every_steps=10", "checkpoint.keep=1")

    (spike,) = job.events("spike")
    read, fork = re.findall(r"forge-ray (.*)", spike["message"])
    assert fork in job.log
    assert "GARBAGE" in forge_ray(*shlex.split(read)).stdout
    name = re.search(r"run.name=(\S+)", fork)[1]
    calm = finished(tmp_path, env, command=[*FORGE_RAY, *shlex.split(fork)], name=name)
    assert spike["step"] not in calm.losses()
    assert max(calm.losses().values()) < (spike["loss"] + spike["usual"]) / 2
    assert calm.events("spike") == []


def test_a_run_that_diverges_stops_with_its_steps_and_saves_nothing_broken(env, tmp_path):
    wild = [
        "optimizer.lr=1e30",
        "optimizer.warmup_steps=0",
        "optimizer.weight_decay=0",
        "checkpoint.every_steps=1",
    ]
    with start_job(tmp_path, *on(2), *wild, env=env) as job:
        job.ends(code=1)
    assert re.search(r"error: .*not finite in steps \d+ to \d+ \(samples \d+ to \d+\)", job.log)
    assert "Traceback" not in job.log
    assert len(job.events("skipped_step")) == 5
    assert all(shard.local.isfinite().all() for shard in loaded(find(job.run)).tensors.values())
