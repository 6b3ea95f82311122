"""forge-ray export: a checkpoint as a folder that transformers loads."""

import shutil
import tempfile
from pathlib import Path
from typing import Any

from forge_ray import runs
from forge_ray.checkpoint import catalog
from forge_ray.config import Job
from forge_ray.engine.origin import TOKENIZER_FILE
from forge_ray.errors import BadInput
from forge_ray.imports import without_collecting
from forge_ray.model.hf_config import config_json
from forge_ray.model.layout import Part, layout
from forge_ray.model.shape import is_custom
from forge_ray.model.sizes import sizes_of
from forge_ray.storage import Folder

COPIED_FILES = (TOKENIZER_FILE, "config.toml", "job.py", "submission.json")


def export_run(run: str, output: str, step: int | None = None, dtype: str = "float32") -> str:
    """Returns a line that says what was written."""
    submission, target = runs.latest_submission(Folder(run)), Folder(output)
    job, entry = submission.job(), catalog.find(submission.run, step)
    if (target.is_local and Path(target.uri).is_file()) or target.names():
        raise BadInput(f"--output {target} is not empty. Choose a new folder.")

    # Files are made beside the target and moved in at the end, so a failure leaves no half of a model.
    parent = Path(target.uri).parent if target.is_local else None
    if parent:
        parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".export-", dir=parent) as temporary:
        staged = Folder(temporary)
        _write_weights(Path(temporary), job, entry, dtype)
        for name in COPIED_FILES:
            if submission.folder.exists(name):
                staged.write(name, submission.folder.read(name))
        _write_settings(staged, job, submission.record()["tokenizer"], dtype)
        staged.write_json("export.json", {"format_version": 1, "run": submission.run.uri, "step": entry.step})
        _move(staged, target)

    done = f"Exported step {entry.step} to {target}."
    if is_custom(job.model):
        return f"{done} The weights have your class's names: transformers cannot load them."
    return f"{done} Load it with transformers.AutoModelForCausalLM.from_pretrained."


def _write_weights(folder: Path, job: Job, entry: catalog.Entry, dtype: str) -> None:
    # Imported here so that bad input is refused before torch loads.
    with without_collecting():
        import torch

        from forge_ray.checkpoint.reader import Reader
        from forge_ray.model import hf_weights

    reader = Reader(entry.source())
    if is_custom(job.model):
        shapes = {
            key.removeprefix("model/"): each
            for key, each in reader.shapes.items()
            if key.startswith("model/")
        }
        parts = {name: [Part(name, shape)] for name, shape in shapes.items()}
    else:
        parts = layout(sizes_of(job.model))
    hf_weights.save(folder, parts, reader.load_weights, getattr(torch, dtype))


def _write_settings(folder: Folder, job: Job, tokenizer: dict[str, Any], dtype: str) -> None:
    from tokenizers import Tokenizer

    spelling = Tokenizer.from_buffer(folder.read(TOKENIZER_FILE))
    markers = {name: tokenizer[name] for name in ("bos", "eos") if tokenizer[name] is not None}
    folder.write_json(
        "tokenizer_config.json",
        {"tokenizer_class": "PreTrainedTokenizerFast", "clean_up_tokenization_spaces": False}
        | {f"{name}_token": spelling.id_to_token(token) for name, token in markers.items()},
    )
    if is_custom(job.model):
        return
    ids = {"bos_token_id": tokenizer["bos"], "eos_token_id": tokenizer["eos"]}
    config = config_json(sizes_of(job.model), job.data.seq_len)
    folder.write_json("config.json", config | ids | {"torch_dtype": dtype})
    # The rows that pad the vocabulary have no text.
    padding = list(range(max(spelling.get_vocab().values()) + 1, config["vocab_size"]))
    folder.write_json("generation_config.json", ids | {"suppress_tokens": padding or None})


def _move(staged: Folder, target: Folder) -> None:
    from pyarrow.fs import copy_files

    if target.is_local:
        Path(target.uri).mkdir(exist_ok=True)
        for name in staged.names():  # safetensors makes its files private
            shutil.copymode(staged.path(TOKENIZER_FILE), staged.path(name))
    # Without config.json nothing loads the folder, so it goes last.
    for name in sorted(staged.names(), key=lambda name: name == "config.json"):
        if target.is_local:
            shutil.move(staged.path(name), target.path(name))
        else:
            copy_files(staged.path(name), target.path(name), destination_filesystem=target.filesystem)
