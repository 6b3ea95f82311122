"""What a `state_dict()` returns, to and from JSON, with its tensors replaced by their names.

None, bools, floats, strings and small ints stand for themselves. Anything else is a list that begins with
its kind. Only the kinds in this file are ever built, so reading runs no code that the file chooses.
"""

import re
from base64 import b64decode, b64encode
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch

from forge_ray.errors import BadInput

_SEQUENCES = {kind.__name__: kind for kind in (list, tuple, torch.Size)}
_SETS = {kind.__name__: kind for kind in (set, frozenset)}
_MAPPINGS = {kind.__name__: kind for kind in (dict, OrderedDict, Counter)}
_BYTES = {kind.__name__: kind for kind in (bytes, bytearray)}
_FACTORIES = {kind.__name__: kind for kind in (int, float, list, dict, set)}
_TORCH_DTYPES = {str(each): each for each in vars(torch).values() if isinstance(each, torch.dtype)}
_NUMPY_DTYPE = re.compile(r"[<>|][biufcSUmM]\d+(\[\w+\])?")
# The attributes under which DistributedDataParallel and torch.compile keep what they wrap.
_WRAPPERS = ("module", "_orig_mod")


class SavedTensor(NamedTuple):
    name: str
    shape: tuple[int, ...]
    home: str  # cpu, device or sharded


class Weights(OrderedDict[str, Any]):
    """A module's state_dict. Its keys are compared without wrappers, and must all match."""


SaveTensor = Callable[[torch.Tensor, str], SavedTensor]


def cannot_save(path: str, reason: str) -> BadInput:
    return BadInput(f"Cannot save {path}: {reason}")


@lru_cache(maxsize=64)
def unwrapped(keys: tuple[str, ...]) -> tuple[str, ...]:
    """A wrapper has nothing of its own beside what it wraps, so the keys alone tell where one is."""
    paths = [key.split(".") for key in keys]
    children = defaultdict(set)
    for path in paths:
        for depth, part in enumerate(path):
            children[*path[:depth]].add(part)
    return tuple(
        ".".join(
            part
            for depth, part in enumerate(path)
            if part not in _WRAPPERS or len(children[*path[:depth]]) > 1
        )
        for path in paths
    )


def encode(value: Any, path: str, save_tensor: SaveTensor | None) -> Any:
    """`save_tensor` is None in keys and sets, where a tensor counts by an identity that would be lost."""
    kind, name = type(value), type(value).__name__
    if value is None or kind in (bool, float, str):
        return value
    if kind is int:
        return value if value.bit_length() <= 64 else ["int", hex(value)]
    if isinstance(value, torch.Tensor):
        if save_tensor is None:
            raise cannot_save(path, "it has a tensor as a key or in a set. Use names or positions instead.")
        return ["tensor", *save_tensor(value, path)]
    if kind is Weights or (kind is OrderedDict and hasattr(value, "_metadata")):
        named = zip(value.items(), unwrapped(tuple(value)), strict=True)
        return [
            "Weights",
            [[key, encode(each, f"{path}/{bare}", save_tensor)] for (key, each), bare in named],
        ]
    if _MAPPINGS.get(name) is kind:
        return [name, _encode_pairs(value, path, save_tensor)]
    if kind is defaultdict and value.default_factory in _FACTORIES.values():
        return [name, _encode_pairs(value, path, save_tensor), value.default_factory.__name__]
    if _SEQUENCES.get(name) is kind:
        return [name, _encode_items(value, path, save_tensor)]
    if kind is deque:
        return [name, _encode_items(value, path, save_tensor), value.maxlen]
    if _SETS.get(name) is kind:
        return [name, _encode_items(value, path, None)]
    if _BYTES.get(name) is kind:
        return [name, b64encode(value).decode()]
    if kind is complex:
        return [name, value.real, value.imag]
    if kind in (torch.dtype, torch.device):
        return [name, str(value)]
    if kind is np.ndarray or isinstance(value, np.generic):
        array = np.asarray(value)
        if _NUMPY_DTYPE.fullmatch(array.dtype.str):
            shape = array.shape if kind is np.ndarray else None
            return ["numpy", array.dtype.str, shape, b64encode(array.tobytes()).decode()]
        name += f" of {array.dtype}"
    raise cannot_save(
        path,
        f"its type is {name}, and nothing is pickled. Have state_dict() return tensors, NumPy arrays, "
        "numbers, strings and bytes, in plain dicts, lists, tuples and sets.",
    )


def _encode_items(items: Any, path: str, save_tensor: SaveTensor | None) -> list[Any]:
    return [encode(each, f"{path}/{index}", save_tensor) for index, each in enumerate(items)]


def _encode_pairs(mapping: Any, path: str, save_tensor: SaveTensor | None) -> list[Any]:
    return [
        [encode(key, path, None), encode(each, f"{path}/{key}", save_tensor)] for key, each in mapping.items()
    ]


def decode(node: Any) -> Any:
    """Tensors come back as `SavedTensor`. What `encode` cannot have written raises."""
    match node:
        case None | bool() | int() | float() | str():
            return node
        case ["int", str(digits)]:
            return int(digits, 16)
        case ["tensor", str(name), list(shape), "cpu" | "device" | "sharded" as home] if all(
            type(size) is int for size in shape
        ):
            return SavedTensor(name, tuple(shape), home)
        case ["Weights", list(pairs)] if all(type(key) is str for key, _ in pairs):
            return Weights(_decode_pairs(pairs))
        case [str(kind), list(pairs)] if kind in _MAPPINGS:
            return _MAPPINGS[kind](_decode_pairs(pairs))
        case ["defaultdict", list(pairs), str(factory)]:
            return defaultdict(_FACTORIES[factory], _decode_pairs(pairs))
        case [str(kind), list(items)] if kind in _SEQUENCES or kind in _SETS:
            return (_SEQUENCES | _SETS)[kind]([decode(each) for each in items])
        case ["deque", list(items), maxlen]:
            return deque(map(decode, items), maxlen)
        case [str(kind), str(text)] if kind in _BYTES:
            return _BYTES[kind](b64decode(text, validate=True))
        case ["complex", float(real), float(imaginary)]:
            return complex(real, imaginary)
        case ["dtype", str(name)]:
            return _TORCH_DTYPES[name]
        case ["device", str(name)]:
            return torch.device(name)
        case ["numpy", str(dtype), shape, str(text)] if _NUMPY_DTYPE.fullmatch(dtype):
            array = np.frombuffer(b64decode(text, validate=True), dtype).copy()
            return array.reshape(())[()] if shape is None else array.reshape(shape)
    raise ValueError("it holds a value of no known kind")


def _decode_pairs(pairs: list[Any]) -> dict[Any, Any]:
    return {decode(key): decode(each) for key, each in pairs}
