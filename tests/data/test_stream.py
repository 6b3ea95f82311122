"""A step's samples depend on the data, the seed and the step, and on nothing else."""

import dataclasses
import json
import shutil
import threading
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer

from forge_ray.config import Data, Eval, Job, Run, Train
from forge_ray.data import blocks
from forge_ray.data.batch import IGNORE, Origin, rank_rows
from forge_ray.data.dataset import StoredSplit, open_dataset
from forge_ray.data.stream import Stream, dataset_names, fork_origin, open_held_out, steps_after
from forge_ray.data.vocabulary import bytes_tokenizer, vocabulary_fingerprint
from forge_ray.errors import BadInput, ForgeError
from forge_ray.storage import Folder
from tests.support.datasets import dataset_of, numbered_texts
from tests.support.servers import wait_for

EOS = 256


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("forge_ray.data.prepare.shuffle.SHARD_TOKENS", 3000)
        return [dataset_of(folder, name, numbered_texts(200, name), held_out_tokens=500) for name in "abc"]


def job(path=None, batch=8, seed=0, steps=200, seq_len=64, **data):
    return Job(
        run=Run(seed=seed),
        data=Data(path=path, seq_len=seq_len, **data),
        train=Train(global_batch=batch, steps=steps),
    )


def read(stream, steps, name=None):
    """Each sample's tokens, the last target included."""
    rows = []
    for step in steps:
        batch = stream.batch(step, range(len(stream.samples(step))))
        assert (batch.inputs[:, 1:] == batch.targets[:, :-1]).all()
        for source, inputs, targets in zip(batch.sources, batch.inputs, batch.targets, strict=True):
            if name in (None, stream.names[source]):
                rows.append((*inputs.tolist(), int(targets[-1])))
    return rows


def stored(path, split="train"):
    tokens = getattr(open_dataset(Folder(path)), split)
    return tokens.read(0, tokens.tokens).tokens.tolist()


@pytest.mark.parametrize("seq_len", [1, 37, 2500])
def test_an_epoch_covers_the_training_split_at_any_length(paths, seq_len):
    tokens = stored(paths[0])
    samples = [
        tuple(tokens[start : start + seq_len + 1]) for start in range(0, len(tokens) - seq_len, seq_len)
    ]
    stream = Stream(job(paths[0], batch=len(samples), seq_len=seq_len))
    first, second = read(stream, [1]), read(stream, [2])
    assert sorted(first) == sorted(second) == sorted(samples)
    assert first != second
    assert first != read(Stream(job(paths[0], batch=len(samples), seq_len=seq_len, seed=1)), [1])


@settings(max_examples=30, deadline=None, derandomize=True)
@given(batch=st.integers(1, 12), world_size=st.integers(1, 14), step=st.integers(1, 150))
def test_any_world_size_and_resume_point_give_the_same_samples(paths, batch, world_size, step):
    mixture = dict(zip(paths, [3, 1, 0.5], strict=True))
    one_by_one = read(Stream(job(mixture, batch=1)), range((step - 1) * batch + 1, step * batch + 1))
    ranks = [
        Stream(job(mixture, batch)).batch(step, rank_rows(batch, rank, world_size))
        for rank in range(world_size)
    ]
    assert np.concatenate([each.inputs for each in ranks]).tolist() == [list(row[:-1]) for row in one_by_one]


def test_a_moved_or_relisted_mixture_is_the_same_and_a_changed_one_is_not(paths, tmp_path):
    a, b, c = paths
    first, moved = (
        Stream(job({a: 3, b: 1})),
        Stream(job({b: 0.25, str(shutil.copytree(a, tmp_path / "x")): 0.75})),
    )
    assert first.fingerprints() == moved.fingerprints()
    assert read(first, range(1, 9)) == read(moved, range(1, 9))
    assert all(
        Stream(job(other)).fingerprints() != first.fingerprints() for other in ({a: 2, b: 1}, {a: 3, c: 1})
    )
    assert first.local_paths() == [f"{a}/manifest.json", f"{b}/manifest.json"]


def alone(path, count):
    return read(Stream(job(path, batch=count)), [1])


