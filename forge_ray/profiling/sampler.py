"""All that a rank reads from its machine, on the reporting thread: memory, NVML's counters and traffic."""

import contextlib
import time
from collections import deque
from collections.abc import Callable
from functools import cache
from typing import Any

import psutil
import pynvml
import torch

from forge_ray.profiling.memory import GIB, DeviceMemoryMonitor

# Hardware slowdown, thermal limits and the power brake. The power cap (0x4) is normal under full load.
THROTTLE_REASONS = 0x8 | 0x20 | 0x40 | 0x80
MILLIJOULES_PER_KWH = 3.6e9
# Traffic comes in bursts, so its rate is taken over a time that holds a slow step.
TRAFFIC_SECONDS = 60.0
LOOPBACK = ("lo", "lo0")


def device_sampler(device: torch.device) -> Callable[[], dict[str, float]]:
    memory, traffic = DeviceMemoryMonitor(device), HostTraffic()
    if device.type != "cuda":
        return lambda: memory.read() | traffic.read()
    uuid = str(torch.cuda.get_device_properties(device).uuid)
    return lambda: memory.read() | traffic.read() | card(uuid).read()


class HostTraffic:
    """What the host's busiest interface sends, for any process. A sum would count a bond or bridge twice."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._first = _sent_by_interface()
        self._readings = deque([(clock(), self._first)])

    def read(self) -> dict[str, float]:
        now, sent = self._clock(), _sent_by_interface()
        while len(self._readings) > 1 and now - self._readings[1][0] >= TRAFFIC_SECONDS:
            self._readings.popleft()
        then, earlier = self._readings[0]
        self._readings.append((now, sent))
        if not (names := sent.keys() & earlier.keys() & self._first.keys()) or now <= then:
            return {}
        recent, total = (max(sent[name] - start[name] for name in names) for start in (earlier, self._first))
        return {"host/sent_total_gb": total / GIB, "host/sent_gbit_per_sec": 8 * recent / (now - then) / 1e9}


def _sent_by_interface() -> dict[str, int]:
    try:
        counters = psutil.net_io_counters(pernic=True)
    except OSError:  # a sandbox may hide them
        return {}
    return {name: each.bytes_sent for name, each in counters.items() if name not in LOOPBACK}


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
