"""What the data hands to a training step."""

from dataclasses import dataclass, field

import numpy as np

IGNORE = -100


@dataclass(frozen=True)
class Batch:
    """Some rows of a step's samples; there may be none. All arrays are int64."""

    inputs: np.ndarray  # [rows, seq_len]
    targets: np.ndarray  # [rows, seq_len]; IGNORE where a token does not count in the loss
    sources: np.ndarray  # [rows]: each row's dataset, as an index into the stream's names
    documents: np.ndarray | None = None  # [rows, seq_len], rising: attention stays within one value


@dataclass(frozen=True)
class Origin:
    """Where a fork's data begins: `position` samples were used up to and including `step`."""

    step: int = 0
    position: int = 0
    # The rest is set by `fork_origin`. Without it, the fork's own data counts as read up to `position`.
    mixture: str | None = None  # the fingerprint of what the parent was reading
    mixed: int = 0  # the samples it had drawn from that mixture
    used: dict[str, int] = field(default_factory=dict)  # tokens read so far, by dataset fingerprint


def rank_rows(total: int, rank: int, world_size: int) -> range:
    """A rank's share of `total` rows. Shares differ by at most one, and rank 0's is the largest."""
    each, extra = divmod(total, world_size)
    start = rank * each + min(rank, extra)
    return range(start, start + each + (rank < extra))
