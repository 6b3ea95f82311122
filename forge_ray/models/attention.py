"""Causal attention, by the fastest kernel that the device has. None of them keeps the scores."""

import inspect
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.varlen import varlen_attn

from forge_ray.models.kernels import has_flash_attention
from forge_ray.models.kernels.cpu_attention import causal_attention

CPU_HAS_AMX = torch.cpu._is_amx_tile_supported()  # which torch's own attention kernel is tuned for
HEAD_DIM_MULTIPLE = 8
# torch 2.11, on which the GPU benchmarks also run, takes grouped heads without being told.
_GROUPED: dict[str, Any] = (
    {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}
)


class Documents(NamedTuple):
    """Attention stays within a document."""

    ids: Tensor  # [rows, seq_len], rising along a row
    starts: Tensor  # int32: where each begins among the tokens of all rows, and where the last ends

    @classmethod
    def of(cls, ids: Tensor, place: Callable[[Tensor], Tensor] = lambda tensor: tensor) -> "Documents":
        """From ids on the host this waits for no GPU. `place` puts the result there."""
        is_first = F.pad(ids[:, 1:] != ids[:, :-1], (1, 0), value=True)
        starts = place(F.pad(is_first.flatten(), (0, 1), value=True).nonzero()[:, 0].int())
        torch._dynamo.maybe_mark_dynamic(starts, 0)
        return cls(place(ids), starts)

    def mask(self, dtype: torch.dtype) -> Tensor:
        """[rows, 1, seq_len, seq_len], to be added to the scores."""
        visible = (self.ids[:, :, None] == self.ids[:, None, :]).tril()[:, None]
        return torch.full_like(visible, -math.inf, dtype=dtype).masked_fill_(visible, 0)


def has_flash(x: Tensor, head_dim: int) -> bool:
    return has_flash_attention(x.device.type, x.dtype != torch.float32, head_dim)


def attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, starts: Tensor | None = None) -> Tensor:
    """All are [rows, seq_len, heads, head_dim]; k and v may have fewer heads.

    Documents are given by their `starts` where there is flash attention, and otherwise by a `mask`.
    """
    _, length, heads, head_dim = q.shape
    if q.device.type == "cpu" and q.dtype == torch.bfloat16 and mask is None and not CPU_HAS_AMX:
        return causal_attention(q, k, v)
    if q.is_cuda and head_dim % HEAD_DIM_MULTIPLE:
        q, k, v = (F.pad(each, (0, -head_dim % HEAD_DIM_MULTIPLE)) for each in (q, k, v))
    scale = head_dim**-0.5
    if starts is not None and has_flash(v, head_dim):
        packed = [each.flatten(0, 1).type_as(v) for each in (q, k, v)]
        # cuDNN makes a plan for each shape, and the number of documents changes all the time.
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            output: Any = varlen_attn(
                packed[0],
                packed[1],
                packed[2],
                starts,
                starts,
                length,
                length,
                scale=scale,
                window_size=(-1, 0),
                **_GROUPED,
            )
        return output.view_as(q)[..., :head_dim]
    if q.is_cuda and (mask is not None or not has_flash(v, head_dim)):
        # The other fused kernel takes no grouped heads, and torch would fall back to keeping all scores.
        k, v = (each.repeat_interleave(heads // k.shape[2], dim=2) for each in (k, v))
    return F.scaled_dot_product_attention(
        q.transpose(1, 2),
        k.transpose(1, 2),
        v.transpose(1, 2),
        attn_mask=mask,
        is_causal=mask is None,
        scale=scale,
        enable_gqa=k.shape[2] != heads,
    ).transpose(1, 2)[..., :head_dim]
