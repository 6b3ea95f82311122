"""The pieces of a block."""

from forge_ray.models.layers import (
    INIT_STD,
    Attention,
    FeedForward,
    Positions,
    Projection,
    rotary_table,
    rotate,
    swiglu,
)

__all__ = [
    "INIT_STD",
    "Attention",
    "FeedForward",
    "Positions",
    "Projection",
    "rotary_table",
    "rotate",
    "swiglu",
]
