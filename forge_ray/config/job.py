"""The whole job, and the sections that say where and how safely it runs."""

from typing import Annotated, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, field_validator, model_validator

from forge_ray.config.data import Data
from forge_ray.config.monitoring import Metrics, Profiling
from forge_ray.config.section import Section
from forge_ray.config.training import Eval, Model, Optimizer, Train


class Run(Section):
    name: str = "tiny"
    storage: str = "~/forge-runs"
    seed: Annotated[NonNegativeInt, Field(lt=2**63)] = 0
    fork_from: str | None = None

    @field_validator("name")
    @classmethod
    def _is_one_folder(cls, name: str) -> str:
        if name.strip(". ") == "" or "/" in name or not name.isprintable() or len(name.encode()) > 200:
            raise ValueError(
                "must be one folder name of 1 to 200 bytes, with no slash or invisible character"
            )
        return name


class Cluster(Section):
    min_workers: PositiveInt = 1
    max_workers: PositiveInt | None = None  # None: as many as there is room for
    cpus_per_worker: PositiveFloat = 1
    wait_seconds: PositiveFloat = 1800  # for min_workers, before the job gives up
    exclude: list[str] = []  # noqa: RUF012 - host names, addresses, node ids or GPU UUIDs
    check_gpus: bool = True  # before the first step on more than one

    @model_validator(mode="after")
    def _is_a_range(self) -> Self:
        if self.max_workers is not None and self.max_workers < self.min_workers:
            raise ValueError(
                f"min_workers ({self.min_workers}) is above max_workers ({self.max_workers}); change one"
            )
        return self


class Checkpoint(Section):
    every_steps: PositiveInt | None = None
    every_seconds: PositiveFloat = 600
    keep: PositiveInt = 3
    keep_every: PositiveInt | None = None
    snapshots: bool = True
    overlap: bool | None = None  # copy to host memory beside the next step; None: on GPUs


class Job(Section):
    run: Run = Run()
    model: Model = Model()
    data: Data = Data()
    train: Train = Train()
    optimizer: Optimizer = Optimizer()
    eval: Eval = Eval()
    cluster: Cluster = Cluster()
    checkpoint: Checkpoint = Checkpoint()
    metrics: Metrics = Metrics()
    profiling: Profiling = Profiling()

    @property
    def most_workers(self) -> int:
        """A worker beyond the global batch would have no sample."""
        useful = max(self.cluster.min_workers, self.train.global_batch * self.train.context_parallel)
        return min(self.cluster.max_workers or useful, useful)

    @property
    def run_uri(self) -> str:
        return f"{self.run.storage.rstrip('/')}/{self.run.name}"
