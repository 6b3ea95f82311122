"""The shuffle, the sample, and what an interruption leaves."""

import itertools
import json
import tempfile
import tracemalloc
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from forge_ray.data.dataset import documents, open_dataset
from forge_ray.data.prepare import first_pass, progress, shuffle
from forge_ray.data.prepare.encoding.encoder import Encoder
from forge_ray.data.prepare.inputs import records, text_files
from forge_ray.data.prepare.workers import IN_PROCESS, Workers, local_pool
from forge_ray.errors import BadInput
from forge_ray.storage import Folder
from tests.support.datasets import jsonl, numbered_texts, prepared, stored_texts

TEXTS = numbered_texts(3000)


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    """So that a little text takes many blocks, many shards and a second pass."""
    monkeypatch.setattr(text_files, "STEP_BYTES", 2000)
    monkeypatch.setattr(records, "CHUNK_BYTES", 8000)
    monkeypatch.setattr(first_pass, "BLOCK_BYTES", 50_000)
    monkeypatch.setattr(shuffle, "SHARD_TOKENS", 20_000)


def write_corpus(folder, texts=TEXTS, cuts=(1200, 1300, 2000)):
    folder.mkdir()
    for number, (start, stop) in enumerate(itertools.pairwise([0, *cuts, len(texts)])):
        (folder / f"{number}.jsonl").write_bytes(jsonl(texts[start:stop]))
    return folder


@pytest.fixture
def corpus(tmp_path):
    return write_corpus(tmp_path / "in")


def contents(folder):
    return {name: (folder / name).read_bytes() for name in Folder(str(folder)).sizes()}


@settings(max_examples=25, deadline=None, derandomize=True)
@given(
    texts=st.lists(st.text(max_size=60), min_size=1, max_size=60),
    cuts=st.lists(st.integers(0, 60), max_size=3).map(sorted),
    shard_tokens=st.integers(1, 300),
    seed=st.integers(0, 2**63 - 1),
)
def test_every_document_appears_exactly_once(texts, cuts, shard_tokens, seed):
    with tempfile.TemporaryDirectory() as folder, mock.patch.object(shuffle, "SHARD_TOKENS", shard_tokens):
        prepared(write_corpus(Path(folder, "in"), texts, cuts), Path(folder, "out"), seed=seed)
        assert sorted(stored_texts(Path(folder, "out"))) == sorted(texts)


def test_further_passes_keep_the_order_and_bound_the_shards(corpus, tmp_path, monkeypatch):
    prepared(corpus, tmp_path / "one")
    monkeypatch.setattr(shuffle, "SHARD_TOKENS", 1500)
    manifest = prepared(corpus, tmp_path / "two")
    assert max(manifest["splits"]["train"]["tokens"]) <= 1500
    assert stored_texts(tmp_path / "two") == stored_texts(tmp_path / "one")


@pytest.mark.parametrize("seed", range(3))
def test_source_order_does_not_predict_output_order(corpus, tmp_path, seed):
    orders = []
    for each in (seed, seed + 10):
        prepared(corpus, tmp_path / str(each), seed=each)
        orders.append(np.array([int(text.split()[1]) for text in stored_texts(tmp_path / str(each))]))
    order, places = orders[0], np.arange(len(TEXTS))
    for a, b in ((order, places), (order[1:], order[:-1]), orders):
        assert abs(np.corrcoef(a, b)[0, 1]) < 0.07  # four standard deviations
    cells = np.histogram2d(order, places, bins=10)[0]
    assert ((cells - 30) ** 2 / 30).sum() < 135  # chi-squared with 81 degrees of freedom


def test_copies_of_a_document_are_scattered(tmp_path):
    prepared(write_corpus(tmp_path / "in", ["a"] * 200 + ["b"] * 200, ()), tmp_path / "out")
    assert len(list(itertools.groupby(stored_texts(tmp_path / "out")))) > 150


