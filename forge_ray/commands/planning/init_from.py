"""Fixes and checks the weights that a run starts from, before any worker loads them."""

from forge_ray import runs
from forge_ray.checkpoint.catalog import find
from forge_ray.config import Model
from forge_ray.data.vocabulary import TokenizerInfo, vocabulary_fingerprint
from forge_ray.errors import BadInput
from forge_ray.models.args import model_args
from forge_ray.models.hf import files as hf_files
from forge_ray.models.hf.check import check_weights
from forge_ray.models.shape import is_run, split_step
from forge_ray.storage import Folder


def pin_init_from(model: Model) -> Model:
    """With the step or revision in `init_from`, so that all ranks load the same. `model` must be resolved."""
    if not model.init_from:
        return model
    if is_run(model.init_from):
        run, step = split_step(model.init_from)
        origin = f"{Folder(run)}@{find(Folder(run), step).step}"
    else:
        origin = hf_files.pinned(model.init_from)
        check_weights(origin, model_args(model))
    return model.model_copy(update={"init_from": origin})


def check_tokenizer(model: Model, tokenizer: TokenizerInfo) -> None:
    """Refuse data whose ids `model.init_from` would misread. A model without a tokenizer passes."""
    if not model.init_from:
        return
    if is_run(model.init_from):
        record = runs.latest_submission(Folder(split_step(model.init_from)[0])).record()
        theirs = record.get("tokenizer", {}).get("fingerprint")
        fix = "the tokenizer of that run's data"
    else:
        theirs = _published_fingerprint(model.init_from)
        name = model.init_from if hf_files.is_folder(model.init_from) else model.init_from.partition("@")[0]
        fix = f"--tokenizer {name}"
    if theirs and theirs != tokenizer.fingerprint:
        raise BadInput(
            f"data.path was prepared with another tokenizer ({tokenizer.name}) than model.init_from uses. "
            f"Prepare the data with {fix}."
        )


def _published_fingerprint(origin: str) -> str | None:
    path = hf_files.metadata_folder(origin) / hf_files.TOKENIZER_FILE
    try:
        return vocabulary_fingerprint(path.read_bytes()) if path.is_file() else None
    except (ValueError, LookupError, TypeError) as error:
        raise hf_files.damaged(path, error) from None
