"""What is applied to a plain network before it trains: compiling, activation checkpointing, fp8 and FSDP2."""

import importlib.util
import os
import shutil
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor.debug import _clear_sharding_prop_cache
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

from forge_ray.errors import BadInput
from forge_ray.profiling.timer import Stopwatch

FIRST_FP8_CAPABILITY = (8, 9)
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


def compile_for_any_rows(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile with dimension 0 left open in the first tensor, and in the others that are as long.

    So no resize compiles again. A single row still gets a graph of its own. Torch's switch against that,
    `backed_size_oblivious`, freezes the strides of saved tensors, and the backward pass then fails at the
    next row count.
    """
    compiled = torch.compile(function, dynamic=False, options=INDUCTOR_OPTIONS)

    def call(*args: Any, **kwargs: Any) -> Any:
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor) and each.ndim]
        for tensor in tensors:
            if len(tensor) == len(tensors[0]):
                torch._dynamo.maybe_mark_dynamic(tensor, 0)
        return compiled(*args, **kwargs)

    return call


def wrap_block(block: nn.Module, stopwatch: Stopwatch, *, compiles: bool, recomputes: bool) -> None:
    """Replace `forward` alone, which leaves FSDP's hooks outside the graph and outside the timing."""
    plain = block.forward

    def recomputed(*args: Any, **kwargs: Any) -> Any:
        return checkpoint(plain, *args, use_reentrant=False, **kwargs)

    training = recomputed if recomputes else plain
    if compiles:
        training = compile_for_any_rows(training)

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


def use_fp8(blocks: list[nn.Module], device: torch.device, seq_len: int) -> None:
    """The blocks' matmuls, through torchao. Weights and their names stay. A CPU emulates it, slowly."""
    if not importlib.util.find_spec("torchao"):
        raise BadInput('train.fp8 needs torchao on every worker. Install forge-ray with its "fp8" extra.')
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    if device.type == "cuda" and torch.cuda.get_device_capability(device) < FIRST_FP8_CAPABILITY:
        raise BadInput(f"train.fp8: {torch.cuda.get_device_name(device)} has no fp8 matmul. Turn it off.")

    def is_aligned(linear: nn.Module, name: str) -> bool:
        return all(size % 16 == 0 for size in linear.get_parameter("weight").shape)

    config = Float8LinearConfig(emulate=device.type == "cpu", pad_inner_dim=seq_len % 16 != 0)
    for block in blocks:
        convert_to_float8_training(block, config=config, module_filter_fn=is_aligned)


def make_mesh(device: torch.device) -> DeviceMesh:
    # Meshes of the same size compare equal, so the cache would hand back the last group's, with its ranks.
    _clear_sharding_prop_cache()
    replica: Any = dist.group.WORLD
    return DeviceMesh.from_group(replica, device.type)


def shard(
    root: nn.Module, blocks: list[nn.Module], mesh: DeviceMesh, dtype: torch.dtype, reshards: bool
) -> None:
    """FSDP2 on each block and on the root, with gradients summed."""
    # Inputs stay as they are: the rotary table must not be rounded to bf16.
    precision = MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    for module in [*blocks, root]:
        unit = fully_shard(
            module, mesh=mesh, mp_policy=precision, reshard_after_forward=reshards and module is not root
        )
        if mesh.size() > 1:
            # Each unit needs both, or it averages. The step divides once, by the global token count.
            unit.set_gradient_divide_factor(1)
            unit.set_force_sum_reduction_for_comms(True)
    if mesh.device_type == "cuda" and mesh.size() == 1:
        root.register_forward_pre_hook(_reduce_on_the_main_stream)


def _reduce_on_the_main_stream(root: Any, _: object) -> None:
    """A lone shard has no scatter to overlap.

    Torch caches memory by stream, so FSDP's own would keep a second set of gradients beside the summed ones.
    """
    root._get_fsdp_state()._comm_ctx.reduce_scatter_stream = torch.cuda.current_stream()
