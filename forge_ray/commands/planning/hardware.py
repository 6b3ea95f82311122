"""The cluster that a dry run plans for."""

import re
from dataclasses import dataclass
from typing import NamedTuple

from forge_ray.errors import BadInput
from forge_ray.metrics.data_sheets import listed_peak
from forge_ray.train.layout import ASSUMED_GBIT, ASSUMED_MFU, WorkerSpec, workers_like
from forge_ray.train.memory import GIB


class Card(NamedTuple):
    name: str  # as the data sheets have it
    gib: float  # that CUDA offers
    has_bf16: bool = True


CARDS = {
    "T4": Card("T4", 14.6, has_bf16=False),
    "L4": Card("L4", 22.0),
    "L40S": Card("L40S", 44.4),
    "A100-40GB": Card("A100", 39.4),
    "A100-80GB": Card("A100", 79.2),
    "H100": Card("H100 SXM", 79.2),
    "H100-PCIe": Card("H100 PCIe", 79.2),
    "H100-NVL": Card("H100 NVL", 93.1),
    "H200": Card("H200", 139.8),
    "B200": Card("B200", 178.4),
}
USUAL_GPUS_PER_NODE = (1, 8)
LIMITS = {"gpus_per_node": (1, 128), "gbit": (0.001, 100_000), "price": (0, 10**9), "mfu": (0.001, 1)}


@dataclass(frozen=True)
class Hardware:
    gpu: str = "H100"
    gpus_per_node: int | None = None  # None: both usual kinds of node
    gbit: float = ASSUMED_GBIT
    price: float | None = None  # of a GPU for an hour
    mfu: float = ASSUMED_MFU

    def __post_init__(self) -> None:
        for name, (least, most) in LIMITS.items():
            if (value := getattr(self, name)) is not None and not least <= value <= most:
                option = name.replace("_", "-")
                raise BadInput(f"--{option} must be between {least:,} and {most:,}, not {value}.")
        object.__setattr__(self, "gpu", _listed_name(self.gpu))

    @property
    def card(self) -> Card:
        return CARDS[self.gpu]

    def node_sizes(self, count: int) -> list[int]:
        sizes = [self.gpus_per_node] if self.gpus_per_node else USUAL_GPUS_PER_NODE
        return sorted({min(size, count) for size in sizes})

    def workers(self, count: int, per_node: int, *, in_bf16: bool = True) -> list[WorkerSpec]:
        peak = listed_peak(self.card.name) if in_bf16 else None
        spec = WorkerSpec("node", "cuda", int(self.card.gib * GIB), self.gpu, None, per_node, peak)
        return workers_like(spec, count)


def _listed_name(typed: str) -> str:
    def letters(name: str) -> str:
        return re.sub(r"NVIDIA|TESLA|[\W_]", "", name.upper())

    if same := [name for name in CARDS if letters(name) == letters(typed)]:
        return same[0]
    near = [name for name in CARDS if letters(name).startswith(letters(typed))] or CARDS
    raise BadInput(f"--gpu {typed} names no single GPU that is listed. Choose from {', '.join(near)}.")
