"""Kernels for where torch has no fast one. This file needs no torch, so the memory estimate can ask it."""

MAX_FLASH_HEAD_DIM = 256


def has_flash_attention(device_type: str, is_16_bit: bool, head_dim: int) -> bool:
    return device_type == "cuda" and is_16_bit and head_dim <= MAX_FLASH_HEAD_DIM
