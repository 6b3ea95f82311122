"""The built-in block and network."""

from forge_ray.models.llama import Block, Llama

__all__ = ["Block", "Llama"]
