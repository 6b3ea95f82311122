"""What is measured, and where it goes."""

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from forge_ray.config.section import Section


class Metrics(Section):
    log_interval: PositiveInt = 10
    window: PositiveInt = 50
    peak_tflops: PositiveFloat | None = None
    enable_mlflow: bool = True
    mlflow_experiment: str = "forge-ray"
    mlflow_run_name: str | None = None
    enable_wandb: bool = False
    wandb_project: str = "forge-ray"
    wandb_run_name: str | None = None
    wandb_run_id: str | None = None
    enable_tensorboard: bool = False
    tensorboard_dir: str | None = None


class Profiling(Section):
    enable: bool = False
    start_step: PositiveInt = 10
    end_step: PositiveInt = 13
    trace_dir: str | None = None
    ranks: list[NonNegativeInt] = [0]  # noqa: RUF012
