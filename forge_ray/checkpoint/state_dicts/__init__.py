"""Any objects with `state_dict` and `load_state_dict`, as state that loads at any world size.

A tensor is named by its path, such as `optimizer/state/0/exp_avg`. All else is JSON in one more tensor.
What FSDP has not sharded is saved by rank 0 alone, and every rank loads that.
"""

import json
import os
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import tensor as dtensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from forge_ray import runs
from forge_ray.checkpoint.catalog import Damaged, find
from forge_ray.checkpoint.reader import Reader, Target
from forge_ray.checkpoint.state import Shard, State, shard_rows
from forge_ray.checkpoint.state_dicts.loading import VALUES, Loading, check_names, differs, misfit
from forge_ray.checkpoint.state_dicts.refusals import check_object, check_tensor, refuse_inner_optimizers
from forge_ray.checkpoint.state_dicts.views import (
    has_shards,
    identity_of,
    local_of,
    parameters_of,
    state_of,
)
from forge_ray.checkpoint.values import SavedTensor, cannot_save, decode, encode
from forge_ray.errors import BadInput
from forge_ray.storage import Folder

SMALLEST_VALUES_BYTES = 1 << 16


class _Saved(NamedTuple):
    state: Any
    # load_state_dict takes another optimizer's or scheduler's state without complaint, so this is compared.
    outline: dict[str, str]


class StateDicts:
    def __init__(self, objects: Mapping[str, Any], rank: int, world_size: int) -> None:
        for name, each in objects.items():
            check_object(name, each)
        self._objects, self._rank, self._world_size = dict(objects), rank, world_size
        self._values_bytes = SMALLEST_VALUES_BYTES
        self._counts: dict[Any, int] = {}  # by mesh and placements
        tensors = self._encode()[1]
        for name, each in objects.items():  # an optimizer's state will be sharded as its parameters are
            tensors |= {f"parameter {index} of {name}": one for index, one in enumerate(parameters_of(each))}
        sharded = [(path, each) for path, each in tensors.items() if has_shards(each)]
        self._sharded: Any = sharded[0][1] if sharded else None
        self._count = self._shard_count(*sharded[0]) if sharded else 1
        self._index = rank % self._count
        for path, each in tensors.items():
            self._shard(path, each)
        if sharded:
            for name, each in objects.items():
                refuse_inner_optimizers(name, each)

    def state(self) -> State:
        """Call it on all ranks or on none: it makes FSDP free the parameters that a forward left gathered."""
        values, tensors = self._encode()
        text = json.dumps(values, separators=(",", ":")).encode()  # orjson has no nan or inf
        while self._values_bytes < len(text):  # it never shrinks, so that buffers are seldom rebuilt
            self._values_bytes *= 2
        tensors[VALUES] = torch.frombuffer(bytearray(text.ljust(self._values_bytes)), dtype=torch.uint8)
        shards = {name: self._shard(name, each) for name, each in tensors.items()}
        return State(shards, self._index, self._count)

    def load(self, reader: Reader, *, subset: bool = False) -> None:
        """With `subset`, the saved state may have more objects than these."""
        saved = _read_values(reader)
        check_names("", [name for name in saved if not subset or name in self._objects], self._objects, saved)
        loading = Loading(reader, self._sharded, self._index, self._count)
        states = {}
        # Modules first, so that their weights are theirs if another object's fresh state points at them.
        for name, each in sorted(self._objects.items(), key=lambda item: not isinstance(item[1], nn.Module)):
            there, here = saved[name].outline, _outline(each)
            for key in (*there, *here):
                if there.get(key) != here.get(key):
                    raise differs(f"{key} of {name}", there.get(key, "absent"), here.get(key, "absent"))
            try:
                states[name] = loading.object_state(name, each, saved[name].state)
            except RecursionError:
                raise Damaged(f"{VALUES} nests {name} too deeply") from None
        reader.fill(loading.targets)
        for name, each in self._objects.items():
            try:
                each.load_state_dict(states[name])
            except (LookupError, ValueError, TypeError, AttributeError, RuntimeError) as error:
                if isinstance(error, torch.OutOfMemoryError | torch.AcceleratorError):
                    raise
                raise misfit(f"{name}.load_state_dict raised {error!r}") from error

    def _encode(self) -> tuple[dict[str, Any], dict[str, torch.Tensor]]:
        tensors: dict[str, torch.Tensor] = {}
        seen: dict[object, SavedTensor] = {}

        def save_tensor(tensor: torch.Tensor, path: str) -> SavedTensor:
            check_tensor(path, tensor)
            if (identity := identity_of(tensor)) not in seen:
                while path in tensors or path == VALUES:  # the keys 1 and "1" spell the same path
                    path += "'"
                tensors[path] = tensor
                home = "sharded" if has_shards(tensor) else "cpu" if tensor.is_cpu else "device"
                seen[identity] = SavedTensor(path, tuple(tensor.shape), home)
            return seen[identity]

        values = {}
        for name, each in self._objects.items():
            seen.clear()  # each object can be loaded alone
            try:
                values[name] = {"state": encode(state_of(name, each), name, save_tensor)}
            except RecursionError:
                raise cannot_save(name, "its state_dict() contains itself. Return a tree.") from None
            values[name]["outline"] = _outline(each)
        return values, tensors

    def _shard(self, path: str, tensor: torch.Tensor) -> Shard:
        local, shape = local_of(tensor), tuple(tensor.shape)
        if isinstance(tensor, DTensor):
            count = self._shard_count(path, tensor)
        if has_shards(tensor):
            if count != self._count or len(local) != len(shard_rows(shape[0], self._index, count)):
                raise cannot_save(
                    path,
                    f"it is not cut into the {self._count} equal shard(s) that the state began with. "
                    "Pass the sharded model too, and give fully_shard the same mesh everywhere.",
                )
        elif self._count > 1:  # as a single row, which falls to shard 0
            local, shape = local[None][: int(self._index == 0)], (1, *shape)
        return Shard(_flattenable(local), shape)

    def _shard_count(self, path: str, tensor: Any) -> int:
        mesh, placements = key = tensor.device_mesh, tensor.placements
        if key not in self._counts:
            *outer, last = placements
            is_by_rows = type(last) is dtensor.Shard and last.dim == 0
            if not (all(each.is_replicate() for each in outer) and (is_by_rows or last.is_replicate())):
                raise cannot_save(
                    path,
                    f"it is placed as {placements}, and only shards of the first dimension can be resized. "
                    "Use fully_shard with its default placement, and no tensor parallelism.",
                )
            if mesh.mesh.flatten().tolist() != list(range(self._world_size)):
                raise cannot_save(
                    path,
                    f"its mesh does not hold all {self._world_size} ranks in order. "
                    "Make it with init_device_mesh, as (shards,) or (replicas, shards).",
                )
            self._counts[key] = mesh.shape[-1]
        return self._counts[key]


