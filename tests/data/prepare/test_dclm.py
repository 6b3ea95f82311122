"""DCLM's shards import as they are, and a sample stays within one of their sequences."""

import pytest

from forge_ray.config import Data, Job, Train
from forge_ray.data.batch import IGNORE
from forge_ray.data.stream import Stream, open_held_out
from forge_ray.errors import BadInput
from tests.support.datasets import GPT2, cached_tokenizer, jsonl, prepared, stored_ids, write_dclm


def rows_of(batch):
    pairs = zip(batch.inputs.tolist(), batch.targets.tolist(), strict=True)
    return [[inputs[0], *(each for each in targets if each != IGNORE)] for inputs, targets in pairs]


@pytest.mark.parametrize("given", ["", "manifest.jsonl"])
def test_shards_import_without_their_padding(tmp_path, given):
    cached_tokenizer(GPT2)
    real = [[5, 50256, 7, 0, 9], [1, 2, 3, 4, 50256]]
    write_dclm(tmp_path / "in", [*real, [8, 0, 50256, 50256, 50256], [6, 6, 6, 0, 128258], [128258] * 5])
    prepared(tmp_path / "in" / given, tmp_path / "out", GPT2, eos="!")
    assert sorted(stored_ids(tmp_path / "out")) == sorted([*real, [8, 0], [6, 6, 6, 0]])
    batch = open_held_out(str(tmp_path / "out"), Data(seq_len=5, mask_documents=True))[0].batch(range(4))
    assert batch.documents[rows_of(batch).index(real[0])].tolist() == [0, 0, 0, 0, 1]


@pytest.mark.parametrize("seq_len", [16, 8, 5, 1])
def test_a_sample_is_within_one_sequence(tmp_path, monkeypatch, seq_len):
    monkeypatch.setattr("forge_ray.data.prepare.shuffle.SHARD_TOKENS", 500)
    monkeypatch.setattr("forge_ray.data.order.BLOCK_TOKENS", 100)
    lengths = [17 if number % 20 else 1 + number // 20 for number in range(200)]
    sequences = [[number, *range(200, 200 + length - 1)] for number, length in enumerate(lengths)]
    write_dclm(tmp_path / "in", sequences)
    prepared(tmp_path / "in", tmp_path / "out", eos="", held_out_tokens=200)
    data = Data(path=str(tmp_path / "out"), seq_len=seq_len)

    held_out = open_held_out(data.path, data)[0]
    scored = rows_of(held_out.batch(range(len(held_out))))
    aside = {row[0] for row in scored if row[0] < 200}
    assert sum(len(row) - 1 for row in scored) == sum(lengths[number] - 1 for number in aside) > 150
    expected = [
        ids[start : start + seq_len + 1]
        for ids in sequences
        if ids[0] not in aside and len(ids) > 1
        for start in range(0, max(1, len(ids) - seq_len), seq_len)
    ]
    epoch = Stream(Job(data=data, train=Train(global_batch=len(expected)))).batch(1, range(len(expected)))
    assert sorted(rows_of(epoch)) == sorted(expected)
    with pytest.raises(BadInput, match=r"Set data\.seq_len to 16 or less"):
        Stream(Job(data=Data(path=data.path, seq_len=17)))


def test_an_end_token_that_never_occurs_is_refused(tmp_path):
    write_dclm(tmp_path / "in", [[5, 0, 7]] * 3)
    with pytest.raises(BadInput, match=r"<\|endoftext\|> \(50256\) is in none .* --eos '!'"):
        prepared(tmp_path / "in", tmp_path / "out", cached_tokenizer(GPT2))


def test_shards_that_are_short_foreign_or_beside_text(tmp_path):
    write_dclm(tmp_path / "short", [[1, 2]], promised=2)
    write_dclm(tmp_path / "other", [[1, 300]])
    (tmp_path / "a.jsonl").write_bytes(jsonl(["a"]))
    for given, message in [
        (["short"], "has 1 sequences, and its manifest says 2"),
        (["other"], "member 1: id 300 is outside"),
        (["other", "a.jsonl"], "cannot share a dataset with text"),
    ]:
        with pytest.raises(BadInput, match=message):
            prepared([tmp_path / each for each in given], tmp_path / "out")
