"""The blocks' matmuls in fp8, through torchao."""

import importlib.util

import torch
from torch import nn

from forge_ray.errors import BadInput

FIRST_FP8_CAPABILITY = (8, 9)


def use_fp8(blocks: list[nn.Module], device: torch.device, seq_len: int) -> None:
    """Weights and their names stay as they are. A CPU emulates the rounding, slowly."""
    if not importlib.util.find_spec("torchao"):
        raise BadInput('train.fp8 needs torchao on every worker. Install forge-ray with its "fp8" extra.')
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    if device.type == "cuda" and torch.cuda.get_device_capability(device) < FIRST_FP8_CAPABILITY:
        raise BadInput(f"train.fp8: {torch.cuda.get_device_name(device)} has no fp8 matmul. Turn it off.")

    def is_aligned(linear: nn.Module, name: str) -> bool:
        return all(size % 16 == 0 for size in linear.get_parameter("weight").shape)

    config = Float8LinearConfig(emulate=device.type == "cpu", pad_inner_dim=seq_len % 16 != 0)
    for block in blocks:
        convert_to_float8_training(block, config=config, module_filter_fn=is_aligned)
