"""Small corpora, and datasets prepared from them."""

import gzip
import io
import json
import random
import tarfile

from forge_ray.data.dataset import documents, open_dataset
from forge_ray.data.prepare.pipeline import Request, make_plan, prepare
from forge_ray.data.prepare.workers import IN_PROCESS
from forge_ray.storage import Folder
from tests.support.servers import missing

GPT2, SMOLLM2 = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M"


def numbered_texts(count, tag="doc", seed=0):
    rng = random.Random(seed)
    words = ["the", "river", "café", "ran", "north", "中文", "slowly,", "12.5", "\n"]
    return [f"{tag} {number} {' '.join(rng.choices(words, k=rng.randint(0, 20)))}" for number in range(count)]


def jsonl(texts):
    return "".join(json.dumps({"text": text}) + "\n" for text in texts).encode()


def prepared(inputs, output, tokenizer="bytes", workers=IN_PROCESS, say=lambda _: None, **options):
    """Returns the manifest."""
    inputs = [str(each) for each in (inputs if isinstance(inputs, list) else [inputs])]
    return prepare(make_plan(Request(inputs, str(output), str(tokenizer), **options), say), workers, say)


def dataset_of(folder, name, texts, **options):
    """The path of a new dataset, by default of bytes."""
    source = folder / f"{name}.jsonl"
    source.write_bytes(jsonl(texts))
    prepared(source, folder / name, **options)
    return str(folder / name)


def stored_ids(location):
    """Every document, in the order of the shuffle."""
    dataset = open_dataset(Folder(str(location)))
    return [ids.tolist() for split in (dataset.held_out, dataset.train) for ids in documents(split)]


def stored_texts(location):
    """For a dataset of bytes."""
    return [bytes(ids[:-1]).decode() for ids in stored_ids(location)]


def cached_tokenizer(name):
    from huggingface_hub import try_to_load_from_cache

    path = try_to_load_from_cache(name, "tokenizer.json")
    return path if isinstance(path, str) else missing(f"{name} is not in the Hugging Face cache")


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
