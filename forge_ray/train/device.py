"""A rank's device: its precision, its memory, and how micro-batches get there."""

import ctypes
import platform
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from forge_ray.config import Job
from forge_ray.data.batch import IGNORE, Batch, rank_rows
from forge_ray.models.args import model_args
from forge_ray.models.attention import Documents

MIN_CPU_BF16_DIM = 128  # narrower matmuls gain less than the conversions cost
_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8


def keep_freed_memory() -> None:
    """glibc returns each large tensor to the kernel, which then zeroes the next one page by page.

    Only the main arena can keep them. A process that already has threads needs MALLOC_ARENA_MAX=1 at start.
    """
    if platform.libc_ver()[0] == "glibc":
        for setting, value in ((_M_MMAP_MAX, 0), (_M_TRIM_THRESHOLD, -1), (_M_ARENA_MAX, 1)):
            ctypes.CDLL(None).mallopt(setting, value)


def touch_memory(size: int) -> None:
    """With `keep_freed_memory`, later tensors reuse these pages, and the kernel need not zero them then."""
    torch.empty(size, dtype=torch.uint8).zero_()


def compute_dtype(job: Job, device: torch.device) -> torch.dtype:
    if job.train.dtype != "auto":
        return getattr(torch, job.train.dtype)
    if device.type == "cuda":
        is_faster = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        # The second test also heeds ONEDNN_MAX_CPU_ISA.
        has_bf16 = torch.cpu._is_avx512_bf16_supported() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
        is_faster = has_bf16 and model_args(job.model).dim >= MIN_CPU_BF16_DIM
    return torch.bfloat16 if is_faster else torch.float32


def weight_dtype(job: Job, dtype: torch.dtype) -> torch.dtype:
    """A user's whole model gets what plain PyTorch code expects: float32 weights, under autocast."""
    return torch.float32 if job.model.module else dtype


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Does not wait for the device."""
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


class MicroBatch(NamedTuple):
    inputs: Tensor
    targets: Tensor
    documents: Documents | None
    sources: Tensor


def micro_batches(
    batch: Batch, count: int, device: torch.device, fewest_rows: int = 1
) -> Iterator[MicroBatch]:
    """A rank's rows in `count` even parts, on the device."""
    place = partial(to_device, device=device)
    for index in range(count):
        take = partial(_rows, rank_rows(len(batch.inputs), index, count), fewest_rows)
        yield MicroBatch(
            place(take(batch.inputs, 0)),
            place(take(batch.targets, IGNORE)),
            None if batch.documents is None else Documents.of(take(batch.documents, 0), place),
            place(take(batch.sources, 0)),
        )


def _rows(rows: range, fewest: int, array: np.ndarray, filler: int) -> Tensor:
    # FSDP's collectives need every rank, so one that has run out runs rows that count for nothing.
    chosen = np.full((max(len(rows), fewest), *array.shape[1:]), filler, np.int64)
    chosen[: len(rows)] = array[rows.start : rows.stop]
    return torch.from_numpy(chosen)
