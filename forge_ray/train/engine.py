"""One rank's share of a model, and the step that trains it."""

import gc
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from forge_ray.checkpoint.catalog import find
from forge_ray.checkpoint.reader import Reader
from forge_ray.checkpoint.state import Shard, State, shard_rows
from forge_ray.config import Job, Model
from forge_ray.data.batch import Batch
from forge_ray.data.stream import HeldOut
from forge_ray.models.args import model_args
from forge_ray.models.build import blocks_of, build, fill_initial, materialize
from forge_ray.models.hf import weights as hf_weights
from forge_ray.models.shape import is_custom, is_run, resolve_model, split_step
from forge_ray.profiling.timer import DeviceClock, Stopwatch
from forge_ray.storage import Folder
from forge_ray.train import evaluation, layout, parallelize
from forge_ray.train.device import compute_dtype, keep_freed_memory, micro_batches, weight_dtype
from forge_ray.train.loss import LossModule
from forge_ray.train.optimizers.schedule import learning_rate
from forge_ray.train.optimizers.sharded import ShardedOptimizer, hidden_matrices, squared_norm
from forge_ray.train.step_stats import PendingStep, StepResult, StepStats

__all__ = ["Engine", "PendingStep", "StepResult", "warm_up"]


class Engine:
    """Works on the current default process group. `job.model` must be resolved."""

    def __init__(
        self,
        job: Job,
        device: torch.device,
        n_sources: int,
        node_ids: Sequence[str] = (),
        connect: Callable[[dist.ProcessGroup], None] = lambda _: None,
    ) -> None:
        """`connect` is called with each subgroup that the layout needs."""
        self.job, self.device, self.n_sources = job, device, n_sources
        self.world_size = dist.get_world_size()
        self.dtype = compute_dtype(job, device)
        mesh = parallelize.make_mesh(device, self.world_size)
        for subgroup in mesh.get_all_groups() if mesh.ndim > 1 else []:
            connect(subgroup)
        group = mesh.get_group(mesh.ndim - 1)
        self.shard_index, self.shard_count = group.rank(), group.size()
        self.reshards = layout.reshards(job, self.shard_count)
        self.clock, self.stopwatch = DeviceClock(device), Stopwatch(device)

        network = build(job.model, job.run.seed)
        blocks = blocks_of(network)
        matrices = hidden_matrices(network, blocks)
        if job.train.fp8:
            parallelize.use_fp8(blocks, device, job.data.seq_len)
        if compiles := layout.compiles(job):
            parallelize.require_compiler(device)
        # On a CPU the compiler has grouped matmuls only in bf16.
        compiles_blocks = compiles and not (
            job.model.n_experts and (device.type, self.dtype) == ("cpu", torch.float32)
        )
        for block in blocks:
            parallelize.wrap_block(
                block, self.stopwatch, compiles=compiles_blocks, recomputes=job.train.activation_checkpointing
            )
        self.loss_module: Any = LossModule(network, job, self.dtype, self.stopwatch, compiles)
        parallelize.shard(self.loss_module, blocks, mesh, weight_dtype(job, self.dtype), self.reshards)
        materialize(self.loss_module, device)
        self.fsdp_modules: list[Any] = [self.loss_module, *blocks]

        parameters: dict[str, Any] = dict(network.named_parameters())
        self.weights = {
            name: Shard(each.detach().to_local(), tuple(each.shape)) for name, each in parameters.items()
        }
        self.trainable = {name: each for name, each in parameters.items() if each.requires_grad}
        self.optimizer = ShardedOptimizer(
            job.optimizer, {name: self.weights[name] for name in self.trainable}, matrices, group, self.dtype
        )

    def initialize(self) -> None:
        """The state before the first step: seeded weights, or those of `model.init_from`."""
        model, state = self.job.model, self.state()
        for shard in state.tensors.values():  # a snapshot that was lost may have loaded in part
            shard.local.detach().zero_()
        targets = {
            name: (shard_rows(weight.shape[0], self.shard_index, self.shard_count), weight.local)
            for name, weight in self.weights.items()
        }
        if not model.init_from:
            fill_initial(model, self.job.run.seed, targets)
        elif is_run(model.init_from):
            parent, step = split_step(model.init_from)
            weights = {name: shard for name, shard in state.tensors.items() if name.startswith("model/")}
            Reader(find(Folder(parent), step).source()).load(replace(state, tensors=weights))
        else:
            hf_weights.load_rows(model.init_from, model_args(model), targets)

    def state(self) -> State:
        weights: dict[str, Shard] = {f"model/{name}": weight for name, weight in self.weights.items()}
        return State(weights | self.optimizer.state(), self.shard_index, self.shard_count)

    def load(self, reader: Reader) -> None:
        reader.load(self.state())

    def step(self, step: int, batch: Batch, copy: Future | None = None) -> PendingStep:
        """Queue a step on this rank's rows. Only the update waits, for a `copy` of the state to end."""
        stats = StepStats(batch, self.n_sources, self.device)
        train = self.job.train
        accumulation_steps = layout.accumulation_steps(train.global_batch, self.world_size, train.micro_batch)
        for number, rows in enumerate(micro_batches(batch, accumulation_steps, self.device), 1):
            if accumulation_steps > 1:
                self._set_gradient_sync(is_last=number == accumulation_steps)
            output = self.loss_module(rows.inputs, rows.targets, rows.documents)
            output.objective.backward()
            stats.add(output, rows.sources)
        copy_wait = Stopwatch(self.device)
        if copy:
            with copy_wait.running():
                copy.result()
        lr = learning_rate(self.job, step)
        self._update(stats, lr)
        return PendingStep(
            step, lr, stats, self.clock, compute=self.stopwatch.take(), copy_wait=copy_wait.take()
        )

    def _set_gradient_sync(self, *, is_last: bool) -> None:
        """Put off until a step's last micro-batch whatever communication the layout allows."""
        if not self.reshards:
            self.loss_module.set_requires_gradient_sync(is_last)
            self.loss_module.set_reshard_after_backward(is_last)
        elif self.shard_count < self.world_size:
            self.loss_module.set_requires_all_reduce(is_last)  # cross the nodes once a step

    @torch.no_grad()
    def _update(self, stats: StepStats, lr: float) -> None:
        gradients = {}
        for name, parameter in self.trainable.items():
            unused = parameter.grad is None
            gradients[name] = (
                torch.zeros_like(self.weights[name].local) if unused else parameter.grad.to_local()
            )
            parameter.grad = None
        replicas = self.world_size // self.shard_count
        tokens, norm, skip = stats.all_reduce(squared_norm(list(gradients.values())) / replicas)
        clip = self.job.optimizer.grad_clip
        divisor = tokens * (norm / clip).clamp(min=1) if clip else tokens
        self.optimizer.step(gradients, divisor.float(), skip, lr)

    def evaluate(self, held_out: Mapping[str, HeldOut]) -> dict[str, float]:
        """Every rank must call it."""
        job = self.job
        micro_batch = job.train.micro_batch or job.train.rows_per_rank(self.world_size)
        metrics = evaluation.evaluate(
            self.loss_module, held_out, job.eval.sequences, micro_batch, self.device, dist.group.WORLD
        )
        # FSDP kept some weights whole for a backward pass that is not coming.
        for module in self.fsdp_modules:
            module.reshard()
        self.stopwatch.take()
        return metrics

    def close(self) -> None:
        """Free the model. The traceback of an aborted step holds parts of it, so drop that first."""
        device = self.device
        if device.type == "cuda":  # a save that was given up may hold views of the state for minutes
            for shard in self.state().tensors.values():
                shard.local.untyped_storage().resize_(0)
        self.__dict__.clear()
        gc.collect()  # FSDP's hooks form cycles
        if device.type == "cuda":
            # Torch keeps freed blocks for the stream that used them, and FSDP will make new streams.
            torch.cuda.empty_cache()


