"""Files as people have them give the clean file's result, and broken ones say where."""

import gzip
import io
import json
import tarfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from forge_ray.config import Data
from forge_ray.data.prepare.inputs import json_files, records, text_files
from forge_ray.data.stream import open_held_out
from forge_ray.errors import BadInput
from tests.support.datasets import (
    GPT2,
    cached_tokenizer,
    jsonl,
    numbered_texts,
    prepared,
    stored_ids,
    stored_texts,
)

TEXTS = [*numbered_texts(300), "same", "same", "", "line\u2028break\x85", "long " * 40_000]
CLEAN = jsonl(TEXTS)
BOM = b"\xef\xbb\xbf"


def zstd(data):
    return pa.compress(data, "zstd", asbytes=True)


def parquet(values, column="text"):
    sink = io.BytesIO()
    pq.write_table(pa.table({"id": range(len(values)), column: values}), sink, row_group_size=100)
    return sink.getvalue()


def with_other_fields():
    others = [1, "x", None, float("nan"), [1], {"text": 2}, 10**30, "\ud83d"]
    rows = [{"meta": others[number % len(others)], "text": text} for number, text in enumerate(TEXTS)]
    return "\n".join(map(json.dumps, rows)).encode()


VARIANTS = {
    "crlf.jsonl": CLEAN.replace(b"\n", b"\r\n"),
    "bom.jsonl": BOM + CLEAN,
    "bom-then-blank.jsonl": BOM + b"\r\n" + CLEAN,
    "blank-lines.jsonl": CLEAN.replace(b"\n", b"\n \n\n"),
    "no-final-newline.jsonl": CLEAN[:-1],
    "unescaped.ndjson": "\n".join(json.dumps({"text": each}, ensure_ascii=False) for each in TEXTS).encode(),
    "fields.jsonl": with_other_fields(),
    "UPPER.JSONL.GZ": gzip.compress(CLEAN),
    "two-members.json.gz": gzip.compress(CLEAN[:999]) + gzip.compress(CLEAN[999:]),
    "two-frames.jsonl.zst": zstd(CLEAN[:999]) + zstd(CLEAN[999:]),
    "odd [name] *.jsonl.zstd": zstd(CLEAN),
    "table.parquet": parquet(TEXTS),
    "dictionary.parquet": parquet(pa.array(TEXTS).dictionary_encode()),
}


def prepared_file(folder, name, data, **options):
    (folder / name).write_bytes(data)
    return prepared(folder / name, folder / f"{name}-out", **options)


@pytest.mark.parametrize("name", VARIANTS)
def test_a_variant_gives_the_clean_files_shards(tmp_path, name, monkeypatch):
    clean = prepared_file(tmp_path, "clean.jsonl", CLEAN)
    monkeypatch.setattr(text_files, "STEP_BYTES", 1000)
    monkeypatch.setattr(records, "CHUNK_BYTES", 5000)
    assert prepared_file(tmp_path, name, VARIANTS[name])["splits"] == clean["splits"]
    assert sorted(stored_texts(tmp_path / f"{name}-out")) == sorted(TEXTS)


def test_a_text_file_is_one_document(tmp_path):
    prepared_file(tmp_path, "a.TXT", BOM + "één\r\n\r\ntwo\r\n".encode())
    assert stored_texts(tmp_path / "a.TXT-out") == ["één\n\ntwo\n"]


@pytest.mark.parametrize(
    ("name", "data"), [("a.jsonl", b'{"body": "hi", "text": 3}'), ("a.parquet", parquet(["hi"], "body"))]
)
def test_another_text_field(tmp_path, name, data):
    with pytest.raises(BadInput, match="'text'"):
        prepared_file(tmp_path, name, data)
    prepared_file(tmp_path, name, data, text_field="body")
    assert stored_texts(tmp_path / f"{name}-out") == ["hi"]


@pytest.mark.parametrize(
    "line",
    [
        b'{"text": "cut',
        b'{"other": 1}',
        b'{"text": null}',
        b"[1]",
        b'{"text": "\xff"}',
        b'{"text": "\\ud83d"}',
    ],
)
def test_a_broken_line_stops_with_its_place_or_is_counted(tmp_path, line):
    data = jsonl(["a"]) + b"\n" + line + b"\n" + jsonl(["b"])
    with pytest.raises(BadInput, match=r"a\.jsonl, line 3: "):
        prepared_file(tmp_path, "a.jsonl", data)
    assert prepared_file(tmp_path, "a.jsonl", data, skip_bad=True)["skipped"] == 1
    assert sorted(stored_texts(tmp_path / "a.jsonl-out")) == ["a", "b"]


