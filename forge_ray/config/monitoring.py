"""What is measured, and where it goes."""

from typing import Annotated, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from forge_ray.config.section import Section

ClassPath = Annotated[str, Field(pattern=r"^\w+(\.\w+)*:\w+$")]


class Metrics(Section):
    log_interval: PositiveInt = 10
    window: PositiveInt = 50
    peak_tflops: PositiveFloat | None = None
    enable_mlflow: bool = True
    mlflow_experiment: str | None = None
    mlflow_run_name: str | None = None
    enable_wandb: bool = False
    wandb_project: Annotated[str, Field(pattern=r"^[^/\\#?%:]{1,128}$")] | None = None
    wandb_run_name: str | None = None
    wandb_run_id: Annotated[str, Field(pattern=r"^[\w.\-]{1,64}$")] | None = None
    enable_tensorboard: bool = False
    tensorboard_dir: str | None = None
    trackers: list[ClassPath] = []  # noqa: RUF012 - your own, as "module:Class"


class Profiling(Section):
    enable: bool = False
    start_step: PositiveInt = 10
    end_step: PositiveInt = 13
    trace_dir: str | None = None
    ranks: list[NonNegativeInt] = [0]  # noqa: RUF012

    @model_validator(mode="after")
    def _is_a_range(self) -> Self:
        if self.end_step <= self.start_step:
            raise ValueError(
                f"end_step ({self.end_step}) is exclusive, so it must be above start_step ({self.start_step})"
            )
        return self
