"""Fits saved values to the live objects, or says how they differ."""

from collections import deque
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from torch.distributed import tensor as dtensor
from torch.distributed.tensor import DTensor

from forge_ray.checkpoint.catalog import Damaged
from forge_ray.checkpoint.reader import Reader, Target
from forge_ray.checkpoint.state import shard_rows
from forge_ray.checkpoint.state_dicts.views import (
    has_shards,
    has_usual_state,
    identity_of,
    local_of,
    parameters_of,
    state_of,
    storage_of,
)
from forge_ray.checkpoint.values import SavedTensor, Weights, unwrapped
from forge_ray.errors import BadInput

VALUES = "values.json"


class Loading:
    """Turns saved values into what load_state_dict takes, and notes the tensors that must be filled.

    Those are the objects' own wherever they fit, so that the device never holds two copies.
    """

    def __init__(self, reader: Reader, sharded: Any, index: int, count: int) -> None:
        self._reader, self._sharded, self._index, self._count = reader, sharded, index, count
        self.targets: dict[str, Target] = {}
        self._tensors: dict[str, torch.Tensor] = {}
        self._taken: set[int] = set()  # storages
        self._weights: dict[object, str] = {}  # the saved name of each of one object's weights
        self._borrowed: set[int] = set()

    def object_state(self, name: str, owner: Any, saved: Any) -> Any:
        self._weights.clear()
        # An object may begin with a model's very tensors, and save copies of them later: its best so far.
        self._borrowed = set() if isinstance(owner, nn.Module) else set(self._taken)
        live = state_of(name, owner)
        if isinstance(live, Weights) and not isinstance(saved, Weights):
            raise differs(name, "no module", "a module")
        if not has_usual_state(owner, live):
            return self._value(saved, live, name)
        if not has_usual_state(owner, saved):
            raise Damaged(f"{VALUES} holds no optimizer's state for {name}")
        parameters = dict(enumerate(parameters_of(owner)))
        state = {
            key: self._value(each, live["state"].get(key), f"{name}/state/{key}", parameters.get(key))
            for key, each in saved["state"].items()
        }
        return self._value(saved | {"state": None}, live, name) | {"state": state}

    def _value(self, saved: Any, live: Any, path: str, parameter: torch.Tensor | None = None) -> Any:
        if isinstance(saved, SavedTensor):
            return self._tensor(saved, live, parameter)
        if isinstance(saved, Weights) and (isinstance(live, Weights) or hasattr(live, "_metadata")):
            return self._module_state(saved, live, path)
        if isinstance(saved, dict):
            known = live if isinstance(live, dict) else {}
            for key, each in saved.items():
                saved[key] = self._value(each, known.get(key), f"{path}/{key}", parameter)
        elif type(saved) in (list, tuple, deque):
            known = dict(enumerate(live)) if isinstance(live, list | tuple | deque) else {}
            items = [
                self._value(each, known.get(i), f"{path}/{i}", parameter) for i, each in enumerate(saved)
            ]
            return deque(items, saved.maxlen) if isinstance(saved, deque) else type(saved)(items)
        return saved

    def _module_state(self, saved: Weights, live: Any, path: str) -> Any:
        there = dict(zip(unwrapped(tuple(saved)), saved.values(), strict=True))
        keys = dict(zip(unwrapped(tuple(live)), live, strict=True))
        check_names(f"{path}/", there, keys)
        state = Weights(live)
        vars(state).update(vars(live))  # the modules' versions
        for bare, key in keys.items():
            is_weight = isinstance(live[key], torch.Tensor) and not key.endswith("_extra_state")
            if is_weight and storage_of(live[key]) not in self._borrowed:
                self._weight(there[bare], live[key], f"{path}/{bare}")
            else:
                state[key] = self._value(there[bare], live[key], f"{path}/{bare}")
        return state

    def _weight(self, saved: Any, live: torch.Tensor, path: str) -> None:
        shape = saved.shape if isinstance(saved, SavedTensor) else "no tensor"
        if shape != tuple(live.shape):
            raise differs(path, shape, tuple(live.shape))
        if (first := self._weights.setdefault(identity_of(live), saved.name)) != saved.name:
            raise differs(path, "a weight of its own", f"tied to {first}")
        if identity_of(self._tensors.get(saved.name, live)) != identity_of(live):
            raise differs(path, f"tied to {saved.name}", "a weight of its own")
        self._vouch(saved, has_shards(live))
        self._note(saved, live)

    def _tensor(self, saved: SavedTensor, live: Any, parameter: torch.Tensor | None) -> torch.Tensor:
        if saved.name not in self._tensors:
            fits = isinstance(live, torch.Tensor) and tuple(live.shape) == saved.shape
            if fits:
                like = live
            elif parameter is not None:
                like = parameter if saved.shape else None
            else:
                like = self._sharded if saved.home == "sharded" and saved.shape else None
            is_sharded = has_shards(like) and (parameter is None or saved.shape == tuple(like.shape))
            dtype = self._vouch(saved, is_sharded)
            if (
                fits
                and live.dtype == dtype
                and storage_of(live) not in self._taken
                and not live.is_inference()
            ):
                self._note(saved, live)
            else:
                self._note(saved, _empty(saved, dtype, like, is_sharded))
        return self._tensors[saved.name]

    def _rows(self, saved: SavedTensor, is_sharded: bool) -> range | None:
        return shard_rows(saved.shape[0], self._index, self._count) if is_sharded else None

    def _vouch(self, saved: SavedTensor, is_sharded: bool) -> torch.dtype:
        return self._reader.vouch(saved.name, saved.shape, self._rows(saved, is_sharded))

    def _note(self, saved: SavedTensor, tensor: torch.Tensor) -> None:
        self._tensors[saved.name] = tensor
        self._taken.add(storage_of(tensor))
        self.targets[saved.name] = Target(
            local_of(tensor), saved.shape, self._rows(saved, has_shards(tensor))
        )


def check_names(prefix: str, there: Iterable[str], here: Iterable[str], known: Iterable[str] = ()) -> None:
    differences = []
    for where, names in (("there", {*there} - {*here}), ("here", {*here} - {*there})):
        if names:
            more = f" and {len(names) - 3} more" if len(names) > 3 else ""
            differences.append(
                f"only {where}: {', '.join(prefix + each for each in sorted(names)[:3])}{more}"
            )
    if differences:
        raise misfit("; ".join(differences) + (f" (saved were {', '.join(known)})" if known else ""))


def differs(what: str, there: object, here: object) -> BadInput:
    return misfit(f"{what} is {there} there and {here} here")


def misfit(difference: str) -> BadInput:
    return BadInput(
        f"The saved state does not fit these objects: {difference}. "
        "Build them as they were, or choose another run name to start anew."
    )


def _empty(saved: SavedTensor, dtype: torch.dtype, like: Any, is_sharded: bool) -> torch.Tensor:
    if like is not None and tuple(like.shape) == saved.shape:
        return torch.empty_like(like, dtype=dtype)
    if isinstance(like, DTensor):
        placements = like.placements if is_sharded else [dtensor.Replicate()] * like.device_mesh.ndim
        return dtensor.empty(saved.shape, dtype=dtype, device_mesh=like.device_mesh, placements=placements)
    if like is not None:
        return like.new_empty(saved.shape, dtype=dtype)
    device = None if saved.home == "cpu" else torch.accelerator.current_accelerator(check_available=True)
    return torch.empty(saved.shape, dtype=dtype, device=device or "cpu")
