"""The package as others get it: from a wheel, and on nodes that have only its dependencies."""

import os
import secrets
import shutil
import subprocess
import sys
import sysconfig
import venv

import pytest

from forge_ray.runs import latest_submission
from forge_ray.storage import Folder
from tests.support.servers import CHECKOUT, free_port, running, wait_for

SHORT = ["train.steps=3", "metrics.enable_mlflow=false", "cluster.max_workers=1"]


class Environment:
    """A new virtual environment that borrows our dependencies, so that no download is needed.

    Python reads no .pth file in a borrowed folder, and so misses the editable install.
    """

    def __init__(self, folder):
        venv.create(folder, symlinks=True)
        self.folder = folder
        (packages,) = folder.glob("lib/*/site-packages")
        (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
        self.variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        self.variables["PATH"] = f"{folder}/bin{os.pathsep}{os.environ['PATH']}"

    def run(self, *command, code=0, cwd=None, **variables):
        options = {"env": self.variables | variables, "cwd": cwd or self.folder}
        done = subprocess.run(command, capture_output=True, text=True, **options)
        assert done.returncode == code, done.stdout + done.stderr
        return done


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """A copy, because a build leaves files beside its source."""
    folder = tmp_path_factory.mktemp("project")
    for name in ("forge_ray", "jobs"):
        shutil.copytree(CHECKOUT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(CHECKOUT / name, folder)
    return folder


@pytest.fixture(scope="module")
def installed(project, tmp_path_factory):
    wheels, environment = tmp_path_factory.mktemp("wheels"), Environment(tmp_path_factory.mktemp("installed"))
    pip = ["python", "-m", "pip", "--disable-pip-version-check"]
    offline = ["--no-deps", "--no-index"]
    environment.run(*pip, "wheel", *offline, "--no-build-isolation", "--wheel-dir", wheels, project)
    environment.run(*pip, "install", *offline, "--ignore-installed", *wheels.glob("*.whl"))
    return environment


@pytest.fixture(scope="module")
def bare_cluster(tmp_path_factory):
    """Its environment, and the variables that reach it."""
    nodes = Environment(tmp_path_factory.mktemp("bare"))
    assert "No module named 'forge_ray'" in nodes.run("python", "-c", "import forge_ray", code=1).stderr
    port, dashboard, log = free_port(), free_port(), nodes.folder / "head.log"
    token = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex()}
    # Loopback only, as for a private cluster.
    shared = token | {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
    start = ["python", "-u", "-m", "ray.scripts.scripts", "start", "--head", "--block", "--num-cpus=1"]
    start += [f"--port={port}", f"--dashboard-port={dashboard}", "--object-store-memory=200000000"]
    with running(start, log, env=nodes.variables | shared, cwd=nodes.folder) as head:
        wait_for(lambda: "--block" in log.read_text() or head.poll() is not None, "the head")
        assert head.poll() is None, log.read_text()
        addresses = {
            "RAY_ADDRESS": f"127.0.0.1:{port}",
            "RAY_API_SERVER_ADDRESS": f"http://127.0.0.1:{dashboard}",
        }
        yield nodes, shared | addresses


def state(storage):
    return latest_submission(Folder(storage / "tiny")).state()


def test_the_wheel_holds_every_file_of_the_package(installed, project):
    def files(folder):
        return {path.relative_to(folder) for path in folder.rglob("*.*") if path.suffix != ".pyc"}

    (package,) = installed.folder.glob("lib/*/site-packages/forge_ray")
    assert files(package) == files(project / "forge_ray")


def test_the_wheel_trains_outside_the_checkout(installed, tmp_path):
    installed.run(installed.folder / "bin/forge-ray", "train", f"run.storage={tmp_path}", *SHORT)
    assert state(tmp_path) == "finished"


def test_an_unsupported_ray_is_refused_in_one_line(installed, tmp_path):
    other = tmp_path / "other/ray-2.50.0.dist-info"
    other.mkdir(parents=True)
    (other / "METADATA").write_text("Metadata-Version: 2.1\nName: ray\nVersion: 2.50.0\n")
    train = [installed.folder / "bin/forge-ray", "train", f"run.storage={tmp_path}/runs"]
    (line,) = installed.run(*train, code=2, PYTHONPATH=str(other.parent)).stderr.splitlines()
    assert "not 2.50.0" in line
    assert "pip install" in line
    assert not (tmp_path / "runs/tiny").exists()


def test_a_job_file_brings_the_package_to_a_cluster_without_it(installed, bare_cluster, tmp_path):
    shutil.copy(CHECKOUT / "jobs/tiny.py", tmp_path / "job.py")
    installed.run("python", "job.py", f"run.storage={tmp_path}", *SHORT, cwd=tmp_path, **bare_cluster[1])
    assert state(tmp_path) == "finished"


def test_a_submitted_checkout_runs_on_a_cluster_without_the_package(project, bare_cluster, tmp_path):
    nodes, variables = bare_cluster
    submit = [sys.executable, "-m", "ray.scripts.scripts", "job", "submit", "--working-dir", ".", "--"]
    nodes.run(*submit, "python", "jobs/tiny.py", f"run.storage={tmp_path}", *SHORT, cwd=project, **variables)
    assert state(tmp_path) == "finished"
