"""A network without its weights, and first weights that no sharding can change."""

import contextlib
import math
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor, nn

from forge_ray.config import Model
from forge_ray.models.args import ModelArgs, model_args
from forge_ray.models.custom.loader import load_class
from forge_ray.models.layers import INIT_STD
from forge_ray.models.llama import Llama

# Rows are drawn in runs of about this many values, each with its own seed, so a rank draws only its own.
VALUES_PER_DRAW = 2**18

# By parameter name: some of its rows, and the tensor that receives them.
Targets = Mapping[str, tuple[range, Tensor]]


def build(model: Model, seed: int = 0) -> nn.Module:
    """Parameters are on the meta device. A user's buffers are real, since no checkpoint holds them."""
    args = model_args(model)
    if model.module:
        with _meta_parameters():
            return _construct_custom(model, seed, args)
    if model.block:
        with _meta_parameters():
            blocks = [_construct_custom(model, seed, args, layer) for layer in range(args.n_layers)]
        with torch.device("meta"):
            return Llama(args, lambda _, layer: blocks[layer])
    with torch.device("meta"):
        return Llama(args)


def blocks_of(network: nn.Module) -> list[nn.Module]:
    """What is sharded, compiled and recomputed as a unit: the members of the outermost module lists."""
    found: list[nn.Module] = []
    for child in network.children():
        if isinstance(child, nn.ModuleList):
            found += [each for each in child if type(each).forward is not nn.Module.forward]
        else:
            found += blocks_of(child)
    return list(dict.fromkeys(found))


def materialize(network: nn.Module, device: torch.device, dtype: torch.dtype = torch.float32) -> None:
    """Give parameters unset memory on the device. Unlike `to_empty`, this keeps buffers and tied weights."""
    made: dict[Tensor, nn.Parameter] = {}
    for module in network.modules():
        for name, old in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            if old not in made:
                made[old] = nn.Parameter(torch.empty_like(old, device=device, dtype=dtype), old.requires_grad)
            setattr(module, name, made[old])
    network.to(device)  # FSDP also takes this as the sign to adopt and pad the new parameters


def fill_initial(model: Model, seed: int, targets: Targets) -> None:
    args, left = model_args(model), dict(targets)

    def take(prefix: str, constructed: nn.Module) -> None:
        for name, whole in constructed.named_parameters(prefix):
            rows, target = left.pop(name)
            target.copy_(whole.detach()[rows.start : rows.stop])

    if model.module:
        take("", _construct_custom(model, seed, args))
    elif model.block:
        for layer in range(args.n_layers):
            take(f"blocks.{layer}", _construct_custom(model, seed, args, layer))
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(partial(_draw, args, seed), left, left.values()))


def _draw(args: ModelArgs, seed: int, name: str, wanted: tuple[range, Tensor]) -> None:
    rows, target = wanted
    if target.ndim == 1:
        target.fill_(1)
        return
    # What adds to the residual stream starts smaller, so the stream's scale does not grow with depth.
    adds_to_stream = name.endswith((".out.weight", ".down.weight"))
    std = INIT_STD / math.sqrt(2 * args.n_layers) if adds_to_stream else INIT_STD
    each = max(1, VALUES_PER_DRAW // target.shape[1])
    for first in range(rows.start // each * each, rows.stop, each):
        start, stop = max(first, rows.start), min(first + each, rows.stop)
        generator = np.random.default_rng(_seed_for(seed, name, first))
        values = generator.standard_normal((stop - first, target.shape[1]), dtype=np.float32)
        target[start - rows.start : stop - rows.start] = torch.from_numpy(values[start - first :] * std)


def _seed_for(*key: object) -> int:
    return xxhash.xxh3_64_intdigest(repr(key).encode())


def _construct_custom(model: Model, seed: int, args: ModelArgs, *layer: int) -> nn.Module:
    constructor = load_class(model)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(_seed_for(seed, *layer))
        return constructor(args, *layer)


@contextlib.contextmanager
def _meta_parameters() -> Iterator[None]:
    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
        return parameter if parameter.is_meta else nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    with nn.modules.module.register_module_parameter_registration_hook(to_meta):
        yield
