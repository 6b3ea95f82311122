"""FSDP2 over the current process group, with gradients summed."""

from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor.debug import _clear_sharding_prop_cache


def make_mesh(device: torch.device, shard_count: int) -> DeviceMesh:
    """The last dimension shards. Where there is one before it, that replicates."""
    # Meshes of the same size compare equal, so the cache would hand back the last group's, with its ranks.
    _clear_sharding_prop_cache()
    replicas = dist.get_world_size() // shard_count
    if replicas == 1:
        world: Any = dist.group.WORLD
        return DeviceMesh.from_group(world, device.type)
    return init_device_mesh(device.type, (replicas, shard_count), mesh_dim_names=("replicate", "shard"))


def shard(
    root: nn.Module, blocks: list[nn.Module], mesh: DeviceMesh, dtype: torch.dtype, reshards: bool
) -> None:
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
    if mesh.device_type == "cuda" and mesh.size(mesh.ndim - 1) == 1:
        root.register_forward_pre_hook(_reduce_on_the_main_stream)


def _reduce_on_the_main_stream(root: Any, _: object) -> None:
    """A lone shard has no scatter to overlap.

    Torch caches memory by stream, so FSDP's own would keep a second set of gradients beside the summed ones.
    """
    root._get_fsdp_state()._comm_ctx.reduce_scatter_stream = torch.cuda.current_stream()
