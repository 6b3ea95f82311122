import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from forge_ray.errors import BadInput
from forge_ray.storage import Folder


def test_files_are_written_listed_read_in_part_and_deleted(tmp_path):
    folder = Folder(tmp_path / "new")
    assert folder.names() == []
    assert folder.read_json("absent.json") is None
    (folder / "inner").write("a.gz", b"0123456789")
    assert folder.sizes() == {"inner/a.gz": 10}
    assert folder.read("inner/a.gz", 7, 100) == b"789"
    assert folder.read("inner/a.gz", 50, 1) == b""
    (folder / "inner").delete_all()
    assert folder.names() == []


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path, monkeypatch):
    folder = Folder(tmp_path)
    folder.write("file", b"old")

    def disk_is_full(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", disk_is_full)
    with pytest.raises(OSError, match="No space"):
        folder.write("file", b"new")
    assert [path.name for path in tmp_path.iterdir()] == ["file"]
    assert folder.read("file") == b"old"


@pytest.mark.parametrize(
    "uri", ["s3://key:hunter2@bucket/x", "s3://key:hunter2/x@bucket", "s3://b/x?token=hunter2"]
)
def test_a_secret_in_a_location_is_refused_without_being_repeated(uri):
    with pytest.raises(BadInput) as refusal:
        Folder(uri)
    assert "hunter2" not in str(refusal.value)
    assert "AWS_SECRET_ACCESS_KEY" in str(refusal.value)


@pytest.mark.parametrize(
    ("location", "cause"),
    [
        *(
            (typo, "mistyped URI")
            for typo in ("s3:/b/runs", "gs:b", "S3//b", "s3;//b", " s3://b", "s3:\\\\b", "https:/b", "://b")
        ),
        *((uri, "names no bucket") for uri in ("s3://", "s3:///runs", "gs:///")),
        *((uri, "not a bucket's name") for uri in ("s3://[b/x", "s3://my bucket", "gs://$BUCKET/x")),
        ("s3://b/x/../y", "cannot hold"),
        ("s3://b/x\r", "line break"),
        ("file://host/x", "not supported"),
        ("", "empty"),
        ("~no-such-user/x", "no home folder"),
        *((path, "not valid UTF-8") for path in (os.fsdecode(b"/caf\xe9\x1b[2J"), "s3://b/\udce9")),
        ("/a\0b", "NUL"),
        pytest.param("/" + "é" * 128, "longer than 255 bytes", id="long name"),
        pytest.param("/a" * 2000, "too long", id="long path"),
        pytest.param("s3://b/" + "a" * 900, "too long", id="long key"),
    ],
)
def test_a_location_that_cannot_work_is_refused(location, cause):
    with pytest.raises(BadInput, match=cause) as refusal:
        Folder(location)
    assert str(refusal.value).isprintable()


def test_a_location_has_one_spelling_and_room_for_a_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert Folder("S3://b//x/./y/").uri == "s3://b/x/y"
    assert Folder("./s3:/b").uri == f"{tmp_path}/s3:/b"
    assert Folder("12:30/x").uri == Folder(f"file://{tmp_path}/12:30/x").uri
    assert (Folder("/") / "x").uri == "/x"
    assert len((Folder("s3://b/" + "a" * 817) / ("c" * 100)).uri) == 925


def test_a_folder_can_be_listed_while_it_comes_and_goes(tmp_path):
    folder, done = tmp_path / "journal", threading.Event()

    def come_and_go():
        while not done.is_set():
            folder.mkdir()
            folder.rmdir()

    with ThreadPoolExecutor(1) as pool:
        pool.submit(come_and_go)
        try:
            assert not any(Folder(folder).names() or Folder(tmp_path).sizes() for _ in range(3000))
        finally:
            done.set()
