"""Whether a Hugging Face model's weights are what its settings say, known before any worker loads them."""

from safetensors import safe_open

from forge_ray.errors import BadInput
from forge_ray.models.args import ModelArgs
from forge_ray.models.families import EMBEDDING, HEAD, hf_tensors
from forge_ray.models.hf.files import StoredTensor, fetch, stored_tensors

FLOAT_TYPES = ("F64", "F32", "F16", "BF16")
RECOMPUTED = "rotary_emb.inv_freq"  # older checkpoints hold this buffer
ROWS_AT_ONCE = 4096


def check_weights(origin: str, args: ModelArgs) -> None:
    check_tensors(origin, args, stored_tensors(origin))
    if args.tie_embeddings and has_own_head(origin):
        raise BadInput(
            f"model.tie_embeddings is true, but {origin} has an {HEAD} that differs from its embeddings. "
            "Leave it unset."
        )


def check_tensors(origin: str, args: ModelArgs, stored: dict[str, StoredTensor]) -> None:
    """Every parameter must be there, and nothing that is there may be left out."""
    stored = dict(stored)
    for part in (part for parts in hf_tensors(args).values() for part in parts):
        if not (tensor := stored.pop(part.name, None)):
            raise BadInput(f"model.init_from: {origin} has no tensor {part.name}.")
        if tensor.shape != part.shape:
            raise BadInput(
                f"model.init_from: {part.name} in {origin} has shape {list(tensor.shape)}, "
                f"but the model's settings call for {list(part.shape)}."
            )
        if tensor.dtype not in FLOAT_TYPES:
            raise BadInput(
                f"model.init_from: {part.name} in {origin} is {tensor.dtype}. "
                "Give weights that are not quantized."
            )
    if unused := [name for name in stored if name != HEAD and not name.endswith(RECOMPUTED)]:
        raise BadInput(
            f"model.init_from: {origin} has the tensor {unused[0]}, which the model in its config.json "
            "has no place for. Training without it would change the model."
        )


def has_own_head(origin: str) -> bool:
    """Some tied models store their embeddings twice, and some untied ones claim to be tied."""
    stored = stored_tensors(origin)
    return HEAD in stored and EMBEDDING in stored and not _are_equal(origin, stored[HEAD], stored[EMBEDDING])


def _are_equal(origin: str, head: StoredTensor, embedding: StoredTensor) -> bool:
    if head.shape != embedding.shape or not head.shape:
        return False
    with (
        safe_open(fetch(origin, head.file), "pt") as heads,
        safe_open(fetch(origin, embedding.file), "pt") as embeddings,
    ):
        for start in range(0, head.shape[0], ROWS_AT_ONCE):
            rows = slice(start, min(start + ROWS_AT_ONCE, head.shape[0]))
            if not heads.get_slice(HEAD)[rows].float().equal(embeddings.get_slice(EMBEDDING)[rows].float()):
                return False
    return True
