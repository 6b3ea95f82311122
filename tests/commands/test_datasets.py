"""prepare and inspect, as users call them."""

import contextlib
import json
import signal
import sys

import psutil
import pytest
from tokenizers import Tokenizer

from forge_ray.metrics.lines import printable
from tests.support.cluster import LocalCluster
from tests.support.datasets import GPT2, cached_tokenizer, jsonl, numbered_texts
from tests.support.jobs import FORGE_RAY, forge_ray, json_lines
from tests.support.servers import CHECKOUT, running, wait_for


def test_a_small_file_without_ray_or_torch(tmp_path):
    texts = [*numbered_texts(500), "a <|endoftext|> inside"]
    (tmp_path / "a.jsonl").write_bytes(jsonl(texts))
    tokenizer = Tokenizer.from_file(cached_tokenizer(GPT2))
    tokenizer.encode_special_tokens = True
    command = ["prepare", "a.jsonl", "--output", "out", "--tokenizer", GPT2]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPROFILEIMPORTTIME", "1")
        done = forge_ray(*command, cwd=tmp_path)
    assert "Wrote 501 documents" in done.stdout, done.stderr[-2000:]
    assert not {"ray", "torch"} & set(done.stderr.split())

    printed = json_lines(forge_ray("inspect", tmp_path / "out", "--ids").stdout)
    assert sorted(printed) == sorted([*tokenizer.encode(text).ids, 50256] for text in texts)
    summary = forge_ray("inspect", tmp_path / "out", "--verify").stdout
    assert "<|endoftext|> (50256)" in summary
    assert "501 documents match their checksums" in summary

    for arguments in (command, ["inspect", "."], ["inspect", "out", "--step", 1]):
        refused = forge_ray(*arguments, cwd=tmp_path)
        assert (refused.returncode, len(refused.stderr.splitlines())) == (2, 1), refused.stderr


def test_text_cannot_steer_the_terminal():
    assert printable("é\x1b[2J\r\x9b\u202e\tb\n") == "é\\x1b[2J\\r\\x9b\\u202e\tb\n"


def test_a_killed_pool_leaves_no_worker_and_a_cluster_gives_the_same_bytes(tmp_path):
    # Mostly a field that is not encoded: large enough to need workers, at little cost.
    line = json.dumps({"text": "one two three", "other": "x" * 10_000}) + "\n"
    (tmp_path / "a.jsonl").write_text(line * 7000)
    arguments = [tmp_path / "a.jsonl", "--tokenizer", "bytes", "--output"]

    with running([*FORGE_RAY, "prepare", *arguments, tmp_path / "pool"], tmp_path / "log") as process:
        children = psutil.Process(process.pid).children
        workers = wait_for(lambda: len(found := children()) > 1 and found, "workers")
        process.send_signal(signal.SIGKILL)

        def is_alive(worker):
            with contextlib.suppress(psutil.NoSuchProcess):
                return worker.status() != psutil.STATUS_ZOMBIE

        wait_for(lambda: not any(map(is_alive, workers)), "the workers to end")
    assert "unfinished" in forge_ray("inspect", tmp_path / "pool").stderr
    assert forge_ray("prepare", *arguments, tmp_path / "pool").returncode == 0

    with LocalCluster(nodes=2) as cluster:

        def job(output):
            command = [sys.executable, CHECKOUT / "jobs/prepare.py", *arguments, tmp_path / output]
            with running(command, tmp_path / f"{output}.log", env=cluster.env) as process:
                return process.wait(), (tmp_path / f"{output}.log").read_text()

        code, log = job("ray")
        assert code == 0, log
        (tmp_path / "a.jsonl").write_text("broken\n" + line * 4000)
        code, log = job("broken")
        assert (code, "a.jsonl, line 1:" in log, "Traceback" in log) == (2, True, False), log
    assert (tmp_path / "ray/manifest.json").read_bytes() == (tmp_path / "pool/manifest.json").read_bytes()