def test_a_switch_continues_old_datasets_and_starts_new_ones(paths):
    a, b, c = paths
    stream = Stream(job({a: 1, b: 1}, steps=20, switch_step=11, switch_path={b: 1, c: 3}))
    assert read(stream, range(1, 11)) == read(Stream(job({a: 1, b: 1})), range(1, 11))
    for name, path, count in (("a", a, 40), ("b", b, 60), ("c", c, 60)):
        assert read(stream, range(1, 21), name) == alone(path, count)
    tokens = len(stored(b))
    assert (
        stream.plan()[1]
        == f"data b: 3,840 tokens planned, {60 / ((tokens - 1) // 64):.2f} epochs of its {tokens:,}"
    )


def fork(parent, child, step, origin=None):
    origin = origin or Origin()
    begins = fork_origin(parent, origin, Stream(parent, origin).fingerprints(), step)
    begins = Origin(**json.loads(json.dumps(dataclasses.asdict(begins))))
    return Stream(child, begins), begins


@pytest.mark.parametrize("step", [3, 10, 11, 17])
@pytest.mark.parametrize("batch", [7, 14])
def test_a_fork_with_the_same_data_reads_on(paths, step, batch):
    a, b, c = paths
    data = {"path": {a: 5, b: 2, c: 2}, "switch_step": 11, "switch_path": {b: 1, c: 4}}
    parent = job(batch=7, **data)
    child, _ = fork(parent, job(batch=batch, **data), step)
    steps = range(step + 1, 40 if batch == 7 or step >= 10 else 7)
    theirs = read(Stream(parent), steps)
    assert read(child, steps)[: len(theirs)] == theirs


def test_forks_onto_other_data_neither_repeat_nor_skip(paths):
    a, b, _ = paths
    parent, second = job(a), job({a: 1, b: 1}, batch=4)
    child, origin = fork(parent, second, 5)
    grandchild, _ = fork(second, job(b), 10, origin)
    assert read(Stream(parent), range(1, 6)) + read(child, range(6, 11), "a") == alone(a, 50)
    assert read(child, range(6, 11), "b") + read(grandchild, range(11, 13)) == alone(b, 26)
    assert child.samples(6) == range(40, 44)
    assert "before the fork" in child.plan()[0]


def test_skipped_steps():
    skipping = job(steps=12, skip_steps=[(9, 10), (3, 5), (4, 6), (12, 99)])
    assert list(steps_after(skipping, 0)) == [1, 2, 7, 8, 11]
    assert list(steps_after(skipping, 4)) == [7, 8, 11]


def test_documents_change_just_after_each_end(paths):
    batch = Stream(job(paths[0], mask_documents=True)).batch(1, range(8))
    assert (np.diff(batch.documents) == (batch.inputs[:, :-1] == EOS)).all()
    assert batch.documents.max() > 0
    assert Stream(job(paths[0])).batch(1, range(8)).documents is None


def test_held_out_tokens_count_once(paths, tmp_path):
    held_out = Stream(job(dict.fromkeys(paths, 1))).held_out("b")
    batch = held_out.batch(range(len(held_out)))
    assert batch.targets[batch.targets != IGNORE].tolist() == stored(paths[1], "held_out")[1:]
    assert set(batch.sources) == {1}
    assert batch.inputs.min() >= 0
    whole = dataset_of(tmp_path, "whole", numbered_texts(20), held_out_tokens=0)
    assert Stream(job(whole)).held_out("whole") is None
    assert len(open_held_out(whole, Data(seq_len=1))[0]) == len(stored(whole)) - 1
    assert [open_held_out(path, Data())[0].split for path in (paths[0], whole)] == ["held-out", "train"]


def test_evaluation_needs_no_storage_once_its_samples_were_read_ahead(paths, monkeypatch):
    evaluating = job(dict.fromkeys(paths, 1)).model_copy(update={"eval": Eval(every_steps=5, sequences=4)})
    stream, plain = Stream(evaluating), Stream(evaluating)
    expected = [plain.held_out(name).batch(range(4)).targets.tolist() for name in plain.names]
    with stream.prefetched([], range(8)):
        wait_for(lambda: all(each.name != "held-out" for each in threading.enumerate()), "the reads")
        monkeypatch.delattr(StoredSplit, "read")
        assert [stream.held_out(name).batch(range(4)).targets.tolist() for name in stream.names] == expected


def test_the_built_in_corpus_is_text_that_its_tokenizer_reads():
    stream = Stream(job())
    tokenizer = Tokenizer.from_buffer(stream.tokenizer.read_json())
    assert tokenizer.encode("é\0 \n").ids == list("é\0 \n".encode())
    assert vocabulary_fingerprint(tokenizer.to_str(pretty=True).encode()) == stream.tokenizer.fingerprint
    assert "\n    " in tokenizer.decode(stream.batch(1, range(8)).inputs.flatten().tolist())
    assert len(stream.held_out(stream.names[0])) > 100
    assert stream.local_paths() == []


