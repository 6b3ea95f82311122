"""The size and cost of a user's model, found without allocating it."""

from functools import cache

import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from forge_ray.config import Model
from forge_ray.errors import BadInput
from forge_ray.models.build import build
from forge_ray.models.custom.source import class_field
from forge_ray.models.llama import Llama


@cache
def counted_parameters(model: Model) -> int:
    return sum(parameter.numel() for parameter in _checked(model).parameters())


@cache
def counted_flops(model: Model, seq_len: int) -> int:
    """By the class's own `flops_per_token(seq_len)`, else three times the matmuls of a forward pass."""
    network = _checked(model)
    if formula := getattr(network, "flops_per_token", None):
        return int(formula(seq_len))
    if isinstance(network, Llama):
        formulas = [getattr(block, "flops_per_token", None) for block in network.blocks]
        if all(formulas):
            return 6 * network.head_weight.numel() + sum(int(each(seq_len)) for each in formulas if each)

    # bf16 is the one type in which grouped matmuls have a meta kernel.
    network.to("meta", torch.bfloat16)
    before = {name: (buffer, buffer._version) for name, buffer in network.named_buffers()}
    counter = FlopCounterMode(
        display=False,
        custom_mapping={torch.ops.aten._grouped_mm: lambda a, b, *_, **__: 2 * a.numel() * b[-1]},
    )
    try:
        with counter, torch.device("meta"):
            logits = network(torch.zeros(1, seq_len, dtype=torch.int64))
    except Exception as error:
        raise BadInput(
            f"{_field(model)}: its forward failed on meta tensors, where FLOPs are counted ({error!r}). "
            "Fix it or, if it needs real values, give the class a method flops_per_token(seq_len)."
        ) from None
    if getattr(logits, "shape", None) != (1, seq_len, model.vocab_size):
        raise BadInput(f"{_field(model)}: forward(tokens) must return logits as [rows, seq_len, vocab_size].")
    for name, buffer in network.named_buffers():
        old, version = before.get(name, (None, None))
        if buffer is not old or buffer._version != version:
            raise BadInput(
                f"{_field(model)}: forward changes the buffer {name}, which no checkpoint would keep."
            )
    return 3 * counter.get_total_flops() // seq_len


def _checked(model: Model) -> nn.Module:
    try:
        network = build(model)
        scalars = [name for name, parameter in network.named_parameters() if parameter.ndim == 0]
    except BadInput:
        raise
    except Exception as error:
        call = f"{model.block}(sizes, layer)" if model.block else f"{model.module}(sizes)"
        raise BadInput(f"{_field(model)}: {call} did not give a torch.nn.Module: {error!r}") from None
    if scalars:
        raise BadInput(f"{_field(model)}: FSDP cannot shard the scalar {scalars[0]}. Give it the shape (1,).")
    return network


def _field(model: Model) -> str:
    return f"model.{class_field(model)}"
