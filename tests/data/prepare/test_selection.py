"""A folder gives the corpus that its owner meant, or a refusal that names the files."""

import gzip
import json
import os
import re

import pyarrow as pa
import pytest

from forge_ray.cli.exits import plain_errors
from forge_ray.commands.prepare import run_prepare
from forge_ray.data.prepare.pipeline import Request
from forge_ray.errors import BadInput
from tests.support.datasets import jsonl, prepared, stored_texts

TEXTS = ["the first document", "the second document"]
DATA, OTHER = jsonl(TEXTS), jsonl(["another"])


def folder_of(root, files):
    for name, data in files.items():
        (root / "in" / name).parent.mkdir(parents=True, exist_ok=True)
        (root / "in" / name).write_bytes(data)
    return root / "in"


def corpus_of(root, given):
    prepared(given, root / "out")
    return sorted(stored_texts(root / "out"))


def test_folders_and_globs_name_each_file_once(tmp_path):
    names = ("a.jsonl", "deep/er/b.jsonl", ".cache/c.jsonl", "README.md", "info.json")
    folder = folder_of(tmp_path, {name: jsonl([name]) for name in names})
    for number, (pattern, count) in enumerate(
        {"": 2, "*.jsonl": 1, "**/*.jsonl": 2, "*/*/?.jsonl": 1}.items()
    ):
        said = []
        prepared([folder / pattern] * 2, tmp_path / f"out{number}", say=said.append)
        assert len(stored_texts(tmp_path / f"out{number}")) == count
        assert ["Left out 2 file(s)" in line for line in said] == ([] if pattern else [True])
    with pytest.raises(BadInput, match="does not exist"):
        prepared(tmp_path / "nowhere", tmp_path / "out")


@pytest.mark.parametrize(
    "files",
    [
        {"data.json": DATA, "LICENSE.txt": b"MIT" * 1000},
        {"data.json": json.dumps(TEXTS).encode(), "stats.json": b'{"rows": 2}', "sub/README.txt": b"x"},
        {"data.csv": "\n".join(["text", *TEXTS]).encode(), "SHA256SUMS.txt": b"0", "about.md": b"x"},
        {"data.jsonl": DATA, "labels.csv": b"id,label\n1,a", "data.zip": b"PK", "logo.png": b"x" * 1000},
        {"a.md": TEXTS[0].encode(), "b/README.md": TEXTS[1].encode(), "LICENSE-MIT.txt": b"MIT"},
        {"the train robbery.txt": TEXTS[0].encode(), "turing test.md": TEXTS[1].encode()},
        {"x.jsonl": jsonl(TEXTS[:1]), "x.jsonl.gz": gzip.compress(jsonl(TEXTS[1:]))},
        {"data.jsonl": DATA, "notes.txt": b"a note"},
        {"Robots.txt": TEXTS[0].encode(), "License to kill.txt": TEXTS[1].encode()},
        {"test-0.jsonl": jsonl(TEXTS[:1]), "test-1.jsonl": jsonl(TEXTS[1:])},
    ],
    ids="+".join,
)
def test_the_intended_corpus(tmp_path, files):
    assert corpus_of(tmp_path, folder_of(tmp_path, files)) == TEXTS


@pytest.mark.parametrize(
    "files",
    [
        {"train.jsonl": DATA, "test.jsonl": OTHER},
        {"data.jsonl": DATA, "data_val.jsonl": OTHER},
        {"c4-train.0.json": DATA, "c4-validation.0.json": OTHER},
        {"train/0.jsonl": DATA, "dev/0.jsonl": OTHER},
        {"Stories-train.txt": b"a", "Stories-valid.txt": b"b"},
        {"x.jsonl": DATA, "x.jsonl.gz": gzip.compress(DATA)},
        {"x.jsonl": DATA, "x.csv": "\n".join(["text", *TEXTS]).encode()},
        {"x.txt": b"a", "x (1).txt": b"a"},
        {"LICENSE.txt": b"MIT", "wiki.raw": b"text"},
        {"notes.txt": b"see the archive", "corpus.zip": b"PK" * 100},
        {"notes.txt": b"a note", "data.json": b'{"body": "a document"}'},
        {"data.json": DATA, "misc.txt": b"a note, or a document"},
        {"index.jsonl": OTHER, "book.md": b"a long book " * 100},
    ],
    ids="+".join,
)
def test_an_unclear_folder_is_refused_with_its_files(tmp_path, files):
    with pytest.raises(BadInput) as refusal:
        prepared(folder_of(tmp_path, files), tmp_path / "out")
    assert all(name in str(refusal.value) for name in files)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    "files",
    [{"a.json": DATA, "b.json": b'{"body": "x"}'}, {"a.csv": b"text\nsome words", "b.csv": b"body\nx"}],
)
def test_a_part_with_another_field_is_not_left_out(tmp_path, files):
    with pytest.raises(BadInput, match=r"/b\.\w+.* no (field|column) 'text'"):
        prepared(folder_of(tmp_path, files), tmp_path / "out")


