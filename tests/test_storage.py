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
