"""Any objects with `state_dict` and `load_state_dict`, as state that loads at any world size.

A tensor is named by its path, such as `optimizer/state/0/exp_avg`. All else is JSON in one more tensor.
What FSDP has not sharded is saved by rank 0 alone, and every rank loads that.
"""

import json
import os
from collections import deque
from collections.abc import Iterable, Mapping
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
from forge_ray.checkpoint.shard_file import DTYPES
from forge_ray.checkpoint.state import Shard, State, shard_rows
from forge_ray.checkpoint.values import SavedTensor, Weights, cannot_save, decode, encode, unwrapped
from forge_ray.errors import BadInput
from forge_ray.storage import Folder

VALUES = "values.json"
SMALLEST_VALUES_BYTES = 1 << 16
# Their state_dict() needs other ranks. They are known by name, since importing them is slow.
REFUSED_CLASSES = {
    "FullyShardedDataParallel": "Shard the model with torch.distributed.fsdp.fully_shard instead.",
    "ZeroRedundancyOptimizer": "Use a plain optimizer, and fully_shard to spread its state.",
}


class _Saved(NamedTuple):
    state: Any
    # load_state_dict takes another optimizer's or scheduler's state without complaint, so this is compared.
    outline: dict[str, str]


class StateDicts:
    def __init__(self, objects: Mapping[str, Any], rank: int, world_size: int) -> None:
        for name, each in objects.items():
            _check_object(name, each)
        self._objects, self._rank, self._world_size = dict(objects), rank, world_size
        self._values_bytes = SMALLEST_VALUES_BYTES
        self._counts: dict[Any, int] = {}  # by mesh and placements
        tensors = self._encode()[1]
        for name, each in objects.items():  # an optimizer's state will be sharded as its parameters are
            tensors |= {f"parameter {index} of {name}": one for index, one in enumerate(_parameters(each))}
        sharded = [(path, each) for path, each in tensors.items() if _is_sharded(each)]
        self._sharded: Any = sharded[0][1] if sharded else None
        self._count = self._shard_count(*sharded[0]) if sharded else 1
        self._index = rank % self._count
        for path, each in tensors.items():
            self._shard(path, each)
        if sharded:
            for name, each in objects.items():
                _refuse_inner_optimizers(name, each)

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
        _check_names(
            "", [name for name in saved if not subset or name in self._objects], self._objects, saved
        )
        loading = _Loading(reader, self._sharded, self._index, self._count)
        states = {}
        # Modules first, so that their weights are theirs if another object's fresh state points at them.
        for name, each in sorted(self._objects.items(), key=lambda item: not isinstance(item[1], nn.Module)):
            there, here = saved[name].outline, _outline(each)
            for key in (*there, *here):
                if there.get(key) != here.get(key):
                    raise _differs(f"{key} of {name}", there.get(key, "absent"), here.get(key, "absent"))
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
                raise _misfit(f"{name}.load_state_dict raised {error!r}") from error

    def _encode(self) -> tuple[dict[str, Any], dict[str, torch.Tensor]]:
        tensors: dict[str, torch.Tensor] = {}
        seen: dict[object, SavedTensor] = {}

        def save_tensor(tensor: torch.Tensor, path: str) -> SavedTensor:
            _check_tensor(path, tensor)
            if (identity := _identity(tensor)) not in seen:
                while path in tensors or path == VALUES:  # the keys 1 and "1" spell the same path
                    path += "'"
                tensors[path] = tensor
                home = "sharded" if _is_sharded(tensor) else "cpu" if tensor.is_cpu else "device"
                seen[identity] = SavedTensor(path, tuple(tensor.shape), home)
            return seen[identity]

        values = {}
        for name, each in self._objects.items():
            seen.clear()  # each object can be loaded alone
            try:
                values[name] = {"state": encode(_state_of(name, each), name, save_tensor)}
            except RecursionError:
                raise cannot_save(name, "its state_dict() contains itself. Return a tree.") from None
            values[name]["outline"] = _outline(each)
        return values, tensors

    def _shard(self, path: str, tensor: torch.Tensor) -> Shard:
        local, shape = _local(tensor), tuple(tensor.shape)
        if isinstance(tensor, DTensor):
            count = self._shard_count(path, tensor)
        if _is_sharded(tensor):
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


