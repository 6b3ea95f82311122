"""Files as people have them give the clean file's result, and broken ones say where."""

import bz2
import csv
import gzip
import io
import json
import lzma

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from forge_ray.data.prepare.inputs import json_files, records, source, text_files
from forge_ray.errors import BadInput
from tests.support.datasets import jsonl, numbered_texts, prepared, stored_texts

TEXTS = [
    *numbered_texts(300),
    "same",
    "same",
    "line\u2028break\x85",
    '"a", [b];\tc\r\n',
    "long " * 40_000,
]
CLEAN = jsonl(TEXTS)
BOM = b"\xef\xbb\xbf"


def zstd(data):
    return pa.compress(data, "zstd", asbytes=True)


def parquet(values, column="text"):
    sink = io.BytesIO()
    pq.write_table(pa.table({"id": range(len(values)), column: values}), sink, row_group_size=100)
    return sink.getvalue()


def long_window(data):
    """As `zstd --long=31` writes a stream."""
    compressor = source.zstd.ZstdCompressor(options={source.zstd.CompressionParameter.window_log: 31})
    frame = compressor.compress(data) + compressor.flush()
    assert frame[5] >> 3 == 31 - 10  # the frame's header asks for that window
    return frame


def arrow(values, new=pa.ipc.new_stream):
    sink, table = io.BytesIO(), pa.table({"id": range(len(values)), "text": values})
    with new(sink, table.schema) as writer:
        writer.write_table(table, max_chunksize=100)
    return sink.getvalue()


def table(texts, **dialect):
    sink = io.StringIO()
    csv.writer(sink, **dialect).writerows([("id", "text"), *enumerate(texts)])
    return sink.getvalue().encode()


def array(texts, **layout):
    return json.dumps([{"n": 1.5, "text": text} for text in texts], **layout).encode()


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
    "long.jsonl.zst": long_window(CLEAN),
    "a.jsonl.xz": lzma.compress(CLEAN),
    "a.jsonl.bz2": bz2.compress(CLEAN),
    "array.json": array(TEXTS),
    "array.jsonl": array(TEXTS, indent=0),
    "indented.json.gz": gzip.compress(
        BOM + array(TEXTS, indent=2, ensure_ascii=False).replace(b"\n", b"\r\n")
    ),
    "two-arrays.json": array(TEXTS[:9]) + b"\n" + array([]) + array(TEXTS[9:]),
    "strings.json": json.dumps(TEXTS).encode(),
    "objects.json": "\n".join(json.dumps({"text": each, "n": [1]}, indent=2) for each in TEXTS).encode(),
    "commas.jsonl": CLEAN.replace(b"\n", b",\n"),
    "cr.jsonl": CLEAN.replace(b"\n", b"\r"),
    "a.csv": table(TEXTS),
    "excel.csv": BOM + b"sep=;\r\n" + table(TEXTS, delimiter=";") + b";\r\nTotal;\r\n",
    "quoted.csv.xz": lzma.compress(b"\n" + table(TEXTS, quoting=csv.QUOTE_ALL, lineterminator="\n")),
    "joined.csv": table(TEXTS[:9]) + table(TEXTS[9:]),
    "a.tsv": table(TEXTS, delimiter="\t"),
    "stream.arrow": arrow(TEXTS),
    "file.feather": arrow(pa.array(TEXTS, pa.large_string()), pa.ipc.new_file),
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
    monkeypatch.setattr(json_files, "STEP_BYTES", 10)
    monkeypatch.setattr(records, "CHUNK_BYTES", 5000)
    assert prepared_file(tmp_path, name, VARIANTS[name])["splits"] == clean["splits"]
    assert sorted(stored_texts(tmp_path / f"{name}-out")) == sorted(TEXTS)


def test_a_text_file_is_one_document(tmp_path):
    prepared_file(tmp_path, "a.TXT", BOM + "één\r\n\r\ntwo\r\n".encode())
    assert stored_texts(tmp_path / "a.TXT-out") == ["één\n\ntwo\n"]


@pytest.mark.parametrize("step", [1, 2, 7, 1000])
@pytest.mark.parametrize(
    ("data", "separator"),
    [
        (b"One.\n<|endoftext|>\n Two.\n", "<|endoftext|>"),
        (b"<|endoftext|>One.<|endoftext|> Two.<|endoftext|> \n<|endoftext|>", "<|endoftext|>"),
        (BOM + b"One.\r\n\r\n\r\n Two.\r\n", "\n\n"),
    ],
)
def test_text_is_cut_at_the_separator(tmp_path, monkeypatch, data, separator, step):
    monkeypatch.setattr(text_files, "STEP_BYTES", step)
    prepared_file(tmp_path, "a.txt", BOM * (step > 2) + data.removeprefix(BOM), separator=separator)
    assert sorted(stored_texts(tmp_path / "a.txt-out")) == [" Two.", "One."]


def test_records_are_cut_at_the_separator_too(tmp_path):
    prepared_file(tmp_path, "a.jsonl", jsonl(["a\n--\nb", "c"]), separator="--")
    assert sorted(stored_texts(tmp_path / "a.jsonl-out")) == ["a", "b", "c"]


