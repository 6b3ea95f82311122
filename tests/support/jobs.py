"""A training job in a process of its own, watched through its folder as a user would."""

import contextlib
import json
import subprocess
import sys
from pathlib import Path

from forge_ray import runs
from forge_ray.checkpoint.catalog import checkpoints
from forge_ray.commands.status import status
from forge_ray.metrics.history import events, history
from forge_ray.storage import Folder
from tests.support.servers import CHECKOUT, running, wait_for

FORGE_RAY = [sys.executable, "-m", "forge_ray"]


def forge_ray(*arguments, **options):
    return subprocess.run([*FORGE_RAY, *map(str, arguments)], capture_output=True, text=True, **options)


class RunningJob:
    def __init__(self, process, run, log):
        self.process, self.run, self._log = process, run, log

    @property
    def log(self):
        return self._log.read_text()

    def until(self, condition, what, timeout=150):
        def holds():
            alive = self.process.poll() is None
            value = condition()
            assert value or alive, f"the job ended before {what}"
            return value

        try:
            return wait_for(holds, what, timeout)
        except AssertionError as error:
            raise AssertionError(f"{error}\n{self.log[-6000:]}") from None

    def ends(self, code=0, timeout=240):
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(timeout)
        assert self.process.returncode == code, self.log[-6000:]

    def status(self):
        return status(self.run) if runs.submissions(self.run) else {"step": 0, "workers": []}

    def training_on(self, count, without=(), steps=5):
        """The workers, once `count` of them, none with a pid in `without`, have made some steps together."""
        seen = {}

        def settled():
            now = self.status()
            pids = tuple(worker["pid"] for worker in now["workers"])
            if len(pids) != count or set(pids) & set(without):
                return None
            seen[pids] = min(seen.get(pids, now["step"]), now["step"])
            return now["step"] >= seen[pids] + steps and now["workers"]

        return self.until(settled, f"{count} workers train")

    def events(self, *kinds):
        return [event for event in events(self.run) if event["kind"] in kinds]

    def losses(self):
        rows = list(history(self.run, every_step=True))
        losses = {row["step"]: row.get("train/loss") for row in rows}
        assert len(losses) == len(rows), "a step is in the kept history twice"
        return losses

    def saved_steps(self):
        return [entry.step for entry in checkpoints(self.run)]

    def state(self):
        return runs.latest_submission(self.run).state()


@contextlib.contextmanager
def start_job(storage, *settings, env=None, name="run", command=(*FORGE_RAY, "train")):
    """MLflow is off unless asked for: it costs seconds to import."""
    storage = Path(storage)
    storage.mkdir(exist_ok=True)
    log = storage / f"{name}-{len(list(storage.glob('*.log')))}.log"
    arguments = [
        *command,
        f"run.storage={storage}",
        f"run.name={name}",
        "metrics.enable_mlflow=false",
        *settings,
    ]
    with running(arguments, log, env=env, cwd=CHECKOUT) as process:
        yield RunningJob(process, Folder(storage / name), log)


def json_lines(text):
    return [json.loads(line) for line in text.splitlines()]
