"""Weights & Biases: online with a key, unless the client's own settings say offline."""

import os
from typing import Any

from forge_ray import runs
from forge_ray.errors import BadInput
from forge_ray.metrics.reports import Event
from forge_ray.metrics.trackers.base import DEFAULT_PROJECT, Opened, RunInfo, Tracker
from forge_ray.metrics.trackers.newest import NewestEvents
from forge_ray.metrics.trackers.states import sync_command

os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
os.environ.setdefault("WANDB_INIT_TIMEOUT", "30")

import wandb
from wandb.sdk.lib.wbauth import read_netrc_auth

LOCAL_MODES = ("offline", "dryrun", "disabled")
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

    def __init__(self, run: RunInfo) -> None:
        super().__init__(run)
        self._events = NewestEvents()

    def destination(self) -> str:
        client = wandb.setup().settings  # from its settings files and environment variables
        logged_in_to = client.base_url if client.base_url != wandb.Settings().base_url else None
        if server := self.choose("server", os.environ.get("WANDB_BASE_URL"), logged_in_to):
            os.environ["WANDB_BASE_URL"] = server
        server = server or client.base_url
        if client.mode in LOCAL_MODES:
            return "disabled" if client.mode == "disabled" else "offline"
        has_key = client.api_key or client.identity_token_file or read_netrc_auth(host=server)
        return server if has_key else "offline"

    def open(self) -> Opened:
        destination = self.destination()
        wandb.teardown(exit_code=1)  # after a failure, the client's service still holds the run's id
        mode = destination if destination in ("offline", "disabled") else "online"
        self._wandb = self._init(mode)
        parent = {"parent": self.run.parent} if self.run.parent else {}
        unset = dict.fromkeys(self.run.unset_among(self._wandb.config.keys()))
        self._wandb.config.update(unset | self.run.config | parent, allow_val_change=True)
        self._wandb.summary["state"] = "running"
        if mode == "online":
            self.choose("entity", self._wandb.entity)
            # The client sends in the background, so only the server knows what has arrived.
            return Opened(self._wandb.url, self._wandb.url, last_step=self._wandb.step - 1)
        if wandb.setup().settings.mode in LOCAL_MODES:
            hint = f"as `wandb {mode}` or WANDB_MODE asks; to upload, undo that and run: "
        else:
            hint = (
                "to log live, set WANDB_API_KEY for the driver (on a cluster: in the head's environment); "
                "to upload, set it and run: "
            )
        folder = self._wandb.settings.wandb_dir
        link = f"recorded offline in {folder}" if mode == "offline" else "switched off"
        return Opened(f"{mode} {self._wandb.id}", link, hint + sync_command(self.run.folder))

    def _init(self, mode: Any) -> Any:
        ours, client = self.run.settings, wandb.setup().settings
        run_id = self.choose("id", ours.wandb_run_id, client.run_id) or self.run.id
        folder = self.run.local_storage / self.run.name
        folder.mkdir(parents=True, exist_ok=True)
        try:
            return wandb.init(
                entity=self.choose("entity", client.entity),
                project=self.choose("project", ours.wandb_project, client.project) or DEFAULT_PROJECT,
                name=self.choose("name", ours.wandb_run_name, client.run_name) or self.run.name,
                id=run_id,
                resume="allow" if mode == "online" else None,
                mode=mode,
                dir=os.environ.get("WANDB_DIR") or folder,
                reinit="create_new",
                # The page's Stop button would interrupt this process, not the run.
                settings=wandb.Settings(stop_fn=lambda: None, **QUIET),
            )
        except wandb.Error as error:
            if "previously created and deleted" in str(error):
                raise BadInput(
                    f"The run {run_id} was deleted, and W&B never uses an id again. Give "
                    "metrics.wandb_run_id=NEW_ID to the job or to `forge-ray sync`."
                ) from None
            if isinstance(error, wandb.errors.AuthenticationError) or "not logged in" in str(error):
                raise BadInput("W&B refused the key. Correct WANDB_API_KEY, or run `wandb login`.") from None
            raise

    def log(self, rows: list[dict[str, Any]]) -> None:
        for row in rows:
            metrics = {name: value for name, value in row.items() if name not in ("step", "time")}
            if row["step"] < self._wandb.step:  # W&B cannot add to a step that it has
                self._wandb.summary.update(metrics)
                continue
            metrics |= {"train/step": row["step"], "_timestamp": row["time"]}
            self._wandb.log(metrics, step=row["step"], commit=True)

    def note(self, events: dict[int, Event]) -> None:
        self._wandb.summary.update(
            {f"event/{kind}": text for kind, text in self._events.take(events).items()}
        )

    def close(self, state: runs.State) -> None:
        self._wandb.summary["state"] = state
        self._wandb.finish(exit_code=EXIT_CODES[state])
