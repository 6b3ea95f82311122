"""Weights & Biases: online with a key, otherwise offline."""

import os
from typing import Any

import requests.utils

from forge_ray import runs
from forge_ray.metrics.reports import Event
from forge_ray.metrics.trackers.base import Opened, Tracker
from forge_ray.metrics.trackers.states import sync_command

os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
os.environ.setdefault("WANDB_INIT_TIMEOUT", "30")

import wandb

EXIT_CODES = {"finished": 0, "running": 0, "failed": 1, "stopped": 255, "interrupted": 255}
# Left on, these record the command line, the environment and the packages of a process that does not train.
QUIET: dict[str, Any] = {
    "console": "off",
    "silent": True,
    "save_code": False,
    "disable_git": True,
    "x_disable_stats": True,
    "x_disable_meta": True,
    "x_disable_machine_info": True,
    "x_save_requirements": False,
}


class WeightsAndBiases(Tracker):
    _wandb: Any

    def destination(self) -> str:
        server = os.environ.get("WANDB_BASE_URL", "https://api.wandb.ai")
        has_key = (
            os.environ.get("WANDB_API_KEY")
            or os.environ.get("WANDB_IDENTITY_TOKEN_FILE")
            or requests.utils.get_netrc_auth(server)
        )
        is_allowed = os.environ.get("WANDB_MODE", "online") == "online"
        return server if has_key and is_allowed else "offline"

    def open(self) -> Opened:
        wandb.teardown(exit_code=1)  # after a failure, the client's service still holds the run's id
        settings, destination = self.run.settings, self.destination()
        is_offline = destination == "offline"
        folder = self.run.local_storage / self.run.name
        folder.mkdir(parents=True, exist_ok=True)
        self._wandb = wandb.init(
            project=settings.wandb_project,
            name=settings.wandb_run_name or self.run.name,
            id=settings.wandb_run_id or self.run.id,
            resume=None if is_offline else "allow",
            mode="offline" if is_offline else "online",
            dir=folder,
            reinit="create_new",
            # The page's Stop button would interrupt this process, not the run.
            settings=wandb.Settings(stop_fn=lambda: None, **QUIET),
        )
        parent = {"parent": self.run.parent} if self.run.parent else {}
        self._wandb.config.update(self.run.config | parent, allow_val_change=True)
        self._wandb.summary["state"] = "running"
        if is_offline:
            hint = (
                "to log live, set WANDB_API_KEY for the driver (on a cluster: in the head's environment); "
                f"to upload, set it and run: {sync_command(self.run.folder)}"
            )
            return Opened(f"offline {self._wandb.id}", f"recorded offline in {folder / 'wandb'}", hint)
        # The client sends in the background, so only the server knows what has arrived.
        return Opened(self._wandb.url, self._wandb.url, last_step=self._wandb.step - 1)

    def log(self, rows: list[dict[str, Any]]) -> None:
        for row in rows:
            metrics = {name: value for name, value in row.items() if name not in ("step", "time")}
            metrics |= {"train/step": row["step"], "_timestamp": row["time"]}
            self._wandb.log(metrics, step=row["step"], commit=True)

    def note(self, events: dict[int, Event]) -> None:
        self._wandb.summary.update(
            {
                f"event/{number:05d}": f"{event['kind']}: {event['message']}"
                for number, event in events.items()
            }
        )

    def close(self, state: runs.State) -> None:
        self._wandb.summary["state"] = state
        self._wandb.finish(exit_code=EXIT_CODES[state])
