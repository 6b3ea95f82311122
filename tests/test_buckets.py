"""A folder on a real S3 server and on a GCS emulator, through Arrow's clients."""

import json
import random
import threading
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest

from forge_ray import runs, storage
from forge_ray.cluster.submission import BUCKET_POLL_SECONDS, POLLS_PER_LISTING
from forge_ray.metrics.hub import collector
from forge_ray.metrics.journal.segments import Journal
from forge_ray.metrics.journal.summary import write_summary
from forge_ray.metrics.trackers import serve
from forge_ray.metrics.trackers.base import run_info
from forge_ray.metrics.trackers.follow import Follower
from forge_ray.storage import Folder
from tests.support.gcs import gcs  # noqa: F401
from tests.support.s3 import relayed, s3  # noqa: F401
from tests.support.watching import submit

PART = 10 * 2**20  # Arrow's, for S3


@pytest.fixture(params=["s3", "gcs"])
def folder(request):
    return Folder(request.getfixturevalue(request.param).uri) / request.node.originalname


@pytest.fixture
def relay(s3):  # noqa: F811
    with relayed(s3) as relay:
        yield relay


def test_the_emulator_lists_a_folder_only_as_a_prefix_as_gcs_does(gcs):  # noqa: F811
    for name in ("file", "folder/file"):
        Folder(f"{gcs.uri}/listed").write(name, b"")
    query = "prefix=listed/&delimiter=/&includeTrailingDelimiter=true"
    with urllib.request.urlopen(f"{gcs.url}/storage/v1/b/forge/o?{query}") as reply:
        listing = json.load(reply)
    assert [each["name"] for each in listing["items"]] == ["listed/file"]
    assert listing["prefixes"] == ["listed/folder/"]


def test_a_bucket_behaves_as_a_local_folder(folder, tmp_path):
    chance, local = random.Random(0), Folder(tmp_path)
    for _ in range(40):
        inner = "/".join(chance.choices(["a", "ab", "é #%+"], k=chance.randint(1, 2)))
        name, data = chance.choice(["f", "f.gz"]), chance.randbytes(chance.choice([0, 9]))
        action = chance.choice(["write", "write", "delete", "delete_all"])
        for each in (folder / inner, local / inner):
            getattr(each, action)(*{"write": (name, data), "delete": (name,), "delete_all": ()}[action])
        assert folder.sizes() == local.sizes()
        # An emptied folder may linger, or not.
        assert {path.split("/")[0] for path in local.sizes()} <= set(folder.names()) <= set(local.names())
        assert (folder / inner).exists(name) == (action == "write")
        if action == "write":
            assert (folder / inner).read(name, 2, 4) == data[2:6]
    assert folder.read_json("absent.json") is None
    folder.delete_all()
    assert folder.sizes() == {}


def test_a_file_that_is_being_replaced_always_reads_whole(folder):
    done = threading.Event()
    folder.write_json("lease.json", 1)

    def replace():
        for value in ([1], [1] * 9):
            folder.write_json("lease.json", value)
            done.wait(0.02)

    def keep_replacing():
        while not done.is_set():
            replace()

    replace()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(keep_replacing)
        try:
            assert {len(folder.read_json("lease.json")) for _ in range(150)} <= {1, 9}
        finally:
            done.set()


def test_a_large_file_is_copied_in_pieces_and_an_interrupted_copy_leaves_nothing(
    folder, tmp_path, monkeypatch
):
    monkeypatch.setattr(storage, "UPLOAD_WINDOW", PART)
    data, local = random.Random(0).randbytes(PART + 5), Folder(tmp_path)
    folder.write("large", data)
    local.copy_from(folder, "large")
    assert local.read("large") == data

    def pieces():
        yield data[:PART]
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        folder._write("cut", pieces(), sync=True)
    assert folder.sizes() == {"large": len(data)}


def test_a_small_write_and_a_look_for_a_file_are_one_request_each(relay):
    folder = Folder("s3://forge/small")
    folder.write_json("lease.json", {})
    assert folder.read_json("stop.json") is None
    assert relay.requests == ["PUT /forge/small/lease.json", "HEAD /forge/small/stop.json"]


def test_the_bookkeeping_of_a_run_with_a_tracker_takes_under_three_requests_a_second(relay):
    """Each periodic task runs as often as it would in eight minutes."""
    submission = submit("s3://forge/rate")
    journal, follower = Journal(submission), Follower("TensorBoard", run_info(submission), print)

    def write():
        journal.append(
            [{"time": 0.0, "step": second, "kept_sec": 1.0, "logged": True, "train/loss": 1.0}] * 5
        )
        write_summary(submission, {})
        journal.merge_small_segments()

    tasks = [
        (runs.RENEW_SECONDS, submission._renew),
        (BUCKET_POLL_SECONDS, submission.stop_requested),
        (BUCKET_POLL_SECONDS * POLLS_PER_LISTING, submission.is_superseded),
        (collector.BUCKET_WRITE_SECONDS, write),
        (serve.BUCKET_POLL_SECONDS, follower.catch_up),
    ]
    for second in range(1, 481):
        for period, task in tasks:
            if second % period == 0:
                task()
    assert submission.run.read_json("trackers/tensorboard.json")["step"] == 480
    assert 1 < len(relay.requests) / 480 < 3


def test_an_upload_holds_one_window_in_memory(relay, monkeypatch):
    import pyarrow

    monkeypatch.setattr(storage, "UPLOAD_WINDOW", PART)
    before, held = pyarrow.total_allocated_bytes(), []
    relay.before_request = lambda _: held.append(pyarrow.total_allocated_bytes() - before)
    Folder("s3://forge/slow").write("shard", bytes(6 * PART))
    assert PART <= max(held) < 3 * PART


def test_an_upload_that_loses_a_part_fails_and_leaves_no_file(relay, monkeypatch):
    def cut_the_second_part(line):
        if "partNumber=2" in line:
            raise ConnectionResetError

    monkeypatch.setattr(storage, "UPLOAD_WINDOW", PART)
    relay.before_request, folder = cut_the_second_part, Folder("s3://forge/failed")
    with pytest.raises(OSError, match="AWS"):
        folder.write("shard", bytes(3 * PART))
    assert folder.sizes() == {}
