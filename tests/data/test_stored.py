"""Stored datasets: those of earlier releases give the same samples, and damaged ones say so."""

import json
import shutil
from functools import reduce
from operator import getitem
from pathlib import Path

import pytest
import xxhash

from forge_ray.commands.inspect import inspect
from forge_ray.config import Data, Job, Train
from forge_ray.data.manifest import read_manifest
from forge_ray.data.stream import Stream
from forge_ray.errors import BadInput, ForgeError
from forge_ray.storage import Folder
from tests.support.datasets import dataset_of, numbered_texts

RELEASED = Path(__file__).with_name("version_1")  # written by the first release, as are the digests below


@pytest.mark.parametrize(
    ("name", "seq_len", "fingerprint", "digest"),
    [
        ("text", 16, "78a08ffaa7262295*1", "8b197efa9337f5ed"),
        ("text", 37, "78a08ffaa7262295*1", "6fcf3836c1b55243"),
        ("imported", 16, "36d1a0f320e9e89a*1", "e7a202f51b3209dc"),
        ("imported", 37, "36d1a0f320e9e89a*1", "457cd1c576d0971c"),
    ],
)
def test_a_released_dataset_gives_the_samples_that_it_gave(name, seq_len, fingerprint, digest):
    data = Data(path=str(RELEASED / name), seq_len=seq_len, mask_documents=True)
    stream = Stream(Job(data=data, train=Train(global_batch=200)))
    held_out = stream.held_out(name)
    batches = [stream.batch(2, range(200)), held_out.batch(range(len(held_out)))]
    arrays = [array for each in batches for array in (each.inputs, each.targets, each.documents)]
    assert stream.fingerprints() == {"data.path": fingerprint}
    assert xxhash.xxh3_64_hexdigest(b"".join(array.tobytes() for array in arrays)) == digest


def test_preparing_the_same_text_again_gives_the_released_dataset(tmp_path):
    again = dataset_of(tmp_path, "again", numbered_texts(50), held_out_tokens=300)
    assert read_manifest(Folder(again)).fingerprint == read_manifest(Folder(RELEASED / "text")).fingerprint


def places(value, path=()):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield (*path, key)
            yield from places(value[key], (*path, key))


@pytest.mark.parametrize("odd", [None, True, -1, 0, 2**63, 1.5, "../x", [], [[3, 5]], {}], ids=repr)
def test_an_odd_value_anywhere_in_a_manifest_is_harmless_or_refused(tmp_path, odd):
    copy = shutil.copytree(RELEASED / "text", tmp_path / "copy")
    text, job = (copy / "manifest.json").read_text(), Job(data=Data(path=str(copy), seq_len=16))
    expected = Stream(job).batch(1, range(2)).inputs
    for *parents, key in [*places(json.loads(text)), ("splits", "train", "sequences")]:
        manifest = json.loads(text)
        reduce(getitem, parents, manifest)[key] = odd
        (copy / "manifest.json").write_text(json.dumps(manifest))
        try:
            inputs = Stream(job).batch(1, range(2)).inputs
        except ForgeError:
            continue
        assert (inputs == expected).all(), (parents, key)


def test_verifying_finds_an_altered_count_and_a_damaged_tokenizer(tmp_path):
    path = dataset_of(tmp_path, "data", numbered_texts(50))
    inspect(path, ids=False, verify=True, step=None)
    manifest = Folder(path).read_json("manifest.json")
    manifest["splits"]["train"]["tokens"][0] -= 1
    Folder(path).write_json("manifest.json", manifest)
    with pytest.raises(BadInput, match="fingerprint does not match"):
        inspect(path, ids=False, verify=True, step=None)
    Folder(path).write("tokenizer.json", b"{")
    with pytest.raises(BadInput, match=r"tokenizer\.json is missing or damaged"):
        inspect(path, ids=False, verify=False, step=None)
