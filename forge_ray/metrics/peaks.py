"""A device's dense matmul peak: from the makers' data sheets, or else measured. Never guessed."""

import re
import time
from functools import cache
from typing import NamedTuple

import torch

# Dense bf16 and fp16 TFLOP/s, for names that hold all of these words. The first match wins.
DATA_SHEETS = {
    "H100 NVL": 835,
    "H200 NVL": 835,
    "H100 PCIE": 756,
    "H100 HBM3": 989,
    "H100 SXM": 989,
    "H100 SXM5": 989,
    "H200": 989,
    "GB200": 2500,
    "B200": 2250,
    "A100": 312,
    "L40S": 362,
    "L4": 121,
    "MI300X": 1307,
}
SECONDS_PER_SIZE = 0.1


class Peak(NamedTuple):
    tflops: float
    source: str


def listed_peak(name: str) -> float | None:
    words = set(re.findall(r"[A-Z0-9]+", name.upper()))
    if "MIG" in words:  # a slice of a card
        return None
    return next((peak for model, peak in DATA_SHEETS.items() if words.issuperset(model.split())), None)


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type.upper()


def device_peak(device: torch.device, dtype: torch.dtype) -> Peak:
    """Measures at most once per process, so call it while the device is otherwise idle."""
    if device.type == "cuda" and device.index is None:
        device = torch.device("cuda", torch.cuda.current_device())
    if dtype in (torch.bfloat16, torch.float16) and (listed := listed_peak(device_name(device))):
        return Peak(listed, "data sheet")
    return Peak(_measured_tflops(device, dtype), "measured")


@cache
def _measured_tflops(device: torch.device, dtype: torch.dtype) -> float:
    on_gpu = device.type == "cuda"
    # One thread's own clock leaves out the time that busy neighbours take from it.
    clock = time.thread_time if not on_gpu and torch.get_num_threads() == 1 else time.perf_counter
    generator = torch.Generator(device).manual_seed(0)  # the run's random state stays untouched
    best = 0.0
    for size in (4096, 8192) if on_gpu else (256, 512, 1024, 2048):
        matrix = torch.rand(size, size, generator=generator, device=device).to(dtype)
        product = torch.mm(matrix, matrix)
        deadline = time.monotonic() + SECONDS_PER_SIZE
        while True:
            started = clock()
            torch.mm(matrix, matrix, out=product)
            if on_gpu:
                torch.cuda.synchronize(device)
            best = max(best, 2 * size**3 / max(clock() - started, 1e-9))
            if time.monotonic() > deadline:
                break
        if 2 * (2 * size) ** 3 / best > SECONDS_PER_SIZE / 2:
            break
    return best / 1e12
