"""Compiled code that serves any number of rows, so that no resize compiles again."""

import os
import shutil
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

from forge_ray.errors import BadInput
from forge_ray.train.device import Stopwatch

INDUCTOR_OPTIONS: dict[str, Any] = {
    # That launcher keeps the interpreter lock while a launch waits behind a dead peer.
    "use_static_cuda_launcher": False,
    # Or a norm's backward pass would be compiled once for few rows and again for many.
    "triton.mix_order_reduction_non_strict_mode": True,
    # Stated so that it is part of the cache's key. Code cached for another vector width corrupts memory.
    "cpp.simdlen": {"AVX2": 256, "AVX512": 512}.get(torch.backends.cpu.get_cpu_capability()),
}


def require_compiler(device: torch.device) -> None:
    """torch would say so from deep inside the first step. Triton needs C, and CPU kernels C++."""
    variable, usual = ("CC", ("gcc", "clang")) if device.type == "cuda" else ("CXX", ("g++", "clang++"))
    wanted = [os.environ[variable]] if variable in os.environ else usual
    if not any(map(shutil.which, wanted)):
        raise BadInput(
            f"train.compile needs {wanted[0]} on every worker. Install it, or set train.compile=false."
        )


def for_any_rows(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile with dimension 0 left open in the first tensor, and in the others that are as long.

    A single row still gets a graph of its own. Torch's switch against that, `backed_size_oblivious`, freezes
    the strides of saved tensors, and the backward pass then fails at the next row count.
    """
    compiled = torch.compile(function, dynamic=False, options=INDUCTOR_OPTIONS)

    def call(*args: Any, **kwargs: Any) -> Any:
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor) and each.ndim]
        for tensor in tensors:
            if len(tensor) == len(tensors[0]):
                torch._dynamo.maybe_mark_dynamic(tensor, 0)
        return compiled(*args, **kwargs)

    return call


def tune_block(block: nn.Module, stopwatch: Stopwatch, *, compiles: bool, recomputes: bool) -> None:
    """Replace `forward` alone, which leaves FSDP's hooks outside the graph and outside the timing."""
    plain = block.forward

    def recomputed(*args: Any, **kwargs: Any) -> Any:
        return checkpoint(plain, *args, use_reentrant=False, **kwargs)

    training = recomputed if recomputes else plain
    if compiles:
        training = for_any_rows(training)

    def forward(*args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():  # evaluation is too short to repay a graph of its own
            return plain(*args, **kwargs)
        with stopwatch.running():
            output = training(*args, **kwargs)
        first, last = tree_leaves((args, kwargs))[0], tree_leaves(output)[0]
        if getattr(first, "grad_fn", None) and getattr(last, "grad_fn", None):
            # A node's hook runs after the tensor hook in which FSDP waits for the weights.
            last.grad_fn.register_prehook(stopwatch.start)
            first.register_hook(stopwatch.stop)
        return output

    block.forward = forward
