"""Preparing, training and resuming wholly on a real S3 server, through its crashes."""

import gzip
import io
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from tokenizers import Tokenizer

from forge_ray.config import Data, Job
from forge_ray.data import blocks
from forge_ray.data.prepare.workers import IN_PROCESS, Workers
from forge_ray.data.stream import Stream
from forge_ray.storage import Folder
from tests.support.datasets import jsonl, numbered_texts, prepared
from tests.support.jobs import FORGE_RAY, RunningJob, forge_ray
from tests.support.s3 import s3  # noqa: F401
from tests.support.servers import running, wait_for


@pytest.fixture(scope="module")
def server(s3):  # noqa: F811
    return s3


@pytest.fixture(scope="module")
def local(server, tmp_path_factory):
    """A corpus on the server at raw/, and the dataset that a local copy of it gives."""
    folder, table = tmp_path_factory.mktemp("local"), io.BytesIO()
    pq.write_table(pa.table({"text": numbered_texts(2000, "b")}), table)
    for raw in (Folder(f"{server.uri}/raw"), Folder(str(folder / "raw"))):
        raw.write("a.jsonl.gz", gzip.compress(jsonl(numbered_texts(2000, "a"))))
        raw.write("deep/b.parquet", table.getvalue())
    prepared(folder / "raw", folder / "data")
    return Folder(str(folder / "data"))


@pytest.fixture(scope="module")
def remote(server, local):
    done = forge_ray("prepare", f"{server.uri}/raw", "--output", f"{server.uri}/data", "--tokenizer", "bytes")
    assert done.returncode == 0, done.stderr
    return Folder(f"{server.uri}/data")


def test_prepare_and_a_reader_ride_out_a_crash(server, local, remote):
    job = Job(data=Data(path=remote.uri))
    stream, left, impatient = Stream(job), Stream(job), Stream(job)
    crashed = threading.Event()

    def submit(task):
        if not crashed.is_set():
            server.stop()
            crashed.set()
        return IN_PROCESS.submit(task)

    with ThreadPoolExecutor() as pool:
        workers = Workers(lambda: 1, submit)
        preparing = pool.submit(prepared, f"{server.uri}/raw/**/*.*", f"{server.uri}/again", workers=workers)
        wait_for(lambda: crashed.is_set() or preparing.done(), "the crash")
        try:
            with left.prefetched([1], range(8)):
                pass  # leaving does not wait for the server
            with (
                mock.patch.object(blocks, "RETRY_SECONDS", 0),
                impatient.prefetched([1], range(1)) as batches,
                pytest.raises(OSError, match="AWS"),
            ):
                next(batches)
            reading = pool.submit(stream.batch, 1, range(8))
        finally:
            server.start()
    expected = Stream(Job(data=Data(path=local.uri))).batch(1, range(8))
    assert (reading.result().inputs == expected.inputs).all()
    assert preparing.result()["splits"] == local.read_json("manifest.json")["splits"]
    assert Folder(f"{server.uri}/again").names() == local.names() == remote.names()
    wait_for(
        lambda: all(each.name != "data-prefetch" for each in threading.enumerate()), "the threads to end"
    )


def test_a_run_trains_through_a_crash_and_resumes(server, local, remote, tmp_path):
    run = Folder(f"{server.uri}/runs/run")

    def train(log):
        settings = [
            *(f"data.path={remote}", f"run.storage={server.uri}/runs", "run.name=run", "train.steps=100000"),
            *("cluster.max_workers=1", "checkpoint.every_steps=20", "metrics.enable_mlflow=false"),
        ]
        return running([*FORGE_RAY, "train", *settings], log, cwd=tmp_path)

    def stop(job):
        assert forge_ray("stop", run).returncode == 0
        job.ends()
        return max(job.saved_steps())

    with train(tmp_path / "first.log") as process:
        job = RunningJob(process, run, tmp_path / "first.log")
        job.until(job.saved_steps, "a checkpoint")
        server.stop()
        logged = job.log.count("loss")
        try:
            job.until(lambda: job.log.count("loss") > logged, "a step without storage")
        finally:
            server.start()
        before = max(job.until(job.saved_steps, "the checkpoints"))
        job.until(lambda: max(job.saved_steps(), default=0) > before, "a checkpoint after the crash")
        stopped = stop(job)
    with train(tmp_path / "second.log") as process:
        job = RunningJob(process, run, tmp_path / "second.log")
        job.until(lambda: max(job.saved_steps(), default=0) > stopped, "a checkpoint after the resume")
        last = stop(job)
    losses = job.losses()
    assert sorted(losses) == list(range(1, last + 1))
    assert losses[stopped + 1] < losses[1] - 1

    stream = Stream(Job(data=Data(path=local.uri)))
    sample = Tokenizer.from_buffer(stream.tokenizer.read_json()).decode(
        stream.batch(7, range(1)).inputs[0].tolist(), False
    )
    shown = forge_ray("inspect", run, "--step", 7).stdout
    assert shown.startswith(f"--- step 7, row 0, dataset data ---\n{sample[:-2]}")
    assert shown.count("--- step 7") == 8
