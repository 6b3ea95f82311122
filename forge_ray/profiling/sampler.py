"""All that a rank reads from its device, on the reporting thread."""

from collections.abc import Callable

import torch

from forge_ray.profiling import nvml
from forge_ray.profiling.memory import DeviceMemoryMonitor


def device_sampler(device: torch.device) -> Callable[[], dict[str, float]]:
    memory = DeviceMemoryMonitor(device)
    if device.type != "cuda":
        return memory.read
    uuid = str(torch.cuda.get_device_properties(device).uuid)
    return lambda: memory.read() | nvml.card(uuid).read()
