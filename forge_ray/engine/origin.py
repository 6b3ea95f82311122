"""Checks that a run's data means what it meant to the model that the run starts from."""

from forge_ray import runs
from forge_ray.config import Model
from forge_ray.data.vocabulary import TokenizerInfo, vocabulary_fingerprint
from forge_ray.errors import BadInput
from forge_ray.model.hf_config import find_file
from forge_ray.model.shape import is_run, split_step
from forge_ray.storage import Folder

TOKENIZER_FILE = "tokenizer.json"


def check_tokenizer(model: Model, tokenizer: TokenizerInfo) -> None:
    """Refuse data whose ids `model.init_from` would misread. A model without a tokenizer passes."""
    if not model.init_from:
        return
    if is_run(model.init_from):
        folder = runs.latest_submission(Folder(split_step(model.init_from)[0])).folder
        theirs = folder.read(TOKENIZER_FILE) if folder.exists(TOKENIZER_FILE) else None
        fix = "the tokenizer of that run's data"
    else:
        path = find_file(model.init_from, TOKENIZER_FILE)
        theirs = path.read_bytes() if path else None
        fix = f"--tokenizer {model.init_from}"
    if theirs and vocabulary_fingerprint(theirs) != tokenizer.fingerprint:
        raise BadInput(
            f"data.path was prepared with another tokenizer ({tokenizer.name}) than model.init_from uses. "
            f"Prepare the data with {fix}."
        )
