"""forge-ray export: a checkpoint as a folder that transformers loads."""

import shutil
import tempfile
from pathlib import Path

from forge_ray import runs
from forge_ray.checkpoint import catalog
from forge_ray.config import Job
from forge_ray.errors import BadInput
from forge_ray.imports import without_collecting
from forge_ray.metrics.lines import printable
from forge_ray.models.args import model_args
from forge_ray.models.families import HFTensor, hf_tensors
from forge_ray.models.hf.files import TOKENIZER_FILE
from forge_ray.models.lineage import Inheritance, inherited_from_run
from forge_ray.models.shape import is_custom
from forge_ray.storage import Folder

COPIED_FILES = ("config.toml", "job.py", "submission.json")


def export_run(run: str, output: str, step: int | None = None, dtype: str = "float32") -> str:
    """Returns a line that says what was written."""
    submission, target = runs.latest_submission(Folder(run)), Folder(output)
    runs.refuse_own_loop(submission, "export")
    job, entry = submission.job(), catalog.find(submission.run, step)
    if (target.is_local and Path(target.uri).is_file()) or target.names():
        raise BadInput(f"--output {target} is not empty. Choose a new folder.")
    inherited = inherited_from_run(submission)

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
        _write_settings(staged, submission, inherited, dtype)
        staged.write_json("export.json", {"format_version": 1, "run": submission.run.uri, "step": entry.step})
        _move(staged, target)

    done = f"Exported step {entry.step} to {target}."
    if inherited.unread:
        done += f" It lacks the context length and chat template of {inherited.unread}, which cannot be read."
    done = printable(done)
    if is_custom(job.model):
        return f"{done} The weights have your class's names: transformers cannot load them."
    return f"{done} Load it with transformers.AutoModelForCausalLM.from_pretrained."


def _write_weights(folder: Path, job: Job, entry: catalog.Entry, dtype: str) -> None:
    # Imported here so that bad input is refused before torch loads.
    with without_collecting():
        import torch

        from forge_ray.checkpoint.reader import Reader
        from forge_ray.models.hf import weights as hf_weights

    reader = Reader(entry.source())
    if is_custom(job.model):
        shapes = {
            key.removeprefix("model/"): each
            for key, each in reader.shapes.items()
            if key.startswith("model/")
        }
        parts = {name: [HFTensor(name, shape)] for name, shape in shapes.items()}
    else:
        parts = hf_tensors(model_args(job.model))
    hf_weights.save(folder, parts, reader.load_weights, getattr(torch, dtype))


def _write_settings(folder: Folder, submission: runs.Submission, inherited: Inheritance, dtype: str) -> None:
    from tokenizers import Tokenizer

    from forge_ray.models.hf.export import model_files, tokenizer_files

    model, trained_with = submission.job().model, submission.record()["tokenizer"]
    tokenizer = Tokenizer.from_buffer(submission.folder.read(TOKENIZER_FILE))
    bos, eos = trained_with["bos"], trained_with["eos"]
    files = tokenizer_files(tokenizer, bos, eos, inherited)
    if not is_custom(model):
        files |= model_files(model_args(model), dtype, tokenizer, bos, eos, inherited)
    for name, content in files.items():
        if isinstance(content, str):
            folder.write(name, content.encode())
        else:
            folder.write_json(name, content)


def _move(staged: Folder, target: Folder) -> None:
    for weights in Path(staged.uri).glob("*.safetensors"):  # safetensors makes its files private
        shutil.copymode(staged.path(TOKENIZER_FILE), weights)
    # Without config.json nothing loads the folder, so it goes last.
    for name in sorted(staged.sizes(), key=lambda name: name == "config.json"):
        if target.is_local:
            Path(target.path(name)).parent.mkdir(parents=True, exist_ok=True)
            shutil.move(staged.path(name), target.path(name))
        else:
            target.copy_from(staged, name)
