"""The model args, which a class of your own receives as `sizes`."""

from forge_ray.models.args import ModelArgs as Sizes
from forge_ray.models.args import model_args as sizes_of

__all__ = ["Sizes", "sizes_of"]
