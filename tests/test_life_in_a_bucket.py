"""A run's whole life and a resumed `prepare`, on a real S3 server and on a GCS emulator."""

import contextlib
import json
import re
import signal
from unittest import mock

import pytest

from forge_ray import runs
from forge_ray.checkpoint import catalog
from forge_ray.storage import Folder
from tests.support.datasets import jsonl, numbered_texts, prepared
from tests.support.gcs import gcs  # noqa: F401
from tests.support.jobs import FORGE_RAY, RunningJob, forge_ray
from tests.support.s3 import s3  # noqa: F401
from tests.support.servers import running


@pytest.fixture(params=["s3", "gcs"])
def bucket(request):
    return Folder(request.getfixturevalue(request.param).uri)


def test_a_killed_prepare_resumes_to_the_same_dataset(bucket, tmp_path):
    local = Folder(tmp_path)
    for raw in (bucket / "raw", local / "raw"):
        for name in ("a", "deep/b"):
            raw.write(f"{name}.jsonl", jsonl(numbered_texts(1000, name)))

    def receipts_written(folder, killed_at=None):
        written, write = [], Folder.write

        def noting(self, name, *arguments, **options):
            if killed_at and killed_at in self.path(name):
                raise KeyboardInterrupt
            written.append(self.path(name))
            write(self, name, *arguments, **options)

        with mock.patch.object(Folder, "write", noting), contextlib.suppress(KeyboardInterrupt):
            prepared(folder / "raw", folder / "data")
        return {path for path in written if re.search(r"/unfinished/[0-9a-f]+\.json$", path)}

    receipts_written(local)
    before = receipts_written(bucket, killed_at="/shards/")
    assert before and not bucket.exists("data/manifest.json")
    assert not before & receipts_written(bucket)
    manifests = [each.read_json("data/manifest.json")["splits"] for each in (bucket, local)]
    assert manifests[0] == manifests[1]
    assert (bucket / "data").sizes().keys() == (local / "data").sizes().keys()


def test_a_run_refuses_a_twin_resumes_after_a_kill_prunes_and_exports(bucket, tmp_path):
    bucket.write("corpus.jsonl", jsonl(numbered_texts(2000)))
    prepared(f"{bucket}/corpus.jsonl", bucket / "corpus")
    run = bucket / "runs/run"
    settings = [
        *(f"data.path={bucket}/corpus", f"run.storage={bucket}/runs", "run.name=run", "train.steps=100000"),
        *("cluster.max_workers=1", "checkpoint.every_steps=20", "checkpoint.keep=2"),
        "metrics.enable_mlflow=false",
    ]

    @contextlib.contextmanager
    def training(log):
        with running([*FORGE_RAY, "train", *settings], tmp_path / log, cwd=tmp_path) as process:
            yield RunningJob(process, run, tmp_path / log)

    with training("first.log") as job:
        job.until(job.saved_steps, "a checkpoint")
        twin = forge_ray("train", *settings, cwd=tmp_path)
        assert (twin.returncode, "Another job is running" in twin.stderr) == (2, True), twin.stderr
        job.process.send_signal(signal.SIGKILL)
    saved = max(job.saved_steps())
    with training("second.log") as job:
        job.until(lambda: max(job.saved_steps()) >= saved + 40, "two more checkpoints")
        assert forge_ray("stop", run).returncode == 0
        job.ends()

    found = json.loads(forge_ray("status", run, "--json").stdout)
    [restore] = job.events("restore")
    assert (found["state"], len(runs.submissions(run))) == ("stopped", 2)
    assert restore["step"] >= saved
    assert list(job.losses()) == list(range(1, found["step"] + 1))
    pins = [int(name.removesuffix(".json")) for name in (run / "pins").names()]
    stored = [entry.step for entry in catalog.entries(run) if entry.bytes and entry.step not in pins]
    assert len(stored) <= 2 and min(stored) > saved
    assert found["checkpoints"][-1]["step"] == found["step"]

    done = forge_ray("export", run, "--output", bucket / "model")
    assert done.returncode == 0, done.stderr
    assert bucket.read_json("model/export.json")["step"] == found["step"]
    assert (bucket / "model").sizes()["model.safetensors"] > 0

    fork = runs.submit(bucket / "runs/fork", {})
    catalog.copy_into(fork, catalog.find(run))
    assert catalog.find(fork.run).source().receipts == catalog.find(run).source().receipts
