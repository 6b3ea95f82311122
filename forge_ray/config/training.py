"""The model and how it learns."""

import inspect
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, field_validator

from forge_ray.config.section import Section

# These may change when a run resumes: they alter its speed, memory or rounding, not its meaning.
OPERATIONAL = frozenset(
    {
        "train.micro_batch",
        "train.compile",
        "train.activation_checkpointing",
        "train.sharding",
        "train.reshard",
        "train.context_parallel",
        "train.rows_follow_speed",
        "eval.every_steps",
        "eval.sequences",
    }
)

Share = Annotated[float, Field(ge=0, le=1)]
ModulePath = Annotated[str, Field(pattern=r"^([\w-]+/)*[\w-]+\.py$")]


class Model(Section):
    """A field left unset comes from `init_from`, else from the preset."""

    preset: str = "tiny"
    init_from: str | None = None
    dim: PositiveInt | None = None
    n_layers: PositiveInt | None = None
    n_heads: PositiveInt | None = None
    n_kv_heads: PositiveInt | None = None
    head_dim: PositiveInt | None = None
    ffn_dim: PositiveInt | None = None  # of one expert, where there are experts
    vocab_size: PositiveInt | None = None
    tie_embeddings: bool | None = None
    qk_norm: bool | None = None
    norm_eps: PositiveFloat | None = None
    rope_theta: PositiveFloat | None = None
    rope_factor: Annotated[float, Field(ge=1)] | None = None  # Llama 3 scaling; 1 is none
    n_experts: NonNegativeInt | None = None  # 0: dense
    top_k: PositiveInt | None = None
    # Your own code: a class, "file.py:Name", "module:Name", or the name of a class in `source`.
    block: str | None = None
    module: str | None = None
    source: str | None = None
    modules: dict[ModulePath, str] | None = None  # the text of the project's files that `source` imports

    def __hash__(self) -> int:
        return hash((self.source, self.block, self.module))  # a table has no hash

    @field_validator("block", "module", mode="before")
    @classmethod
    def _class_as_text(cls, value: Any) -> Any:
        if not isinstance(value, type):
            return value
        # Workers can import a package, but not the job file or its neighbours.
        in_package = getattr(inspect.getmodule(value), "__package__", None)
        # Runs store our own classes under their public name: see forge_ray/model/.
        module = "forge_ray.model.llama" if value.__module__ == "forge_ray.models.llama" else value.__module__
        return f"{module if in_package else inspect.getfile(value)}:{value.__qualname__}"


class Train(Section):
    steps: PositiveInt = 200
    global_batch: PositiveInt = 8
    micro_batch: PositiveInt | None = None  # None: the largest that fits
    dtype: Literal["auto", "bfloat16", "float32"] = "auto"
    compile: bool | None = None  # None: on, except for the tiny preset
    activation_checkpointing: bool | None = None  # None: on where the job does not fit without it
    sharding: Literal["auto", "full", "hybrid"] = "auto"  # see train/layout/
    reshard: bool | None = None  # None: chosen with the layout
    context_parallel: PositiveInt = 1  # the workers in a team, which share each sequence
    rows_follow_speed: bool = True
    fp8: bool = False
    z_loss: NonNegativeFloat = 0.0
    balance_loss: NonNegativeFloat = 0.01
    router_z_loss: NonNegativeFloat = 0.001

    def teams(self, world_size: int) -> int:
        return max(1, world_size // self.context_parallel)

    def rows_per_rank(self, world_size: int) -> int:
        """The largest share of a step's rows that any rank gets."""
        return -(-self.global_batch // self.teams(world_size))


class Optimizer(Section):
    """Left unset, `lr` and `warmup_steps` are fitted to the job: see train/optimizers/schedule.py."""

    name: Literal["adamw", "muon"] = "adamw"
    lr: PositiveFloat = 3e-3
    schedule: Literal["wsd", "cosine", "linear"] = "wsd"
    warmup_steps: NonNegativeInt = 20
    rewarm_from: tuple[PositiveInt, NonNegativeFloat] | None = None  # a step, and the rate that it had
    decay_share: Share = 0.2  # of the steps, for wsd
    final_lr_share: Share = 0.1
    weight_decay: NonNegativeFloat = 0.1
    beta2: Annotated[float, Field(gt=0, lt=1)] = 0.95
    grad_clip: NonNegativeFloat = 1.0  # 0: none


class Eval(Section):
    every_steps: PositiveInt | None = None
    sequences: PositiveInt = 256  # at most, from each dataset
