"""forge-ray inspect: a dataset's summary or ids, or the text that a run read at a step."""

import shlex
import sys
import unicodedata
from collections.abc import Iterator

import orjson
from tokenizers import Tokenizer

from forge_ray import runs
from forge_ray.data.batch import Origin
from forge_ray.data.dataset import Dataset, documents, open_dataset, read_manifest
from forge_ray.data.stream import Stream
from forge_ray.errors import BadInput
from forge_ray.storage import Folder

SHOWN_SOURCES = 5


def inspect(location: str, ids: bool, verify: bool, step: int | None) -> None:
    folder = Folder(location)
    if step is not None:
        if ids or verify:
            raise BadInput("--step is for a run, and --ids and --verify are for a dataset. Give one kind.")
        lines = _step_text(folder, step)
    elif runs.submissions(folder):
        raise BadInput(f"{folder} is a run. Say which step's text to show, with --step N.")
    elif ids:
        for document in _documents(open_dataset(folder)):
            sys.stdout.buffer.write(orjson.dumps(document, option=orjson.OPT_SERIALIZE_NUMPY) + b"\n")
        return
    else:
        lines = _summary(folder, verify)
    for line in lines:
        print(harmless(line))


def harmless(text: str) -> str:
    """Data may hold escape sequences and direction marks, which a terminal would obey."""
    unsafe = {each for each in set(text) - {"\n", "\t"} if unicodedata.category(each) in ("Cc", "Cf")}
    return text.translate({ord(each): ascii(each)[1:-1] for each in unsafe})


def _documents(dataset: Dataset) -> Iterator[object]:
    yield from documents(dataset.train)
    yield from documents(dataset.held_out)


def _summary(folder: Folder, verify: bool) -> Iterator[str]:
    dataset, manifest = open_dataset(folder), read_manifest(folder)
    info, sources = dataset.tokenizer, manifest["sources"]
    tokenizer = Tokenizer.from_buffer(info.read_json())
    unit = "sequences" if dataset.packed else "documents"
    yield f"dataset      {folder}"
    yield f"fingerprint  {dataset.fingerprint} (seed {manifest['seed']})"
    yield f"tokenizer    {info.name}, {info.vocab_size:,} ids"
    for name, marker in (("BOS", info.bos), ("EOS", info.eos)):
        yield f"{name:13}" + ("none" if marker is None else f"{tokenizer.id_to_token(marker)} ({marker})")
    for name, split in (("train", dataset.train), ("held out", dataset.held_out)):
        yield f"{name:13}{split.tokens:,} tokens in {split.documents:,} {unit}"
    yield f"skipped      {manifest['skipped']:,} bad record(s)"
    yield f"sources      {sources['files']:,} file(s), {sources['bytes'] / 1e6:,.1f} MB"
    yield from (f"{'':13}{location}" for location in sources["first"][:SHOWN_SOURCES])
    if sources["files"] > SHOWN_SOURCES:
        yield f"{'':13}..."
    if verify:
        yield f"verified     {sum(1 for _ in _documents(dataset)):,} {unit} match their checksums"


def _step_text(run: Folder, step: int) -> Iterator[str]:
    submission = runs.latest_submission(run)
    record, job = submission.record(), submission.job()
    origin = Origin(**record["origin"])
    if step <= origin.step:
        parent = shlex.quote(str(job.run.fork_from))
        raise BadInput(f"{run} was forked at step {origin.step}. Inspect the run that it came from: {parent}")
    if step > job.train.steps:
        raise BadInput(f"--step {step} is past the run's last step, {job.train.steps}.")
    stream = Stream(job, origin)
    for field, fingerprint in stream.fingerprints().items():
        if record["fingerprints"][field] != fingerprint:
            raise BadInput(f"The data at the run's {field} is no longer what it trained on. Restore it.")
    if any(first <= step <= last for first, last in job.data.skip_steps):
        yield f"Step {step} is in data.skip_steps, so the run does not train on this."
    tokenizer = Tokenizer.from_buffer(stream.tokenizer.read_json())
    batch = stream.batch(step, range(job.train.global_batch))
    for row, source in enumerate(batch.sources):
        ids = [*batch.inputs[row].tolist(), int(batch.targets[row, -1])]
        yield f"--- step {step}, row {row}, dataset {stream.names[source]} ---"
        yield tokenizer.decode(ids, skip_special_tokens=False)
