"""A job's settings. Python, TOML and key=value set the same fields."""

from forge_ray.config.data import Data
from forge_ray.config.job import Checkpoint, Cluster, Job, Run
from forge_ray.config.monitoring import Metrics, Profiling
from forge_ray.config.training import Eval, Model, Optimizer, Train

__all__ = [
    "Checkpoint",
    "Cluster",
    "Data",
    "Eval",
    "Job",
    "Metrics",
    "Model",
    "Optimizer",
    "Profiling",
    "Run",
    "Train",
]
