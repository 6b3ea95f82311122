"""Joins the user's Ray cluster, or starts a private one."""

import contextlib
import logging
import os
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path

import forge_ray
from forge_ray.errors import BadInput

SUPPORTED_RAY = "2.61"
PACKAGE = Path(forge_ray.__file__).parent


def cluster_is_named() -> bool:
    """`ray job submit` names its cluster in the same variable."""
    return os.environ.get("RAY_ADDRESS", "local") not in ("", "local")


def check_ray_version() -> None:
    if not (installed := version("ray")).startswith(f"{SUPPORTED_RAY}."):
        raise BadInput(
            f"forge-ray needs Ray {SUPPORTED_RAY}, not {installed}: pip install 'ray=={SUPPORTED_RAY}.*'"
        )


@contextlib.contextmanager
def connected(min_cpus: int = 1) -> Iterator[None]:
    """A private cluster listens on loopback only, offers at least `min_cpus`, and is gone at exit."""
    check_ray_version()
    if not cluster_is_named():
        # Ray reads these when it is imported. The first makes it take loopback as its address.
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
        os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    import ray

    if ray.is_initialized():
        yield
        return
    # Workers' output stays in their own logs; the hub speaks for all of them.
    quiet = {"logging_level": logging.ERROR, "log_to_driver": False}
    if cluster_is_named():
        try:
            ray.init(runtime_env=_with_our_package(), **quiet)
        except ConnectionError as error:
            raise BadInput(
                f"No Ray cluster answers at RAY_ADDRESS={os.environ['RAY_ADDRESS']}: {error}"
            ) from None
    else:
        cpus = max(min_cpus, len(os.sched_getaffinity(0)))
        ray.init(address="local", num_cpus=cpus, include_dashboard=False, **quiet)
    try:
        yield
    finally:
        ray.shutdown()


def _with_our_package() -> dict[str, list[str]] | None:
    """Nodes may have our dependencies but not our package, or another version of it."""
    if "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ and (
        "_ray_pkg_" in str(PACKAGE) or '"py_modules"' in os.environ["RAY_JOB_CONFIG_JSON_ENV_VAR"]
    ):
        return None  # the job brought its own code along
    return {"py_modules": [str(PACKAGE)]}
