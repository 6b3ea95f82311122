"""MLflow: the server at MLFLOW_TRACKING_URI, Databricks, or an embedded database."""

import os
import re
import shlex
from pathlib import Path
from typing import Any
from urllib.parse import quote

from forge_ray import runs
from forge_ray.errors import BadInput
from forge_ray.metrics.reports import Event
from forge_ray.metrics.trackers.base import DEFAULT_PROJECT, Opened, RunInfo, Tracker
from forge_ray.metrics.trackers.follow import safe_name
from forge_ray.metrics.trackers.newest import NewestEvents

# MLflow's own retries take 20 minutes, and ours lose nothing.
os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "30")
os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")

from mlflow import MlflowClient
from mlflow.entities import Metric, Param, Run, RunTag
from mlflow.exceptions import MlflowException

STATUSES = {"finished": "FINISHED", "failed": "FAILED", "stopped": "KILLED", "interrupted": "KILLED"}
LONGEST_VALUE = 5000


class MLflow(Tracker):
    def __init__(self, run: RunInfo) -> None:
        super().__init__(run)
        self._events = NewestEvents()

    def destination(self) -> str:
        embedded = f"sqlite:///{quote(str(self.run.local_storage))}/mlflow.db"
        return self.choose("server", _anchored(os.environ.get("MLFLOW_TRACKING_URI", ""))) or embedded

    def open(self) -> Opened:
        try:
            return self._open(self.destination())
        except MlflowException as error:
            if error.error_code not in ("UNAUTHENTICATED", "PERMISSION_DENIED"):
                raise
            raise BadInput(
                "MLflow refused the login. Give the driver MLFLOW_TRACKING_TOKEN, DATABRICKS_TOKEN, or "
                "MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD, of an account that may write there."
            ) from None

    def _open(self, uri: str) -> Opened:
        if uri.startswith("sqlite:"):
            self.run.local_storage.mkdir(parents=True, exist_ok=True)
        self._client = MlflowClient(uri)
        experiment = self._experiment(uri)
        found = self._client.search_runs([experiment], f"tags.`forge.id` = '{self.run.id}'", max_results=1)
        run = found[0] if found else self._create(experiment)
        self._id = run.info.run_id
        self._client.update_run(self._id, status="RUNNING")
        self._log_config(run)
        page = f"#/experiments/{experiment}/runs/{self._id}"
        if uri.startswith("http"):
            return Opened(self._id, f"{uri.rstrip('/')}/{page}")
        if uri.startswith("databricks"):
            host = os.environ.get("DATABRICKS_HOST", "").rstrip("/")
            return Opened(self._id, f"{host}/ml/experiments/{experiment}/runs/{self._id}")
        hint = f"to open it, first run: mlflow ui --backend-store-uri {shlex.quote(uri)}"
        return Opened(self._id, f"http://127.0.0.1:5000/{page}", hint)

    def log(self, rows: list[dict[str, Any]]) -> None:
        # A point's time is the journal's, so one that is sent twice is identical, and MLflow keeps one.
        metrics = [
            Metric(name, value, int(row["time"] * 1000), row["step"])
            for row in rows
            for name, value in row.items()
            if name not in ("step", "time")
        ]
        self._client.log_batch(self._id, metrics=metrics, synchronous=True)

    def note(self, events: dict[int, Event]) -> None:
        tags = [RunTag(f"event.{kind}", text) for kind, text in self._events.take(events).items()]
        self._client.log_batch(self._id, tags=tags, synchronous=True)

    def close(self, state: runs.State) -> None:
        self._client.set_tag(self._id, "forge.state", state, synchronous=True)
        if state != "running":
            ending = self.run.submission.ending()  # a later sync must not move the end
            self._client.set_terminated(
                self._id, STATUSES[state], int(ending["time"] * 1000) if ending else None
            )

    def _experiment(self, uri: str) -> str:
        name = self.run.settings.mlflow_experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME")
        name = self.choose("experiment", name or self._name_by_id()) or DEFAULT_PROJECT
        if uri.startswith("databricks") and not name.startswith("/"):
            name = f"/Shared/{name}"
        if experiment := self._client.get_experiment_by_name(name):
            if experiment.lifecycle_stage == "deleted":
                raise BadInput(
                    f"The experiment {name} was deleted. Choose another metrics.mlflow_experiment, or run: "
                    f"mlflow experiments restore --experiment-id {experiment.experiment_id}"
                )
            return experiment.experiment_id
        # An embedded store would put artifacts in the working directory.
        artifacts = (
            (self.run.local_storage / "mlflow-artifacts").as_uri() if uri.startswith("sqlite:") else None
        )
        tags = {"mlflow.experimentKind": "custom_model_development"}
        return self._client.create_experiment(name, artifacts, tags)

    def _name_by_id(self) -> str | None:
        given = os.environ.get("MLFLOW_EXPERIMENT_ID")
        try:
            return self._client.get_experiment(given).name if given else None
        except MlflowException as error:
            if error.error_code not in ("RESOURCE_DOES_NOT_EXIST", "INVALID_PARAMETER_VALUE"):
                raise
            raise BadInput(
                f"There is no experiment {given}. Correct or unset MLFLOW_EXPERIMENT_ID."
            ) from None

    def _create(self, experiment: str) -> Run:
        tags = {"forge.id": self.run.id, "forge.folder": self.run.folder.uri}
        name = self.choose("name", self.run.settings.mlflow_run_name) or self.run.name
        return self._client.create_run(experiment, int(self.run.began * 1000), tags, name)

    def _log_config(self, run: Run) -> None:
        """Parameters cannot change, so a value that a later submission changed becomes a tag."""
        known = run.data.params
        values = dict.fromkeys(self.run.unset_among(known)) | self.run.config
        config = {safe_name(name): str(value)[:LONGEST_VALUE] for name, value in values.items()}
        params = [Param(name, value) for name, value in config.items() if name not in known]
        changed = {
            f"changed.{name}": config[name]
            for name in config
            if known.get(name, config[name]) != config[name]
        }
        for name in run.data.tags:
            if name.startswith("changed.") and name not in changed:
                self._client.delete_tag(self._id, name)
        tags = [RunTag(name, value) for name, value in changed.items()]
        tags.append(RunTag("forge.state", "running"))
        if self.run.parent:
            tags.append(RunTag("forge.parent", self.run.parent))
        self._client.log_batch(self._id, params=params, tags=tags, synchronous=True)


def _anchored(uri: str) -> str:
    """A store at a relative path, spelt so that it is the same store from any working directory."""
    if relative := re.fullmatch(r"sqlite:///([^/].*)", uri):
        return f"sqlite:///{quote(str(Path.cwd()))}/{relative[1]}"
    path = re.sub(r"^file:(?!/)", "", uri)
    is_path = path and ":" not in path and not path.startswith("databricks")
    return Path(path).absolute().as_uri() if is_path else uri