def test_bad_data_is_refused_by_field(paths, tmp_path):
    (tmp_path / "t.json").write_bytes(bytes_tokenizer().read_json().replace(b"endoftext", b"end"))
    other = dataset_of(tmp_path, "other", numbered_texts(20), tokenizer=tmp_path / "t.json")
    for name, manifest in (("newer", '{"format_version": 2}'), ("damaged", '{"format_ver')):
        (tmp_path / name).mkdir()
        (tmp_path / name / "manifest.json").write_text(manifest)
    for bad, message in [
        (job(str(tmp_path / "nowhere")), "data.path: There is no dataset"),
        (job(f"{paths[0]}.jsonl"), "data.path: There is no dataset"),
        (job(str(tmp_path / "newer")), "data.path: .* newer forge-ray"),
        (job(str(tmp_path / "damaged")), "data.path: .* is damaged"),
        (job({paths[0]: 1, other: 1}), "data.path: other has another tokenizer"),
        (job({paths[0]: 1, paths[0] + "/": 1}), "data.path: .* is a copy"),
        (job({paths[0]: 1e6, paths[1]: 1}), "data.path: .* share is under"),
        (job(paths[0], switch_step=2, switch_path=other), "data.switch_path: other has another tokenizer"),
        (job(paths[0], seq_len=10**6), "lower data.seq_len"),
    ]:
        with pytest.raises(BadInput, match=message):
            Stream(bad)
    for fields in ({"switch_step": 3}, {"path": {}}, {"skip_steps": [(5, 4)]}):
        with pytest.raises(ValueError, match=next(iter(fields))):
            Data(**fields)


def test_names_are_unique_and_safe_in_a_metric():
    assert dataset_names(["web", "web", "a [b]%", "..", "web-2"]) == [
        "web",
        "web-2",
        "a__b__",
        "data",
        "web-2-2",
    ]


@pytest.mark.parametrize("damage", ["flip", "cut", "swap", "lose"])
def test_a_damaged_shard_is_never_trained_on(paths, tmp_path, damage):
    copy = shutil.copytree(paths[0], tmp_path / "a")
    shard, other = sorted(Path(copy, "shards").iterdir(), key=lambda file: -file.stat().st_size)[:2]
    data = shard.read_bytes()
    shard.write_bytes(
        {"flip": bytes([data[0] ^ 1]) + data[1:], "swap": other.read_bytes()}.get(damage, data[:-1])
    )
    if damage == "lose":
        shard.unlink()
    with (
        Stream(job(str(copy))).prefetched(range(1, 99), range(8)) as batches,
        pytest.raises(ForgeError, match=shard.name),
    ):
        list(batches)


def test_only_the_needed_blocks_are_read_and_the_cache_is_bounded(paths, monkeypatch):
    reads, real = [], StoredSplit.read
    monkeypatch.setattr(StoredSplit, "read", lambda *given: reads.append(given[1]) or real(*given))
    monkeypatch.setattr("forge_ray.data.order.BLOCK_TOKENS", 256)
    roomy = Stream(job(paths[0]))
    assert reads == []
    expected = read(roomy, range(1, 60))
    assert len(reads) == len(set(reads))
    cramped = Stream(job(paths[0], cache_gb=4000 / 2**30))
    assert read(cramped, range(1, 60)) == expected
    assert 0 < sum(map(blocks._size, cramped._reader._blocks.values())) <= 4000


def test_prefetching_is_bounded_gives_the_same_batches_and_leaves_no_thread(paths):
    stream, drawn = Stream(job(paths[0])), []
    with stream.prefetched([2, 5, 9], range(1, 4)) as batches:
        expected = [stream.batch(step, range(1, 4)).inputs.tolist() for step in (2, 5, 9)]
        assert [each.inputs.tolist() for each in batches] == expected
    with stream.prefetched((drawn.append(step) or step for step in range(1, 10**9)), range(0)) as batches:
        assert next(batches).inputs.shape == (0, 64)
        wait_for(lambda: len(drawn) > 64, "the queue to fill")
    wait_for(lambda: all(each.name != "data-prefetch" for each in threading.enumerate()), "the thread to end")
    assert len(drawn) < 70
