"""All that a rank reads from its device, on the reporting thread: its memory, and NVML's counters."""

import contextlib
from collections.abc import Callable
from functools import cache
from typing import Any

import pynvml
import torch

from forge_ray.profiling.memory import GIB, DeviceMemoryMonitor

# Hardware slowdown, thermal limits and the power brake. The power cap (0x4) is normal under full load.
THROTTLE_REASONS = 0x8 | 0x20 | 0x40 | 0x80
MILLIJOULES_PER_KWH = 3.6e9


def device_sampler(device: torch.device) -> Callable[[], dict[str, float]]:
    memory = DeviceMemoryMonitor(device)
    if device.type != "cuda":
        return memory.read
    uuid = str(torch.cuda.get_device_properties(device).uuid)
    return lambda: memory.read() | card(uuid).read()


class Card:
    """A GPU's own counters. One that the card does not support is absent.

    It is found by UUID, because NVML's indices ignore CUDA_VISIBLE_DEVICES.
    """

    def __init__(self, uuid: str) -> None:
        self._counters: dict[str, Callable[[], float]] = {}
        self._first_energy: float | None = None
        with contextlib.suppress(pynvml.NVMLError):
            pynvml.nvmlInit()
            own, board = _handles(uuid)
            self._counters = {
                "gpu/used_gb": lambda: pynvml.nvmlDeviceGetMemoryInfo(own).used / GIB,
                "gpu/utilization": lambda: pynvml.nvmlDeviceGetUtilizationRates(own).gpu / 100,
                "gpu/power_w": lambda: pynvml.nvmlDeviceGetPowerUsage(board) / 1000,
                "gpu/temperature_c": lambda: pynvml.nvmlDeviceGetTemperatureV(
                    board, pynvml.NVML_TEMPERATURE_GPU
                ),
                "gpu/throttled": lambda: bool(
                    pynvml.nvmlDeviceGetCurrentClocksEventReasons(board) & THROTTLE_REASONS
                ),
                "gpu/energy_kwh": lambda: self._energy_used(board),
            }

    def read(self) -> dict[str, float]:
        readings = {}
        for name, counter in list(self._counters.items()):
            try:
                readings[name] = float(counter())
            except pynvml.NVMLError as error:
                if error.value in (pynvml.NVML_ERROR_NOT_SUPPORTED, pynvml.NVML_ERROR_FUNCTION_NOT_FOUND):
                    self._counters.pop(name, None)
        return readings

    def _energy_used(self, board: Any) -> float:
        energy = pynvml.nvmlDeviceGetTotalEnergyConsumption(board)
        if self._first_energy is None:
            self._first_energy = energy
        return (energy - self._first_energy) / MILLIJOULES_PER_KWH


@cache
def card(uuid: str) -> Card:
    """One per process, so that its energy count runs on through regroups."""
    return Card(uuid)


def _handles(uuid: str) -> tuple[Any, Any]:
    """The device, and the board that it is or, under MIG, is a slice of."""
    try:
        handle = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}")
    except pynvml.NVMLError:
        handle = pynvml.nvmlDeviceGetHandleByUUID(f"MIG-{uuid}")
        return handle, pynvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle(handle)
    return handle, handle
