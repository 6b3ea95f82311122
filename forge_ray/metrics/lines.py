"""How numbers, steps and events read in a log."""

import re
import unicodedata
from collections.abc import Collection, Mapping
from typing import Any

UNSAFE = ("Cc", "Cf", "Cs")  # controls, formats, and the bytes of a name that is not UTF-8
FORMS = {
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
# The names that the hub and the ranks' samplers give. Any other is a user's own.
BUILT_IN = re.compile(
    r"(smoothed|time|gpu|host|cluster)/.*|flops_per_token|"
    r"train/(loss|max_loss|grad_norm|lr|tokens|tokens_per_sec(_per_device)?|tflops_per_device|mfu|step_time_sec)"
)
MOST_OWN_IN_A_LINE = 4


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


def gbit(rate: float) -> str:
    return f"{rate:{',.0f' if rate >= 100 else '.3g'}} Gbit/s"


def seconds_left(step: int, planned: int | None, metrics: Mapping[str, Any]) -> float | None:
    pace = metrics.get("smoothed/step_time")
    return (planned - step) * pace if planned and pace and step < planned else None


def own_names(names: Collection[str]) -> list[str]:
    """The user's own among metrics' names, less those that a built-in one repeats, such as `loss`."""
    return [
        name
        for name in names
        if not BUILT_IN.fullmatch(name)
        and not (BUILT_IN.fullmatch(f"train/{name}") and f"train/{name}" in names)
    ]


def metrics_text(metrics: Mapping[str, Any], shows_own: bool = False) -> str:
    known = {name: value for name, value in metrics.items() if value is not None}
    parts = [form.format(known[name]) for name, form in FORMS.items() if name in known]
    own = [name for name in own_names(known) if name not in FORMS] if shows_own else []
    at = sum(name in known for name in FORMS if name.startswith("train/"))
    parts[at:at] = [f"{' '.join(name.split())[:40]} {known[name]:.5g}" for name in own[:MOST_OWN_IN_A_LINE]]
    return "  ".join(parts)


def step_line(step: int, metrics: Mapping[str, Any], planned: int | None, shows_own: bool) -> str:
    progress = f"{step:>{len(str(planned))}}/{planned}" if planned else step
    left = seconds_left(step, planned, metrics)
    return f"step {progress}  {metrics_text(metrics, shows_own)}" + (
        f"  ETA {duration(left)}" if left else ""
    )


def network_advice(metrics: Mapping[str, Any]) -> str:
    """Empty unless the run is bound by its network."""
    share, rate = metrics.get("smoothed/network_share"), metrics.get("cluster/network_gbit_per_sec")
    if not (metrics.get("cluster/network_bound") and share):
        return ""
    return (
        f"This run is bound by its network: {share:.0%} of a step goes to exchanging gradients"
        + (f", at {gbit(rate)}. " if rate else ". ")
        + "A larger train.global_batch would help, since the traffic is per step. "
        "So would fewer and larger nodes, or a faster link."
    )


def event_line(event: Mapping[str, Any]) -> str:
    return printable(f"[{event['kind']}] {event['message']}")


def printable(text: str) -> str:
    """Names, messages and data may hold escape sequences and direction marks, which a terminal would obey."""
    unsafe = {each for each in set(text) - {"\n", "\t"} if unicodedata.category(each) in UNSAFE}
    return text.translate({ord(each): ascii(each)[1:-1] for each in unsafe})
