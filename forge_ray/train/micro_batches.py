"""A rank's rows, cut into the same number of micro-batches as every other rank's."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from forge_ray.config import Job
from forge_ray.data.batch import IGNORE, Batch, rank_rows
from forge_ray.models.attention import Documents
from forge_ray.train.device import to_device


class MicroBatch(NamedTuple):
    inputs: Tensor
    targets: Tensor
    documents: Documents | None
    sources: Tensor


def count_rounds(total_rows: int, world_size: int, micro_batch: int | None) -> int:
    """Micro-batches of the rank with the most rows."""
    return -(-total_rows // (world_size * micro_batch)) if micro_batch else 1


def fewest_rows(job: Job) -> int:
    """A lower bound on the rows of a micro-batch, at any size that the group may have."""
    share = job.train.global_batch // job.most_workers
    if not (most := job.train.micro_batch):
        return share
    # The worst split is that of one row more than fits, on a rank that has one row fewer than the others.
    return min(share, max(most // 2, 1))


def micro_batches(batch: Batch, rounds: int, device: torch.device) -> Iterator[MicroBatch]:
    place = partial(to_device, device=device)
    for index in range(rounds):
        rows = rank_rows(len(batch.inputs), index, rounds)
        yield MicroBatch(
            place(_rows(batch.inputs, rows, 0)),
            place(_rows(batch.targets, rows, IGNORE)),
            None if batch.documents is None else Documents.of(_rows(batch.documents, rows, 0), place),
            place(_rows(batch.sources, rows, 0)),
        )


def _rows(array: np.ndarray, rows: range, filler: int) -> Tensor:
    # FSDP's collectives need every rank, so one that has run out scores a row that counts for nothing.
    chosen = array[rows.start : rows.stop] if rows else np.full((1, *array.shape[1:]), filler, np.int64)
    return torch.from_numpy(np.array(chosen, order="C"))
