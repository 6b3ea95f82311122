"""Refuses an object or a tensor that cannot be saved, and says what to do instead."""

from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from forge_ray.checkpoint.shard_file import DTYPES
from forge_ray.checkpoint.state_dicts.views import is_optimizer_state, local_of
from forge_ray.checkpoint.values import cannot_save

# Their state_dict() needs other ranks. They are known by name, since importing them is slow.
REFUSED_CLASSES = {
    "FullyShardedDataParallel": "Shard the model with torch.distributed.fsdp.fully_shard instead.",
    "ZeroRedundancyOptimizer": "Use a plain optimizer, and fully_shard to spread its state.",
}


def check_object(name: str, owner: Any) -> None:
    for method in ("state_dict", "load_state_dict"):
        if not callable(getattr(owner, method, None)):
            raise cannot_save(
                name,
                f"its type, {type(owner).__name__}, has no {method}(). "
                "Pass an object that has state_dict() and load_state_dict(), or leave it out.",
            )
    for part in (owner, *getattr(owner, "__dict__", {}).values()):
        for each in part.modules() if isinstance(part, nn.Module) else [part]:
            for kind in type(each).__mro__:
                if advice := REFUSED_CLASSES.get(kind.__name__):
                    raise cannot_save(name, f"the state of a {kind.__name__} needs other ranks. {advice}")


def refuse_inner_optimizers(name: str, owner: Any) -> None:
    """Their state is made as it is loaded, and only their parameters tell how to shard it."""
    pending = [] if isinstance(owner, nn.Module) else [(name, state := owner.state_dict())]
    while pending:
        path, value = pending.pop()
        if is_optimizer_state(value) and not (value is state and isinstance(owner, Optimizer)):
            raise cannot_save(path, "under FSDP, pass each optimizer itself, by a name of its own.")
        if isinstance(value, dict | list | tuple):
            items = value.items() if isinstance(value, dict) else enumerate(value)
            pending += [(f"{path}/{key}", each) for key, each in items]


def check_tensor(path: str, tensor: torch.Tensor) -> None:
    if nn.parameter.is_lazy(tensor) or tensor.is_meta:
        raise cannot_save(path, "it has no values yet. Initialize it on a real device first.")
    if tensor.layout != torch.strided or tensor.is_nested:
        raise cannot_save(path, "it is a sparse or nested tensor. Keep a dense one instead.")
    kind = type(local := local_of(tensor))
    if kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise cannot_save(path, f"its type is {kind.__name__}. Keep a plain tensor instead.")
    if tensor.dtype not in DTYPES.values():
        raise cannot_save(path, f"checkpoints hold no {tensor.dtype}. Convert it to another dtype.")
    if local.numel() and any(
        size > 1 and not step for size, step in zip(local.shape, local.stride(), strict=True)
    ):
        raise cannot_save(path, "it is an expanded view, which cannot be loaded into. Keep a clone() of it.")