def test_the_same_bytes_on_any_worker_count(corpus, tmp_path):
    prepared(corpus, tmp_path / "alone")
    # With this many workers, large files are read by the driver and dealt out.
    prepared(
        sorted(corpus.iterdir(), reverse=True),
        tmp_path / "many",
        workers=Workers(lambda: 50, IN_PROCESS.submit),
    )
    with local_pool(2) as pool:
        prepared(corpus, tmp_path / "pool", workers=pool)
    assert contents(tmp_path / "alone") == contents(tmp_path / "many") == contents(tmp_path / "pool")


def test_one_large_file_becomes_many_tasks(tmp_path):
    submit = mock.Mock(wraps=IN_PROCESS.submit)
    manifest = prepared(
        write_corpus(tmp_path / "in", cuts=()), tmp_path / "out", workers=Workers(lambda: 2, submit)
    )
    assert submit.call_count - len(manifest["splits"]["train"]["tokens"]) > 5


def test_memory_does_not_grow_with_the_corpus(tmp_path, monkeypatch):
    monkeypatch.setattr(first_pass, "BLOCK_BYTES", 10**6)
    monkeypatch.setattr(shuffle, "SHARD_TOKENS", 10**6)
    monkeypatch.setattr("forge_ray.data.prepare.inputs.source.READ_BYTES", 10**5)
    monkeypatch.setattr(
        Encoder, "encode", lambda _, texts: (np.ones(5000 * len(texts)), np.full(len(texts), 5000))
    )
    peaks = []
    for count in (600, 6000):
        corpus = write_corpus(tmp_path / f"in{count}", ["x" * 5000] * count, ())
        tracemalloc.start()
        prepared(corpus, tmp_path / f"out{count}")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.3 * peaks[0]


@pytest.mark.parametrize("writes", [3, 12, 30, 45])
def test_an_interrupted_run_resumes_without_redoing_work(corpus, tmp_path, writes):
    prepared(corpus, tmp_path / "whole")
    written, write = [], Folder.write

    def failing(folder, name, *arguments, **options):
        if len(written) == writes:
            written.append("the interruption")
            raise KeyboardInterrupt
        written.append(name)
        write(folder, name, *arguments, **options)

    with mock.patch.object(Folder, "write", failing):
        with pytest.raises(KeyboardInterrupt):
            prepared(corpus, tmp_path / "out")
        with pytest.raises(BadInput, match="unfinished"):
            open_dataset(Folder(str(tmp_path / "out")))
        prepared(corpus, tmp_path / "out")
    results = [name for name in written if name.endswith((".spill", ".bin"))]
    assert len(results) - len(set(results)) <= 2  # the task that was cut short
    assert written[-1] == "manifest.json"
    assert contents(tmp_path / "out") == contents(tmp_path / "whole")


@pytest.mark.parametrize("change", ["file", "seed", "strictness"])
def test_work_is_not_reused_after_a_change(corpus, tmp_path, change):
    (corpus / "9.jsonl").write_text("broken" if change == "strictness" else '{"text": "old"}')
    with mock.patch("forge_ray.data.prepare.pipeline._finish"):
        prepared(corpus, tmp_path / "out", seed=int(change == "seed"), skip_bad=True)
    if change == "strictness":
        with pytest.raises(BadInput, match="line 1"):
            prepared(corpus, tmp_path / "out")
    if change != "seed":
        (corpus / "9.jsonl").write_text('{"text": "newer"}')
    prepared(corpus, tmp_path / "out")
    prepared(corpus, tmp_path / "fresh")
    assert contents(tmp_path / "out") == contents(tmp_path / "fresh")


def test_nothing_is_overwritten(corpus, tmp_path):
    prepared(corpus, tmp_path / "out")
    before = contents(tmp_path)
    for output, message in [("out", "finished dataset"), ("in", "other files"), ("in/0.jsonl", "is a file")]:
        with pytest.raises(BadInput, match=message):
            prepared(corpus, tmp_path / output, seed=1)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("padding", [0, 600])  # with it, the first guess at the corpus is far too high