class _Loading:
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
        live = _state_of(name, owner)
        if isinstance(live, Weights) and not isinstance(saved, Weights):
            raise _differs(name, "no module", "a module")
        if not _has_usual_state(owner, live):
            return self._value(saved, live, name)
        if not _has_usual_state(owner, saved):
            raise Damaged(f"{VALUES} holds no optimizer's state for {name}")
        parameters = dict(enumerate(_parameters(owner)))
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
        _check_names(f"{path}/", there, keys)
        state = Weights(live)
        vars(state).update(vars(live))  # the modules' versions
        for bare, key in keys.items():
            is_weight = isinstance(live[key], torch.Tensor) and not key.endswith("_extra_state")
            if is_weight and _storage(live[key]) not in self._borrowed:
                self._weight(there[bare], live[key], f"{path}/{bare}")
            else:
                state[key] = self._value(there[bare], live[key], f"{path}/{bare}")
        return state

    def _weight(self, saved: Any, live: torch.Tensor, path: str) -> None:
        shape = saved.shape if isinstance(saved, SavedTensor) else "no tensor"
        if shape != tuple(live.shape):
            raise _differs(path, shape, tuple(live.shape))
        if (first := self._weights.setdefault(_identity(live), saved.name)) != saved.name:
            raise _differs(path, "a weight of its own", f"tied to {first}")
        if _identity(self._tensors.get(saved.name, live)) != _identity(live):
            raise _differs(path, f"tied to {saved.name}", "a weight of its own")
        self._vouch(saved, _is_sharded(live))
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
            is_sharded = _is_sharded(like) and (parameter is None or saved.shape == tuple(like.shape))
            dtype = self._vouch(saved, is_sharded)
            if fits and live.dtype == dtype and _storage(live) not in self._taken and not live.is_inference():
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
        self._taken.add(_storage(tensor))
        self.targets[saved.name] = Target(_local(tensor), saved.shape, self._rows(saved, _is_sharded(tensor)))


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


def _state_of(name: str, owner: Any) -> Any:
    state = owner.state_dict()
    if isinstance(owner, nn.Module) and isinstance(state, dict) and all(type(key) is str for key in state):
        weights = Weights(state)
        vars(weights).update(getattr(state, "__dict__", {}))
        return weights
    if _has_usual_state(owner, state):
        # The parameters' names depend on wrappers, and an optimizer that loads none keeps its own.
        groups = [{key: each[key] for key in each if key != "param_names"} for each in state["param_groups"]]
        state = state | {"param_groups": groups}
        for index, parameter in enumerate(_parameters(owner)):
            for key, each in state["state"].get(index, {}).items() if _is_sharded(parameter) else ():
                if type(each) is torch.Tensor and each.ndim:
                    raise cannot_save(
                        f"{name}/state/{index}/{key}",
                        "it is a plain tensor for a sharded parameter, so it cannot be cut anew. "
                        "Use an optimizer that keeps its state in DTensors, such as torch.optim.AdamW.",
                    )
    return state


def _has_usual_state(owner: Any, state: Any) -> bool:
    """Whether this is an optimizer with its state laid out as torch's are."""
    return isinstance(owner, Optimizer) and _is_optimizer_state(state)


def _is_optimizer_state(state: Any) -> bool:
    return type(state) is dict and isinstance(state.get("state"), dict) and "param_groups" in state


def _parameters(owner: Any) -> list[torch.Tensor]:
    groups = owner.param_groups if isinstance(owner, Optimizer) else []
    return [each for group in groups for each in group["params"]]


def _outline(owner: Any) -> dict[str, str]:
    outline = {"the class": type(owner).__name__} if isinstance(owner, Optimizer | LRScheduler) else {}
    if isinstance(owner, Optimizer):
        outline["the size of each group"] = str([len(group["params"]) for group in owner.param_groups])
    return outline | {f"parameter {i}": str(tuple(each.shape)) for i, each in enumerate(_parameters(owner))}