def warm_up(job: Job, device: torch.device) -> None:
    """Do what is slow in a process's first step, before it has a process group: imports, and compiling."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    meets_single_rows = layout.compiles(job) and layout.fewest_rows(job) <= 1
    if device.type == "cpu":
        keep_freed_memory()
    if not layout.compiles(job):
        job = Job(model=resolve_model(Model(), 1), optimizer=job.optimizer)
    elif not is_custom(job.model):  # all layers share their code
        job = job.model_copy(update={"model": job.model.model_copy(update={"n_layers": 1})})
    world_size = job.cluster.min_workers
    rows = job.train.micro_batch or job.train.rows_per_rank(world_size)
    train = job.train.model_copy(update={"global_batch": 1, "micro_batch": rows})
    # The real engine on a group that sends nothing: compiled code is reused only for the very same modules.
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=world_size)
    try:
        engine = Engine(job.model_copy(update={"train": train}), device, 1)
        for weight in engine.weights.values():
            weight.local.zero_()
        for count in [rows, 1] if rows > 1 and meets_single_rows else [rows]:
            tokens = np.zeros((count, job.data.seq_len), np.int64)
            engine.step(
                1, Batch(tokens, tokens, tokens[:, 0], tokens if job.data.mask_documents else None)
            ).wait()
        engine.close()
    finally:
        dist.destroy_process_group()
    gc.freeze()  # later collections, as in close(), skip the million objects that torch imported
