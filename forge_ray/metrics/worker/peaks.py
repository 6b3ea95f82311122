"""A device's dense matmul peak: from the makers' data sheets, or else measured. Never guessed."""

import math
import time
from functools import cache
from typing import NamedTuple

import torch

from forge_ray.metrics.data_sheets import listed_peak

SECONDS_PER_SIZE = 0.1


class Peak(NamedTuple):
    tflops: float
    source: str


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type.upper()


def device_peak(device: torch.device, dtype: torch.dtype) -> Peak:
    """Measures at most once per process, so call it while the device is otherwise idle."""
    if device.type == "cuda" and device.index is None:
        device = torch.device("cuda", torch.cuda.current_device())
    if dtype in (torch.bfloat16, torch.float16) and (listed := listed_peak(device_name(device))):
        return Peak(listed, "data sheet")
    # A processor without half precision emulates it, at best at the rate of float32.
    dtypes = {dtype} if device.type == "cuda" else {dtype, torch.float32}
    return Peak(max(_measured_tflops(device, each) for each in dtypes), "measured")


@cache
def _measured_tflops(device: torch.device, dtype: torch.dtype) -> float:
    """The best over sizes and over the operand layouts of a step, which can differ manyfold."""
    on_gpu = device.type == "cuda"
    # One thread's own clock leaves out the time that busy neighbours take from it.
    clock = time.thread_time if not on_gpu and torch.get_num_threads() == 1 else time.perf_counter
    generator = torch.Generator(device).manual_seed(0)  # the run's random state stays untouched
    best = 0.0
    for size in (4096, 8192) if on_gpu else (256, 512, 1024, 2048):
        matrix = torch.rand(size, size, generator=generator, device=device).to(dtype)
        product = torch.mm(matrix, matrix.T)
        quickest = [math.inf] * 3
        deadline = time.monotonic() + SECONDS_PER_SIZE
        while math.inf in quickest or time.monotonic() < deadline:
            for layout, operands in enumerate([(matrix, matrix.T), (matrix, matrix), (matrix.T, matrix)]):
                started = clock()
                torch.mm(*operands, out=product)
                if on_gpu:
                    torch.cuda.synchronize(device)
                quickest[layout] = min(quickest[layout], max(clock() - started, 1e-9))
        best = max(best, 2 * size**3 / min(quickest))
        if 8 * max(quickest) > SECONDS_PER_SIZE / 2:  # the next size has eight times the work
            break
    return best / 1e12