def test_a_text_over_the_limit_is_cut_at_its_paragraphs(tmp_path, monkeypatch):
    for name, value in (("MAX_DOCUMENT_BYTES", 5000), ("PART_BYTES", 1000), ("STEP_BYTES", 300)):
        monkeypatch.setattr(text_files, name, value)
    paragraphs = [f"{number:04} één twee\ndrie" for number in range(1000)]
    prepared_file(tmp_path, "a.txt", "\n\n".join(paragraphs).encode(), held_out_tokens=0)
    parts = sorted(stored_texts(tmp_path / "a.txt-out"))
    assert "".join(parts) == "\n\n".join(paragraphs)
    assert max(map(len, parts)) <= 2000
    with pytest.raises(BadInput, match="over the limit"):
        prepared_file(tmp_path, "b.txt", b"x" * 6000)


def test_quotes_are_text_in_a_tsv_file_that_does_not_quote(tmp_path):
    texts = ['"Go," she said', '"An open quote', "plain"]
    prepared_file(tmp_path, "a.tsv", "\n".join(["id\tText", *(f"1\t{each}" for each in texts)]).encode())
    assert sorted(stored_texts(tmp_path / "a.tsv-out")) == sorted(texts)


@pytest.mark.parametrize("field", ["doc.parts.1.body", "doc.a.b"])
@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_a_nested_field(tmp_path, name, field):
    value = {"parts": [{"body": "no"}, {"body": "hi"}], "a.b": "hi"}
    data = json.dumps({"doc": value}).encode() if name == "a.jsonl" else parquet([value], "doc")
    with pytest.raises(BadInput, match=r"'doc' is an object with \['parts', 'a.b'\]"):
        prepared_file(tmp_path, name, data, text_field="doc")
    with pytest.raises(BadInput, match="no field '2' in a list of 2"):
        prepared_file(tmp_path, name, data, text_field="doc.parts.2")
    prepared_file(tmp_path, name, data, text_field=field)
    assert stored_texts(tmp_path / f"{name}-out") == ["hi"]


def test_skipping_in_an_array_loses_only_the_bad_record(tmp_path):
    data = array([*TEXTS[:20], None, *TEXTS[20:50]])
    assert prepared_file(tmp_path, "a.json", data, skip_bad=True)["skipped"] == 1
    assert sorted(stored_texts(tmp_path / "a.json-out")) == sorted(TEXTS[:50])


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.json", b'[\n{"text": "a"},\n{"text": b},\n{"text": "c"}]', "line 3: cannot be read as JSON"),
        ("a.json", b'[{"text": "a"}', "ends inside an array"),
        ("a.json", b"[" * 100_000, "nested too deeply"),
        ("a.csv", b'text\na\n"b\nc\n', "line 3: cannot be read as a table"),
        ("a.csv", b"Sales\nid,text\n1,a", r"first line must name the columns, and has \['Sales'\]"),
        ("a.csv", b"text,text\na,b", "2 columns named"),
        ("a.csv", "text\na".encode("utf-16"), "UTF-16"),
        ("a.txt", "text".encode("utf-16-le"), "UTF-16"),
        *(
            (name, source.LFS_POINTER + b"v1\noid sha256:00\n", "git lfs pull")
            for name in ("a.txt", "a.parquet")
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_faults_that_skipping_would_hide(tmp_path, name, data, message):
    with pytest.raises(BadInput, match=message):
        prepared_file(tmp_path, name, data, skip_bad=True)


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
        ("a.xlsx", b"PK", "nothing that prepare reads"),
        ("a.csv", b"text\na\nb, c", "row 3: it has 2 cells under 1 columns"),
        ("a.csv", b"text\ncaf\xe9", "row 2: .* not UTF-8"),
        ("a.arrow", arrow(TEXTS)[:-500], "the file is truncated"),
        ("a.jsonl.xz", lzma.compress(CLEAN)[:-50], "the file is truncated"),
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


@pytest.mark.parametrize("name", ["a.jsonl.zst", "a.json.zst", "a.csv.zst", "a.txt.zst"])
def test_a_compressed_line_of_100_gb_is_refused_from_its_start(tmp_path, name):
    start = {"a.json.zst": b'[{"text": "', "a.csv.zst": b"text\n"}.get(name, b'{"text": "')
    with pytest.raises(BadInput, match="over the limit of 64 MiB"):
        prepared_file(tmp_path, name, zstd(start) + zstd(b"x" * 10**7) * 10**4)


@pytest.mark.parametrize("name", ["a.parquet", "a.jsonl.zst", "a.txt.zst", "line.jsonl.zst"])
def test_a_file_that_expands_past_the_limit_is_refused_before_any_tokenizing(tmp_path, name, monkeypatch):
    monkeypatch.setattr("forge_ray.data.prepare.first_pass._encode", None)
    text = "x " * 2**22
    if name == "a.parquet":
        rows = pa.DictionaryArray.from_arrays([0] * 2000, [text])
        pq.write_table(pa.table({"text": rows}), tmp_path / name, compression="zstd", store_schema=False)
    else:
        monkeypatch.setattr(source, "FREE_EXPANSION_BYTES", 2**27)
        (tmp_path / name).write_bytes(
            zstd(text.encode() if name.startswith("line") else jsonl([text])) * 2000
        )
    with pytest.raises(BadInput, match="over 1,000 times its size"):
        prepared(tmp_path / name, tmp_path / "out", skip_bad=True)
