"""Joins the user's Ray cluster, or starts a private one."""

import contextlib
import logging
import os
import re
import sys
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path
from typing import Any

import forge_ray
from forge_ray.errors import BadInput

SUPPORTED_RAY = "2.61"
# Ray starts a process for each CPU that a node offers, so a private cluster may overstate them only so far.
MOST_EXTRA_CPUS = 32
HOST_AND_PORT = re.compile(r"(?:[\w.-]{1,253}|\[[0-9a-f:.]+\]):(\d{1,5})", re.ASCII | re.IGNORECASE)
PACKAGE = Path(forge_ray.__file__).parent


def cluster_is_named() -> bool:
    """`ray job submit` names its cluster in the same variable."""
    return os.environ.get("RAY_ADDRESS", "local") not in ("", "local")


def check_ray_version() -> None:
    if not (installed := version("ray")).startswith(f"{SUPPORTED_RAY}."):
        raise BadInput(
            f"forge-ray needs Ray {SUPPORTED_RAY}, not {installed}: pip install 'ray=={SUPPORTED_RAY}.*'"
        )


def _check_address(address: str) -> None:
    match = HOST_AND_PORT.fullmatch(address)
    if address != "auto" and not (match and 0 < int(match[1]) < 2**16):
        raise BadInput(
            f"RAY_ADDRESS={address} is not the head's HOST:PORT (usually port 6379) or auto. To reach a "
            "cluster through its dashboard at http://, use: ray job submit --working-dir . -- python JOB.py"
        )


def stay_connected() -> None:
    """As a TorchTrainer does: the script goes on using Ray, and sees what its workers print."""
    check_ray_version()
    import ray
    import ray.util.client

    if ray.util.client.ray.is_connected():
        raise BadInput("ElasticTrainer does not work over ray://. Use: ray job submit -- python JOB.py")
    if ray.is_initialized():
        return
    if cluster_is_named():
        _check_address(os.environ["RAY_ADDRESS"])
        _join_named_cluster()
    else:
        ray.init()


@contextlib.contextmanager
def connected(min_cpus: int = 1) -> Iterator[None]:
    """A private cluster listens on loopback only, offers at least `min_cpus`, and is gone at exit."""
    check_ray_version()
    cores = len(os.sched_getaffinity(0))
    if not cluster_is_named():
        if min_cpus > cores + MOST_EXTRA_CPUS:
            raise BadInput(
                f"cluster.min_workers and cluster.cpus_per_worker ask for {min_cpus:,} CPUs, and this "
                f"machine has {cores}. Lower them, or set RAY_ADDRESS to a cluster."
            )
        # Ray reads these when it is imported. The first makes it take loopback as its address.
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
        os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    elif not ("ray" in sys.modules and sys.modules["ray"].is_initialized()):
        _check_address(os.environ["RAY_ADDRESS"])
    import ray

    if ray.is_initialized():
        yield
        return
    # Our own workers' output stays in their logs, and the hub speaks for all of them.
    quiet = {"logging_level": logging.ERROR, "log_to_driver": False}
    if cluster_is_named():
        _join_named_cluster(**quiet)
    else:
        ray.init(address="local", num_cpus=max(min_cpus, cores), include_dashboard=False, **quiet)
    try:
        yield
    finally:
        ray.shutdown()


def _join_named_cluster(**options: Any) -> None:
    import ray

    try:
        ray.init(runtime_env=_with_our_package(), **options)
    except (ConnectionError, ValueError) as error:
        raise BadInput(
            f"No Ray cluster answers at RAY_ADDRESS={os.environ['RAY_ADDRESS']}: {error}"
        ) from None


def _with_our_package() -> dict[str, list[str]] | None:
    """Nodes may have our dependencies but not our package, or another version of it."""
    if "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ and (
        "_ray_pkg_" in str(PACKAGE) or '"py_modules"' in os.environ["RAY_JOB_CONFIG_JSON_ENV_VAR"]
    ):
        return None  # the job brought its own code along
    return {"py_modules": [str(PACKAGE)]}
