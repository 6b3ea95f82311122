"""Whether the GPUs work: the driver, each card's arithmetic, and the links between them."""

import os
import re
import socket
import tempfile
import time
import warnings
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from forge_ray.elastic.worker.control import Control
from forge_ray.elastic.worker.process_group import ProcessGroup
from forge_ray.errors import ForgeError

FIRST_DRIVER_BY_CUDA = {"12": 525, "13": 580}
LINK_TEST_VALUES = 8 << 20
LINK_TEST_SECONDS = 60


def describe_gpu(index: int) -> dict[str, Any]:
    """The GPU's fields of a `Machine`, or why this torch cannot use it."""
    build = f"torch {torch.__version__}"
    if not torch.version.cuda and not torch.version.hip:
        return {"gpu_problem": f"{build} was built without CUDA. Install a CUDA build."}
    try:
        with warnings.catch_warnings(action="ignore"):
            gpu = torch.cuda.get_device_properties(index)
    except RuntimeError as error:
        major = str(torch.version.cuda).partition(".")[0]
        driver = f" {FIRST_DRIVER_BY_CUDA[major]} or later" if major in FIRST_DRIVER_BY_CUDA else ""
        return {
            "gpu_problem": f"{build} needs NVIDIA's driver{driver}, for CUDA {torch.version.cuda}. Upgrade "
            f"the driver, or install a torch built for an older CUDA. {str(error).splitlines()[0]}"
        }
    built_for = [int(number) for number in re.findall(r"sm_(\d+)", " ".join(torch.cuda.get_arch_list()))]
    if 10 * gpu.major + gpu.minor < min(built_for, default=0):
        return {
            "gpu_problem": f"{build} has no kernels for a {gpu.name}. Install one built for an older CUDA."
        }
    return {
        "gpu_name": gpu.name,
        "gpu_uuid": f"GPU-{gpu.uuid}",
        "gpu_bytes": gpu.total_memory,
        "gpu_generation": gpu.major,
    }


def keep_nccl_log() -> None:
    """Call before NCCL's first use. It names its transport only in its log. A user's own log comes first."""
    if os.environ.get("NCCL_DEBUG", "VERSION").upper() == "VERSION":
        os.environ["NCCL_DEBUG"], os.environ["NCCL_DEBUG_SUBSYS"] = "INFO", "INIT"
        with tempfile.TemporaryFile() as log:  # it has no name, so it goes with the process
            os.environ.setdefault("NCCL_DEBUG_FILE", f"/proc/self/fd/{os.dup(log.fileno())}")


def check_gpus(group: ProcessGroup, control: Control, device: torch.device) -> str:
    """Collective, and connects the group. Returns what was found, or raises with the GPUs that failed."""
    gpu = torch.cuda.get_device_properties(device)
    name = f"{gpu.name} GPU-{gpu.uuid} on {socket.gethostname()}"

    def refuse_any(problem: str | None, advice: str) -> None:
        # A rank that has died never posts, so a fault is not taken for a failed check.
        if problems := [each for each in control.gather(problem and f"{name}: {problem}.") if each]:
            lines = [
                "The GPU check failed.",
                *problems[:8],
                f"{advice} cluster.check_gpus=false skips the check.",
            ]
            raise ForgeError("\n  ".join(lines))

    refuse_any(_matmul_problem(device), "Leave a broken card out with cluster.exclude.")
    problem, seconds = None, 0.0
    try:
        group.connect()
        seconds = min(_timed_all_reduce(device) for _ in range(3))
    except (ConnectionError, ArithmeticError, dist.DistError) as error:
        problem = " ".join(str(error).split()).rstrip(".")
    refuse_any(
        problem,
        "Workers must reach each other on all TCP ports. NCCL_SOCKET_IFNAME chooses the network, and "
        "NCCL_P2P_DISABLE=1 avoids a broken PCIe path.",
    )
    count = dist.get_world_size()
    gbit = 32 * LINK_TEST_VALUES * 2 * (count - 1) / count / seconds / 1e9  # what each rank sends
    transports = sorted({each for found in control.gather(_transports()) for each in found})
    return (
        f"GPU check passed on {count} x {' and '.join(control.gather(gpu.name))}: a matmul and an all-reduce "
        f"are right, at {gbit:,.1f} Gbit/s"
        + (f" over NCCL's {', '.join(transports)}." if transports else ".")
    )


def _matmul_problem(device: torch.device) -> str | None:
    """Sums of so few small integers are exact in any dtype."""
    left, right = torch.randint(-1, 2, (2, 1024, 256), generator=torch.Generator().manual_seed(0)).float()
    dtype = torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float32
    product = left.to(device, dtype) @ right.to(device, dtype).T
    return None if torch.equal(product.cpu().float(), left @ right.T) else "a matmul gave a wrong answer"


def _timed_all_reduce(device: torch.device) -> float:
    rank, count = dist.get_rank(), dist.get_world_size()
    pattern = torch.arange(LINK_TEST_VALUES, dtype=torch.int32) % 251
    values = (pattern + rank).to(device)
    start, done = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    dist.all_reduce(values.new_zeros(1))  # so that no rank times its wait for a late one
    start.record()
    dist.all_reduce(values)
    done.record()
    deadline = time.monotonic() + LINK_TEST_SECONDS
    while not done.query():
        if time.monotonic() > deadline:
            raise ConnectionError(f"an all-reduce did not end within {LINK_TEST_SECONDS} s")
        time.sleep(0.005)
    if not torch.equal(values.cpu(), count * pattern + sum(range(count))):
        raise ArithmeticError("an all-reduce gave a wrong answer")
    return start.elapsed_time(done) / 1000


def _transports() -> list[str]:
    """Such as P2P for NVLink or PCIe, SHM through host memory, NET/Socket for TCP and NET/IB for RDMA."""
    log = Path(os.environ.get("NCCL_DEBUG_FILE", ""))
    return (
        sorted(set(re.findall(r" via (NET/\w+|P2P|SHM)", log.read_text(errors="replace"))))
        if log.is_file()
        else []
    )