def test_files_that_are_named_are_read(tmp_path):
    files = {"web/data.jsonl": DATA, "dev/data.jsonl": OTHER, "LICENSE.txt": b"MIT"}
    folder = folder_of(tmp_path, files)
    assert corpus_of(tmp_path, [folder / name for name in files]) == ["MIT", "another", *TEXTS]


@pytest.mark.parametrize("names", [("train.jsonl", "test.jsonl"), ("train/0.jsonl", "valid/0.jsonl")])
def test_splits_that_the_shell_has_named_are_merged_only_on_request(tmp_path, names):
    folder = folder_of(tmp_path, dict(zip(names, (DATA, OTHER), strict=True)))
    named = [folder / name for name in names]
    with pytest.raises(BadInput, match=f"evaluation .*{names[1]}.* --merge-splits"):
        prepared(named, tmp_path / "out")
    for inputs, output in ((named, tmp_path / "of-names"), (folder, tmp_path / "of-folder")):
        prepared(inputs, output, merge_splits=True)
        assert sorted(stored_texts(output)) == ["another", *TEXTS]


def test_links_give_each_file_once(tmp_path):
    folder = folder_of(tmp_path, {"a/x.jsonl": DATA, "../far/y.jsonl": OTHER, "../outside.jsonl": DATA})
    links = {
        "a/loop": "..",
        "up": "..",
        "again": "a",
        "z.jsonl": "a/x.jsonl",
        "far": "../far",
        "self": "self",
    }
    for name, target in links.items():
        (folder / name).symlink_to(target)
    assert corpus_of(tmp_path, folder) == ["another", *TEXTS]
    (folder / "gone.jsonl").symlink_to("nowhere")
    with pytest.raises(BadInput, match=r"gone\.jsonl is a link to a file that is missing"):
        prepared(folder, tmp_path / "other")


def test_a_save_to_disk_folder_gives_its_listed_files(tmp_path):
    state = {"_data_files": [{"filename": "data-00000-of-00001.arrow"}], "_split": "train"}
    folder = folder_of(tmp_path, {"state.json": json.dumps(state).encode(), "dataset_info.json": b"{\n}"})
    table = pa.table({"text": TEXTS})
    for name in ("cache-1f.arrow", "data-00000-of-00001.arrow"):
        with pa.ipc.new_stream(folder / name, table.schema) as writer:
            writer.write_table(table)
    assert corpus_of(tmp_path, folder) == corpus_of(tmp_path / "glob", folder / "*.arrow") == TEXTS
    (folder / name).unlink()
    with pytest.raises(BadInput, match=f"missing: .*{name}"):
        prepared(folder, tmp_path / "other")


def test_file_names_stay_text(tmp_path, capsys):
    def run(given, output):
        run_prepare(Request([str(given)], str(tmp_path / output), "bytes"))

    def refusal(given, output):
        with pytest.raises(SystemExit, match="2"), plain_errors():
            run(given, output)
        return capsys.readouterr().err

    odd = os.fsdecode(b"caf\xe9")
    folder = folder_of(tmp_path, {"a.jsonl": DATA, f"{odd}.png": b"", "\x1b[2J.png": b""})
    run(folder, "out")
    said = capsys.readouterr().out
    assert r"\x1b[2J.png" in said
    assert r"caf\udce9.png" in said
    (folder / "\x1b[2J.jsonl").write_text("broken")
    assert r"\x1b[2J.jsonl, line 1" in refusal(folder, "other")
    (folder / f"{odd}.jsonl").write_bytes(OTHER)
    for given, output in ((folder, "other"), (folder / f"{odd}.jsonl", "other"), (folder / "a.jsonl", odd)):
        assert re.search(r"caf\\udce9.* is not UTF-8", refusal(given, output))