def test_max_tokens_takes_the_start_of_the_shuffle_and_encodes_little_more(tmp_path, padding):
    (tmp_path / "a.jsonl").write_text("\n".join(json.dumps({"text": t, "pad": "x" * padding}) for t in TEXTS))
    prepared(tmp_path / "a.jsonl", tmp_path / "whole")
    with mock.patch.object(Encoder, "encode", autospec=True, side_effect=Encoder.encode) as encode:
        prepared(tmp_path / "a.jsonl", tmp_path / "sample", max_tokens=10_000)
    whole, sample = stored_texts(tmp_path / "whole"), stored_texts(tmp_path / "sample")
    sizes = np.cumsum([len(text.encode()) + 1 for text in whole])
    assert sample == whole[: np.searchsorted(sizes, 10_000, side="right")]
    assert sum(len(call.args[1]) for call in encode.call_args_list) < len(TEXTS) / 4


def test_the_held_out_split_has_the_size_asked_for(corpus, tmp_path):
    for name, asked in (("default", None), ("large", 50_000), ("none", 0)):
        splits = prepared(corpus, tmp_path / name, held_out_tokens=asked)["splits"]
        held_out, train = sum(splits["held_out"]["tokens"]), sum(splits["train"]["tokens"])
        wanted = (held_out + train) // 100 if asked is None else asked
        assert wanted - 200 < held_out <= wanted
        assert sorted(stored_texts(tmp_path / name)) == sorted(TEXTS)
    with pytest.raises(BadInput, match="--held-out-tokens"):
        prepared(corpus, tmp_path / "all", held_out_tokens=10**9)


def test_progress_gives_rate_and_eta(corpus, tmp_path, monkeypatch):
    monkeypatch.setattr(progress, "EVERY_SECONDS", 0)
    said = []
    prepared(corpus, tmp_path / "out", say=said.append)
    assert all("M tokens/s, ETA 0:00:" in line for line in said)
    assert {line.split(",")[0] for line in said} > {"Tokenizing: 100%", "Shuffling: 100%"}


@pytest.mark.parametrize("max_tokens", [None, 100_000])
def test_equal_documents_share_a_split(tmp_path, max_tokens):
    texts = [*TEXTS[:1000] * 3, *["Accept cookies"] * 1000]
    prepared(
        write_corpus(tmp_path / "in", texts), tmp_path / "out", held_out_tokens=5000, max_tokens=max_tokens
    )
    dataset = open_dataset(Folder(str(tmp_path / "out")))
    train, held_out = (
        {ids.tobytes() for ids in documents(each)} for each in (dataset.train, dataset.held_out)
    )
    assert not train & held_out
    assert 4500 < dataset.held_out.tokens <= 5000
    if max_tokens:
        assert max_tokens - 200 < dataset.train.tokens + dataset.held_out.tokens <= max_tokens
    else:
        assert sorted(stored_texts(tmp_path / "out")) == sorted(texts)


@pytest.mark.parametrize("others", [[], ["short"], ["x" * 500_000] * 2])
def test_a_long_document_gives_its_end_to_the_held_out_split(tmp_path, others):
    book = " ".join(TEXTS * 6)
    prepared(write_corpus(tmp_path / "in", [book, *others], ()), tmp_path / "out")
    dataset = open_dataset(Folder(str(tmp_path / "out")))
    assert dataset.held_out.tokens == (dataset.train.tokens + dataset.held_out.tokens) // 100
    assert book.encode().endswith(bytes(next(documents(dataset.held_out))[:-1].tolist()))
    whole = [bytes(ids[:-1].tolist()).decode() for ids in documents(dataset.train, dataset.held_out)]
    assert sorted(whole) == sorted([book, *others])
