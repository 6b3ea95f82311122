"""A real `ray start --head` that stands in the checkout."""

import contextlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

from tests.support.servers import CHECKOUT, free_port, is_listening, program, running, wait_for


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@contextlib.contextmanager
def ray_head(folder, *options):
    """Yields a function that runs the `ray` command against it."""
    ports = (free_port(), free_port())
    # A job finds its cluster through a file there, which the next cluster in the same folder would replace.
    own_folder = tempfile.mkdtemp(prefix="", dir=os.environ.get("RAY_TMPDIR"))
    env = os.environ | {
        "RAY_TMPDIR": own_folder,
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": os.urandom(16).hex(),
        "RAY_API_SERVER_ADDRESS": f"http://127.0.0.1:{ports[1]}",
    }

    def ray(*arguments):
        return subprocess.run(
            [program("ray"), *arguments], env=env, cwd=CHECKOUT, capture_output=True, text=True
        )

    head = [program("ray"), "start", "--head", "--block", "--num-cpus=2", f"--port={ports[0]}"]
    with running(
        [*head, *options, f"--dashboard-port={ports[1]}"], folder / "head.log", env=env, cwd=CHECKOUT
    ) as process:
        wait_for(
            lambda: is_listening(ports[1]) and "Ray runtime started" in (folder / "head.log").read_text(),
            "Ray",
        )
        try:
            yield ray
        finally:
            for child in psutil.Process(process.pid).children(recursive=True):
                with contextlib.suppress(psutil.NoSuchProcess):
                    child.kill()
