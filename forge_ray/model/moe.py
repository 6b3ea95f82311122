"""The mixture of experts."""

from forge_ray.models.moe import Experts

__all__ = ["Experts"]