def _check_object(name: str, owner: Any) -> None:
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


def _refuse_inner_optimizers(name: str, owner: Any) -> None:
    """Their state is made as it is loaded, and only their parameters tell how to shard it."""
    pending = [] if isinstance(owner, nn.Module) else [(name, state := owner.state_dict())]
    while pending:
        path, value = pending.pop()
        if _is_optimizer_state(value) and not (value is state and isinstance(owner, Optimizer)):
            raise cannot_save(path, "under FSDP, pass each optimizer itself, by a name of its own.")
        if isinstance(value, dict | list | tuple):
            items = value.items() if isinstance(value, dict) else enumerate(value)
            pending += [(f"{path}/{key}", each) for key, each in items]


def _check_tensor(path: str, tensor: torch.Tensor) -> None:
    if nn.parameter.is_lazy(tensor) or tensor.is_meta:
        raise cannot_save(path, "it has no values yet. Initialize it on a real device first.")
    if tensor.layout != torch.strided or tensor.is_nested:
        raise cannot_save(path, "it is a sparse or nested tensor. Keep a dense one instead.")
    kind = type(local := _local(tensor))
    if kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise cannot_save(path, f"its type is {kind.__name__}. Keep a plain tensor instead.")
    if tensor.dtype not in DTYPES.values():
        raise cannot_save(path, f"checkpoints hold no {tensor.dtype}. Convert it to another dtype.")
    if local.numel() and any(
        size > 1 and not step for size, step in zip(local.shape, local.stride(), strict=True)
    ):
        raise cannot_save(path, "it is an expanded view, which cannot be loaded into. Keep a clone() of it.")


def _check_names(prefix: str, there: Iterable[str], here: Iterable[str], known: Iterable[str] = ()) -> None:
    differences = []
    for where, names in (("there", {*there} - {*here}), ("here", {*here} - {*there})):
        if names:
            more = f" and {len(names) - 3} more" if len(names) > 3 else ""
            differences.append(
                f"only {where}: {', '.join(prefix + each for each in sorted(names)[:3])}{more}"
            )
    if differences:
        raise _misfit("; ".join(differences) + (f" (saved were {', '.join(known)})" if known else ""))


def _differs(what: str, there: object, here: object) -> BadInput:
    return _misfit(f"{what} is {there} there and {here} here")


def _misfit(difference: str) -> BadInput:
    return BadInput(
        f"The saved state does not fit these objects: {difference}. "
        "Build them as they were, or choose another run name to start anew."
    )


def _is_sharded(tensor: Any) -> bool:
    return isinstance(tensor, DTensor) and not all(each.is_replicate() for each in tensor.placements)


def _local(tensor: torch.Tensor) -> torch.Tensor:
    return (tensor._local_tensor if isinstance(tensor, DTensor) else tensor).detach()


def _storage(tensor: torch.Tensor) -> int:
    """Not its address, which all empty shards have in common."""
    return _local(tensor).untyped_storage()._cdata


def _identity(tensor: torch.Tensor) -> object:
    """The same for tied weights, although state_dict() gives a new tensor for each."""
    local = _local(tensor)
    return _storage(local), local.storage_offset(), local.stride(), tensor.shape, tensor.dtype


def _flattenable(local: torch.Tensor) -> torch.Tensor:
    """A save views the flattened tensor as bytes. The few that it could not, such as `x[::2]`, are copied."""
    if local.is_conj() or local.is_neg():
        return local.resolve_conj().resolve_neg().contiguous()
    if local.is_contiguous():  # the strides of sizes 0 and 1 may be anything
        return local if local.numel() > 1 else local.as_strided([local.numel()], [1]).view(local.shape)
    steps = [step for size, step in zip(local.shape, local.stride(), strict=True) if size > 1]
    return local if 1 in steps else local.contiguous()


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
