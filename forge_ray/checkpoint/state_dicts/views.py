"""What saving and loading both need to know of an object and of its tensors."""

from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from forge_ray.checkpoint.values import Weights, cannot_save


def state_of(name: str, owner: Any) -> Any:
    state = owner.state_dict()
    if isinstance(owner, nn.Module) and isinstance(state, dict) and all(type(key) is str for key in state):
        weights = Weights(state)
        vars(weights).update(getattr(state, "__dict__", {}))
        return weights
    if has_usual_state(owner, state):
        # The parameters' names depend on wrappers, and an optimizer that loads none keeps its own.
        groups = [{key: each[key] for key in each if key != "param_names"} for each in state["param_groups"]]
        state = state | {"param_groups": groups}
        for index, parameter in enumerate(parameters_of(owner)):
            for key, each in state["state"].get(index, {}).items() if has_shards(parameter) else ():
                if type(each) is torch.Tensor and each.ndim:
                    raise cannot_save(
                        f"{name}/state/{index}/{key}",
                        "it is a plain tensor for a sharded parameter, so it cannot be cut anew. "
                        "Use an optimizer that keeps its state in DTensors, such as torch.optim.AdamW.",
                    )
    return state


def has_usual_state(owner: Any, state: Any) -> bool:
    """Whether this is an optimizer with its state laid out as torch's are."""
    return isinstance(owner, Optimizer) and is_optimizer_state(state)


def is_optimizer_state(state: Any) -> bool:
    return type(state) is dict and isinstance(state.get("state"), dict) and "param_groups" in state


def parameters_of(owner: Any) -> list[torch.Tensor]:
    groups = owner.param_groups if isinstance(owner, Optimizer) else []
    return [each for group in groups for each in group["params"]]


def has_shards(tensor: Any) -> bool:
    return isinstance(tensor, DTensor) and not all(each.is_replicate() for each in tensor.placements)


def local_of(tensor: torch.Tensor) -> torch.Tensor:
    return (tensor._local_tensor if isinstance(tensor, DTensor) else tensor).detach()


def storage_of(tensor: torch.Tensor) -> int:
    """Not its address, which all empty shards have in common."""
    return local_of(tensor).untyped_storage()._cdata


def identity_of(tensor: torch.Tensor) -> object:
    """The same for tied weights, although state_dict() gives a new tensor for each."""
    local = local_of(tensor)
    return storage_of(local), local.storage_offset(), local.stride(), tensor.shape, tensor.dtype
