"""Which of a TorchTrainer's own callbacks and settings apply to workers that outlive their groups."""

import copy
import os
from dataclasses import dataclass
from typing import Any

from ray.train.backend import BackendConfig
from ray.train.v2._internal.callbacks.accelerators import AcceleratorSetupCallback
from ray.train.v2._internal.callbacks.backend_setup import BackendSetupCallback
from ray.train.v2._internal.callbacks.datasets import DatasetsCallback
from ray.train.v2._internal.callbacks.placement_group_callback import PlacementGroupCleanerCallback
from ray.train.v2._internal.callbacks.state_manager import StateManagerCallback
from ray.train.v2._internal.callbacks.working_dir_setup import WorkingDirectorySetupCallback
from ray.train.v2._internal.execution.callback import WorkerGroupCallback
from ray.train.v2._internal.execution.context import TrainRunContext
from ray.train.v2._internal.execution.worker_group import WorkerGroup
from ray.train.v2._internal.util import ObjectRefWrapper

from forge_ray.metrics.secrets import plain_json

share = ObjectRefWrapper


@dataclass
class OwnBackend(BackendConfig):
    """For our own trainer. A TorchConfig would make Ray Train's controller import torch."""

    backend: str


class _NoDatasets(WorkerGroupCallback):
    """Ray would start an actor for each group even so."""

    def before_init_train_context(self, workers: list) -> dict[str, list]:
        return {"dataset_shard_provider": [self] * len(workers)}

    def get_dataset_shard(self, dataset: Any) -> None:
        raise KeyError(f"There is no dataset {dataset.dataset_name!r}. Pass it in the trainer's `datasets`.")


class _StateWithoutCredentials(StateManagerCallback):
    """Ray's state API would show the workers' environment and the config to all who see the dashboard."""

    def __init__(self, datasets: dict, context: TrainRunContext) -> None:
        super().__init__(datasets=datasets)
        environment = dict(context.run_config.worker_runtime_env or {})
        if "env_vars" in environment:
            environment["env_vars"] = dict.fromkeys(environment["env_vars"], "***")
        run_config = copy.copy(context.run_config)
        run_config.worker_runtime_env = plain_json(environment)
        self._shown = copy.copy(context)  # `replace` would draw another run id
        vars(self._shown).update(
            run_config=run_config, train_loop_config=plain_json(context.train_loop_config)
        )

    def after_controller_start(self, train_run_context: TrainRunContext) -> None:
        super().after_controller_start(self._shown)


def adapt(callbacks: list, datasets: dict, context: TrainRunContext, *, is_users: bool) -> list:
    # Workers choose their devices and join their process groups themselves, in a way that can be left.
    dropped: tuple[type, ...] = (
        AcceleratorSetupCallback,
        BackendSetupCallback,
        PlacementGroupCleanerCallback,
        StateManagerCallback,
    )
    dropped += () if datasets else (DatasetsCallback,)
    dropped += () if is_users else (WorkingDirectorySetupCallback,)
    kept = [each for each in callbacks if not isinstance(each, dropped)]
    if any(isinstance(each, StateManagerCallback) for each in callbacks):
        kept.append(_StateWithoutCredentials(datasets, context))
    return kept if datasets else [*kept, _NoDatasets()]


def worker_environment(run_config: Any) -> dict[str, Any]:
    environment = WorkerGroup._get_worker_runtime_env(run_config.worker_runtime_env)
    # Torch warns, with a page of C++ frames, on every rank whose wait a regroup has cut short.
    quiet = {"TORCH_CPP_LOG_LEVEL": os.environ.get("TORCH_CPP_LOG_LEVEL", "ERROR")}
    return {**environment, "env_vars": quiet | environment.get("env_vars", {})}
