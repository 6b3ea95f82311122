"""forge-ray inspect: a dataset's summary or ids, or the text that a run read at a step."""

import re
import shlex
import sys
from collections.abc import Iterator
from itertools import groupby

import orjson
from tokenizers import Tokenizer

from forge_ray import runs
from forge_ray.data.batch import IGNORE, Origin
from forge_ray.data.dataset import documents, open_dataset
from forge_ray.data.manifest import TOKENIZER, Manifest, contents_fingerprint, damaged, read_manifest
from forge_ray.data.stream import Stream, TokenizerInfo
from forge_ray.errors import BadInput
from forge_ray.metrics.lines import printable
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
        dataset = open_dataset(folder)
        for document in documents(dataset.train, dataset.held_out):
            sys.stdout.buffer.write(orjson.dumps(document, option=orjson.OPT_SERIALIZE_NUMPY) + b"\n")
        return
    else:
        lines = _summary(folder, verify)
    for line in lines:
        print(printable(line))


def _tokenizer(info: TokenizerInfo) -> Tokenizer:
    try:
        return Tokenizer.from_buffer(info.read_json())
    except (ValueError, FileNotFoundError):
        raise BadInput(f"The dataset's {TOKENIZER} is missing or damaged. Restore it.") from None


def _check_fingerprint(folder: Folder, manifest: Manifest) -> None:
    splits, info = manifest.splits.model_dump(exclude_none=True), manifest.tokenizer
    if contents_fingerprint(info.fingerprint, info.eos, manifest.packed, splits) != manifest.fingerprint:
        raise damaged(folder, "its fingerprint does not match its shards")


def _summary(folder: Folder, verify: bool) -> Iterator[str]:
    dataset, manifest = open_dataset(folder), read_manifest(folder)
    info, sources = dataset.tokenizer, manifest.sources
    tokenizer = _tokenizer(info)
    unit = "sequences" if dataset.packed else "documents"
    yield f"dataset      {folder}"
    yield f"fingerprint  {dataset.fingerprint} (seed {manifest.seed})"
    yield f"tokenizer    {info.name}, {info.vocab_size:,} ids"
    for name, marker in (("BOS", info.bos), ("EOS", info.eos)):
        yield f"{name:13}" + ("none" if marker is None else f"{tokenizer.id_to_token(marker)} ({marker})")
    for name, split in (("train", dataset.train), ("held out", dataset.held_out)):
        has_tail = split is dataset.held_out and 0 in manifest.splits.held_out.documents
        tail = " and the end of another" if has_tail else ""
        yield f"{name:13}{split.tokens:,} tokens in {split.documents:,} {unit}{tail}"
    yield f"skipped      {manifest.skipped:,} bad record(s)"
    yield f"sources      {sources.files:,} file(s), {sources.bytes / 1e6:,.1f} MB"
    yield from (f"{'':13}{location}" for location in sources.first[:SHOWN_SOURCES])
    if sources.files > SHOWN_SOURCES:
        yield f"{'':13}..."
    if verify:
        _check_fingerprint(folder, manifest)
        count = sum(1 for _ in documents(dataset.train, dataset.held_out))
        yield f"verified     {count:,} {unit} match their checksums"


def _step_text(run: Folder, step: int) -> Iterator[str]:
    submission = runs.latest_submission(run)
    runs.refuse_own_loop(submission, "inspect --step", "Only that loop knows what it read.")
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
    tokenizer = _tokenizer(stream.tokenizer)
    batch = stream.batch(step, range(job.train.global_batch))
    for row, source in enumerate(batch.sources):
        ids = [int(batch.inputs[row, 0]), *(each for each in batch.targets[row].tolist() if each != IGNORE)]
        yield f"--- step {step}, row {row}, dataset {stream.names[source]} ---"
        yield decoded(ids, tokenizer, stream.tokenizer)


def decoded(ids: list[int], tokenizer: Tokenizer, info: TokenizerInfo) -> str:
    """Text that only spells a special token has its first character escaped, to tell the two apart."""
    specials = {index for index, each in tokenizer.get_added_tokens_decoder().items() if each.special}
    specials |= {marker for marker in (info.bos, info.eos) if marker is not None}
    spellings = [word for index in specials if len(word := tokenizer.decode([index], False)) > 1]
    spelled = re.compile("|".join(map(re.escape, spellings)) or "(?!)")
    runs = [(is_special, list(run)) for is_special, run in groupby(ids, specials.__contains__)]
    if not any(spelled.search(tokenizer.decode(run)) for is_special, run in runs if not is_special):
        return tokenizer.decode(
            ids, skip_special_tokens=False
        )  # some decoders drop the space that begins a run
    return "".join(
        tokenizer.decode(run, skip_special_tokens=False)
        if is_special
        else spelled.sub(lambda found: f"\\x{ord(found[0][0]):02x}{found[0][1:]}", tokenizer.decode(run))
        for is_special, run in runs
    )
