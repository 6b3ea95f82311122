"""The matmul peaks that the makers of GPUs state. Needs no torch."""

import re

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


def listed_peak(name: str) -> float | None:
    words = set(re.findall(r"[A-Z0-9]+", name.upper()))
    if "MIG" in words:  # a slice of a card
        return None
    return next((peak for model, peak in DATA_SHEETS.items() if words.issuperset(model.split())), None)
