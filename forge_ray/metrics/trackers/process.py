"""The trackers' own process, a child of the driver.

There their imports and hangs touch nothing else, they can be cut off at a deadline, and they get the
driver's credentials without those ever passing through Ray.
"""

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable

from forge_ray import runs
from forge_ray.config import Metrics
from forge_ray.metrics.trackers.states import enabled, overview, overview_lines

RESTART_SECONDS = 5.0
LAST_WORDS_SECONDS = 1.0


class TrackerProcess:
    def __init__(
        self, submission: runs.Submission, say: Callable[[str], None], settings: Metrics | None = None
    ) -> None:
        self._submission, self._say = submission, say
        self._settings = settings or submission.job().metrics
        self._closing = threading.Event()
        self._starting = threading.Lock()
        self._process = self._spawn() if enabled(self._settings) else None
        threading.Thread(target=self._keep_alive, name="trackers", daemon=True).start()

    def close(self, state: runs.State, timeout: float) -> None:
        """Give the trackers the run's ending and `timeout` seconds, then say where each stands."""
        deadline = time.monotonic() + timeout
        self.end(state)
        self.wait(timeout - min(timeout / 5, LAST_WORDS_SECONDS))
        self.kill()

        def tell() -> None:
            with contextlib.suppress(OSError):
                if self._submission.is_superseded():
                    return
                for line in overview_lines(self._submission.run, overview(self._submission, state), state):
                    self._say(line)

        teller = threading.Thread(target=tell, daemon=True)  # storage may hang too
        teller.start()
        teller.join(max(0.05, deadline - time.monotonic()))

    def end(self, state: runs.State) -> None:
        with self._starting:
            self._closing.set()
            if self._process and self._process.returncode is not None:
                self._process = self._spawn()
        if self._process and self._process.stdin:
            with contextlib.suppress(OSError), self._process.stdin:
                self._process.stdin.write(f"{state}\n")

    def wait(self, timeout: float) -> bool:
        """Whether the trackers are done."""
        try:
            if self._process:
                self._process.wait(max(0, timeout))
        except subprocess.TimeoutExpired:
            return False
        return True

    def kill(self) -> None:
        if self._process:
            _end_group(self._process)

    def _spawn(self) -> subprocess.Popen[str]:
        module = "forge_ray.metrics.trackers.serve"
        arguments = self._submission.run.uri, self._submission.id, self._settings.model_dump_json()
        return subprocess.Popen(
            [sys.executable, "-m", module, *arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,  # the libraries' own messages can hold credentials
            encoding="utf-8",
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            process_group=0,
        )

    def _keep_alive(self) -> None:
        while process := self._process:
            assert process.stdout
            with process.stdout:
                for line in process.stdout:
                    if not self._closing.is_set():
                        self._say(line.rstrip("\n"))
            _end_group(process)
            self._closing.wait(RESTART_SECONDS)
            with self._starting:
                if self._closing.is_set():
                    return
                self._process = self._spawn()


def _end_group(process: subprocess.Popen[str]) -> None:
    """With the W&B client's service, which would go on retrying."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
