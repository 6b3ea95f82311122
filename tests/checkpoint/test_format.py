import json
import random
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from xxhash import xxh3_64_hexdigest

from forge_ray.checkpoint.catalog import Damaged, checkpoints, find
from forge_ray.checkpoint.reader import Reader
from forge_ray.checkpoint.restore import restore
from forge_ray.errors import BadInput, ForgeError
from forge_ray.runs import succeed
from tests.support.saved_state import random_tensors, same, save, sharded

ALONE = {"rank": 0, "gather": lambda value: [value]}
SHARD = "shard-00001.safetensors"


def test_any_shard_count_loads_into_any_other(submission):
    draw = random.Random(0)
    for step in range(40):
        rows, saved_count, count = draw.randint(1, 20), draw.randint(1, 6), draw.randint(1, 9)
        tensors = random_tensors(step, rows)
        reader = Reader(save(submission, step, tensors, saved_count).source())
        for index in range(count):
            state = sharded(random_tensors(-1, rows), index, count)
            reader.load(state)
            assert same(state, sharded(tensors, index, count))
        reader.load_weights({"matrix": (halved := torch.empty(rows, 3, dtype=torch.bfloat16))})
        assert torch.equal(halved, tensors["model/matrix"].bfloat16())


def test_a_shard_is_a_plain_safetensors_file(submission):
    tensors = random_tensors(0)
    entry = save(submission, 1, tensors, count=2)
    assert torch.equal(load_file(entry.folder.path(SHARD))["model/matrix"], tensors["model/matrix"][4:])


def test_no_changed_byte_gives_a_wrong_state(submission):
    tensors = random_tensors(0)
    entry = save(submission, 1, tensors, count=2)
    noticed = 0
    for file in Path(entry.folder.uri).iterdir():
        original = file.read_bytes()
        for at in range(0, len(original), 3):
            file.write_bytes(original[:at] + bytes([original[at] ^ 1]) + original[at + 1 :])
            state = sharded(random_tensors(1))
            try:
                Reader(entry.source()).load(state)
            except (Damaged, BadInput):
                noticed += 1
            else:  # a byte that nothing reads, such as the manifest's time
                assert same(state, sharded(tensors))
        file.write_bytes(original)
    assert noticed > 400


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (b'{"', b'["'),
        (b'"F32"', b'"F33"'),
        (b"__metadata__", b"__metadata_x"),
        (b'"shape":[3,3]', b'"shape":[3,4]'),
        (b'"data_offsets":[0,', b'"data_offsets":[1,'),
        (b"[7,3]", b"[]   "),
        (b"model/matrix", b"model/matriz"),
    ],
)
def test_a_wrong_header_with_a_right_checksum_is_damage(submission, old, new):
    entry = save(submission, 1, random_tensors(0), count=2)
    data, manifest = entry.folder.read(SHARD), entry.folder.read_json("manifest.json")
    assert old in data
    entry.folder.write(SHARD, data := data.replace(old, new))
    manifest["shards"][1]["header_xxh3"] = xxh3_64_hexdigest(data[: manifest["shards"][1]["header_bytes"]])
    entry.folder.write_json("manifest.json", manifest)
    with pytest.raises(Damaged):
        Reader(entry.source()).load(sharded(random_tensors(0)))


def drop_a_shard_from_the_manifest(folder):
    manifest = json.loads((folder / "manifest.json").read_text())
    (folder / "manifest.json").write_text(json.dumps(manifest | {"shards": manifest["shards"][:1]}))


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (lambda folder: (folder / SHARD).unlink(), "is missing"),
        (lambda folder: (folder / SHARD).write_bytes((folder / SHARD).read_bytes()[:-30]), "is truncated"),
        (
            lambda folder: (folder / SHARD).write_bytes((folder / SHARD).read_bytes()[:-30] + bytes(30)),
            "altered",
        ),
        (lambda folder: (folder / "manifest.json").write_text("{"), "cannot be read"),
        (drop_a_shard_from_the_manifest, "is not one of 1 shards"),
    ],
)
def test_a_damaged_checkpoint_is_passed_over_loudly(submission, damage, reason):
    save(submission, 10, random_tensors(10), count=2)
    damage(Path(save(submission, 20, random_tensors(20), count=2).folder.uri))
    state, events = sharded(random_tensors(0)), []
    restored = restore(
        lambda reader: reader.load(state),
        submission.run,
        None,
        lambda kind, message, **_: events.append(message),
        **ALONE,
    )
    assert restored[:2] == (10, "checkpoint")
    assert same(state, sharded(random_tensors(10)))
    assert len(events) == 1
    assert "DAMAGED" in events[0]
    assert reason in events[0]
    assert [entry.step for entry in checkpoints(submission.run)] == [10]


def test_a_run_whose_checkpoints_are_all_damaged_does_not_start_again(submission):
    save(submission, 10, random_tensors(10), count=2).folder.delete(SHARD)
    with pytest.raises(ForgeError, match="Every checkpoint"):
        restore(
            lambda reader: reader.load(sharded(random_tensors(0))),
            submission.run,
            None,
            lambda *_, **__: None,
            **ALONE,
        )
    assert len(checkpoints(submission.run)) == 1  # putting the file back must be enough


def test_a_save_without_its_manifest_does_not_exist(submission):
    save(submission, 10, random_tensors(0))
    save(submission, 20, random_tensors(0)).folder.delete("manifest.json")
    assert find(submission.run).step == 10
    with pytest.raises(BadInput, match="kept steps are 10"):
        find(submission.run, 20)


def test_a_superseded_job_commits_nothing(submission):
    succeed(submission.run, submission, {})
    with pytest.raises(ForgeError, match="taken over"):
        save(submission, 10, random_tensors(0))
    assert checkpoints(submission.run) == []


def test_another_model_is_refused_by_tensor(submission):
    reader = Reader(save(submission, 1, random_tensors(0, rows=7)).source())
    with pytest.raises(BadInput, match=r"model/matrix is \(7, 3\) there and \(8, 3\) here"):
        reader.load(sharded(random_tensors(0, rows=8)))
