"""The model and how it learns."""

from typing import Literal

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from forge_ray.config.section import Section


class Model(Section):
    """A size left unset comes from `init_from`, else from the preset."""

    preset: str = "tiny"
    init_from: str | None = None
    dim: PositiveInt | None = None
    n_layers: PositiveInt | None = None
    n_heads: PositiveInt | None = None
    n_kv_heads: PositiveInt | None = None
    ffn_dim: PositiveInt | None = None
    vocab_size: PositiveInt | None = None


class Train(Section):
    steps: PositiveInt = 200
    global_batch: PositiveInt = 8
    micro_batch: PositiveInt | None = None  # None: the largest that fits
    dtype: Literal["auto", "bfloat16", "float32"] = "auto"
    compile: bool | None = None  # None: on, except for the tiny preset


class Optimizer(Section):
    name: Literal["adamw", "muon"] = "adamw"
    lr: PositiveFloat = 3e-3
    schedule: Literal["wsd", "cosine", "linear"] = "wsd"
    warmup_steps: NonNegativeInt = 20
    weight_decay: NonNegativeFloat = 0.1


class Eval(Section):
    every_steps: PositiveInt | None = None
