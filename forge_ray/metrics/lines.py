"""How numbers, steps and events read in a log."""

import unicodedata
from collections.abc import Mapping
from typing import Any

UNSAFE = ("Cc", "Cf", "Cs")  # controls, formats, and the bytes of a name that is not UTF-8


def duration(seconds: float) -> str:
    if seconds < 9.95:
        return f"{seconds:.1f}s"
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    if days or hours:
        return f"{days}d {hours}h" if days else f"{hours}h {minutes:02d}m"
    return f"{minutes}m {rest:02d}s" if minutes else f"{rest}s"


def short_count(count: float) -> str:
    for unit, letter in ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "k")):
        if abs(count) >= unit * 0.9995:
            return f"{count / unit:.3g}{letter}"
    return f"{count:.3g}"


def size(count: int) -> str:
    return f"{count / 2**30:,.1f} GiB" if count >= 2**30 else f"{count / 2**20:,.1f} MiB"


def seconds_left(step: int, planned: int | None, metrics: Mapping[str, Any]) -> float | None:
    pace = metrics.get("smoothed/step_time")
    return (planned - step) * pace if planned and pace and step < planned else None


def metrics_text(metrics: Mapping[str, Any]) -> str:
    forms = {
        "train/loss": "loss {:.4f}",
        "train/grad_norm": "grad {:.3f}",
        "train/lr": "lr {:.2e}",
        "smoothed/tokens_per_sec": "{:,.0f} tok/s",
        "smoothed/mfu": "MFU {:.1%}",
        "gpu/max_reserved_gb": "GPU {:.1f} GiB",
        "host/rss_gb": "RAM {:.2f} GiB",
        "cluster/world_size": "workers {}",
        "eval/loss": "eval loss {:.4f}",
    }
    return "  ".join(
        form.format(metrics[name]) for name, form in forms.items() if metrics.get(name) is not None
    )


def step_line(row: Mapping[str, Any], planned: int | None) -> str:
    progress = f"{row['step']:>{len(str(planned))}}/{planned}" if planned else row["step"]
    left = seconds_left(row["step"], planned, row)
    return f"step {progress}  {metrics_text(row)}" + (f"  ETA {duration(left)}" if left else "")


def event_line(event: Mapping[str, Any]) -> str:
    return printable(f"[{event['kind']}] {event['message']}")


def printable(text: str) -> str:
    """Names, messages and data may hold escape sequences and direction marks, which a terminal would obey."""
    unsafe = {each for each in set(text) - {"\n", "\t"} if unicodedata.category(each) in UNSAFE}
    return text.translate({ord(each): ascii(each)[1:-1] for each in unsafe})