def load_checkpoint(run: str | os.PathLike[str], /, step: int | None = None, **objects: Any) -> int:
    """Fill some of the objects that a run gave to `forge_ray.steps`, by the same names. Returns the step.

    `run` is the run's folder, and `step` defaults to that of its newest checkpoint. Needs no Ray.
    """
    submission = runs.latest_submission(Folder(os.fspath(run)))
    entry = find(submission.run, step)
    rank, world_size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    StateDicts(objects, rank, world_size).load(Reader(entry.source()), subset=True)
    return entry.step


def _read_values(reader: Reader) -> dict[str, _Saved]:
    if VALUES not in reader.shapes:
        raise BadInput(
            "The saved state is from forge-ray's own trainer, and not from forge_ray.steps. "
            "Get its model with forge-ray export, or choose another run name to start anew."
        )
    shape = reader.shapes[VALUES][-1:]
    reader.vouch(VALUES, shape, None)
    text = torch.empty(shape, dtype=torch.uint8, device="cpu")
    reader.fill({VALUES: Target(text, shape, None)})
    try:
        values = json.loads(text.numpy().tobytes())
        return {name: _Saved(decode(each["state"]), dict(each["outline"])) for name, each in values.items()}
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError, RuntimeError) as error:
        raise Damaged(f"{VALUES} cannot be read: {error!r:.200}") from None


def _outline(owner: Any) -> dict[str, str]:
    outline = {"the class": type(owner).__name__} if isinstance(owner, Optimizer | LRScheduler) else {}
    if isinstance(owner, Optimizer):
        outline["the size of each group"] = str([len(group["params"]) for group in owner.param_groups])
    return outline | {f"parameter {i}": str(tuple(each.shape)) for i, each in enumerate(parameters_of(owner))}


def _flattenable(local: torch.Tensor) -> torch.Tensor:
    """A save views the flattened tensor as bytes. The few that it could not, such as `x[::2]`, are copied."""
    if local.is_conj() or local.is_neg():
        return local.resolve_conj().resolve_neg().contiguous()
    if local.is_contiguous():  # the strides of sizes 0 and 1 may be anything
        return local if local.numel() > 1 else local.as_strided([local.numel()], [1]).view(local.shape)
    steps = [step for size, step in zip(local.shape, local.stride(), strict=True) if size > 1]
    return local if 1 in steps else local.contiguous()
