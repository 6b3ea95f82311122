"""Hugging Face's safetensors files, in and out. Neither direction holds the whole model."""

import math
from collections.abc import Callable, Mapping
from pathlib import Path

import orjson
import torch
from safetensors import safe_open
from safetensors.torch import save_file

from forge_ray.models.args import ModelArgs
from forge_ray.models.families import HFTensor, hf_tensors
from forge_ray.models.hf.check import check_tensors
from forge_ray.models.hf.files import INDEX_FILE, SINGLE_FILE, fetch, stored_tensors, weight_names

FILE_BYTES = 2 * 2**30

# Gives values to empty parameters, by name.
Fill = Callable[[dict[str, torch.Tensor]], None]


def load_rows(origin: str, args: ModelArgs, targets: Mapping[str, tuple[range, torch.Tensor]]) -> None:
    """Fill each target with those rows of the parameter of its name. No other rows are read."""
    paths = {file: fetch(origin, file) for file in weight_names(origin)}
    stored = stored_tensors(origin)
    check_tensors(origin, args, stored)
    for name, parts in hf_tensors(args).items():
        rows, target = targets[name]
        offset = 0
        for part in parts:
            start, stop = max(rows.start, offset), min(rows.stop, offset + part.shape[0])
            if start < stop:
                with safe_open(paths[stored[part.name].file], "pt") as file:
                    values = file.get_slice(part.name)[start - offset : stop - offset]
                target[start - rows.start : stop - rows.start].copy_(values)
            offset += part.shape[0]


def save(folder: Path, table: dict[str, list[HFTensor]], fill: Fill, dtype: torch.dtype) -> None:
    """Write the table's parameters, one file's worth in memory at a time."""
    groups: list[dict[str, list[HFTensor]]] = [{}]
    total = in_group = 0
    for name, parts in table.items():
        size = sum(math.prod(part.shape) for part in parts) * dtype.itemsize
        if in_group and in_group + size > FILE_BYTES:
            groups.append({})
            in_group = 0
        groups[-1][name] = parts
        in_group += size
        total += size

    weight_map: dict[str, str] = {}
    for number, group in enumerate(groups, 1):
        file = SINGLE_FILE if len(groups) == 1 else f"model-{number:05d}-of-{len(groups):05d}.safetensors"
        weight_map |= dict.fromkeys(_save_file(folder / file, group, fill, dtype), file)
    if len(groups) > 1:
        index = {"metadata": {"total_size": total}, "weight_map": weight_map}
        (folder / INDEX_FILE).write_bytes(orjson.dumps(index, option=orjson.OPT_INDENT_2))


def _save_file(path: Path, group: dict[str, list[HFTensor]], fill: Fill, dtype: torch.dtype) -> list[str]:
    parameters: dict[str, torch.Tensor] = {}
    tensors: dict[str, torch.Tensor] = {}
    for name, parts in group.items():
        rows = [part.shape[0] for part in parts]
        parameters[name] = whole = torch.empty(sum(rows), *parts[0].shape[1:], dtype=dtype)
        tensors |= {part.name: piece for part, piece in zip(parts, whole.split(rows), strict=True)}
    fill(parameters)
    save_file(tensors, path, metadata={"format": "pt"})
    return list(tensors)