@pytest.mark.parametrize(("name", "compress"), [("a.jsonl.gz", gzip.compress), ("a.jsonl.zst", zstd)])
def test_a_truncated_archive_stops_or_keeps_what_came_before(tmp_path, name, compress):
    data = compress(jsonl(TEXTS[:100])) + compress(jsonl(TEXTS[100:]))[:12]
    with pytest.raises(BadInput, match=f"{name}, line 101: the file is truncated"):
        prepared_file(tmp_path, name, data)
    assert prepared_file(tmp_path, name, data, skip_bad=True)["skipped"] == 1
    assert sorted(stored_texts(tmp_path / f"{name}-out")) == sorted(TEXTS[:100])


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.parquet", parquet(TEXTS)[:-50], "row 1: the file is truncated"),
        ("a.parquet", parquet(["a", None]), "row 2: 'text' is null"),
        ("a.txt", b"a\nb\xff", "line 2 of the text is not UTF-8"),
        ("a.jsonl", b"\n", "no documents"),
        ("a.jsonl.gz", CLEAN, "line 1: the file is truncated or damaged"),
        ("a.csv", b"text\na", "nothing that prepare reads"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_bad_files(tmp_path, name, data, message):
    with pytest.raises(BadInput, match=message):
        prepared_file(tmp_path, name, data)


def test_a_document_over_the_limit_is_refused_without_being_held(tmp_path, monkeypatch):
    monkeypatch.setattr(json_files, "MAX_DOCUMENT_BYTES", 100_000)
    with pytest.raises(BadInput, match="line 305: the document is over the limit"):
        prepared_file(tmp_path, "a.jsonl", CLEAN + jsonl(["last"]))
    prepared_file(tmp_path, "a.jsonl", CLEAN + jsonl(["last"]), skip_bad=True)
    assert sorted(stored_texts(tmp_path / "a.jsonl-out")) == sorted([*TEXTS[:-1], "last"])


def test_folders_and_globs_name_each_file_once(tmp_path):
    for name in ("a.jsonl", "deep/er/b.jsonl", ".cache/c.jsonl", "README.md", "info.json"):
        (tmp_path / "in" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "in" / name).write_bytes(jsonl([name]))
    cases = {"": 2, "*.jsonl": 1, "**/*.jsonl": 2, "*/*/?.jsonl": 1}
    for number, (pattern, count) in enumerate(cases.items()):
        said = []
        prepared([tmp_path / "in" / pattern] * 2, tmp_path / f"out{number}", say=said.append)
        assert len(stored_texts(tmp_path / f"out{number}")) == count
        assert ["Left out 2 file(s)" in line for line in said] == ([] if pattern else [True])
    with pytest.raises(BadInput, match="does not exist"):
        prepared(tmp_path / "nowhere", tmp_path / "out")


def write_dclm(folder, sequences, promised=None):
    folder.mkdir()
    with tarfile.open(folder / "shard_00000000.tar", "w") as archive:
        for number, ids in enumerate(sequences):
            member, data = (
                tarfile.TarInfo(f"00000000_{number:08}_x.json.gz"),
                gzip.compress(json.dumps(ids).encode()),
            )
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    entry = {"shard": "shard_00000000", "num_sequences": promised or len(sequences)}
    (folder / "manifest.jsonl").write_text(json.dumps(entry) + "\n")


@pytest.mark.parametrize("given", ["", "manifest.jsonl"])
def test_dclm_shards_import_without_their_padding(tmp_path, given):
    cached_tokenizer(GPT2)
    real = [[5, 50256, 7, 0, 9], [1, 2, 3, 4, 50256]]
    write_dclm(tmp_path / "in", [*real, [8, 0, 50256, 50256, 50256], [6, 6, 6, 0, 128258], [128258] * 5])
    prepared(tmp_path / "in" / given, tmp_path / "out", GPT2, eos="!")
    assert sorted(stored_ids(tmp_path / "out")) == sorted([*real, [8, 0], [6, 6, 6, 0]])
    batch = open_held_out(str(tmp_path / "out"), Data(seq_len=16, mask_documents=True))[0].batch(range(1))
    assert batch.documents.max() == 4  # five documents: one of the four sequences has an end inside


def test_dclm_shards_that_are_short_or_from_another_tokenizer(tmp_path):
    write_dclm(tmp_path / "short", [[1, 2]], promised=2)
    write_dclm(tmp_path / "other", [[1, 300]])
    with pytest.raises(BadInput, match="has 1 sequences, and its manifest says 2"):
        prepared(tmp_path / "short", tmp_path / "out")
    with pytest.raises(BadInput, match="member 1: id 300 is outside"):
        prepared(tmp_path / "other", tmp_path / "out")
