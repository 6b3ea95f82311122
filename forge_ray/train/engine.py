"""One rank's share of a model, and the step that trains it."""

import gc
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from forge_ray.checkpoint.catalog import find
from forge_ray.checkpoint.reader import Reader
from forge_ray.checkpoint.state import Shard, State, shard_rows
from forge_ray.config import Job, Model
from forge_ray.data.batch import Batch
from forge_ray.data.stream import HeldOut
from forge_ray.elastic.worker.process_group import Links
from forge_ray.models.args import model_args
from forge_ray.models.build import blocks_of, build, fill_initial, materialize
from forge_ray.models.context_parallel import own_tokens
from forge_ray.models.hf import weights as hf_weights
from forge_ray.models.shape import is_custom, is_run, resolve_model, split_step
from forge_ray.profiling.timer import DeviceClock, Stopwatch
from forge_ray.storage import Folder
from forge_ray.train import evaluation, layout, parallelize
from forge_ray.train.device import compute_dtype, keep_freed_memory, micro_batches, weight_dtype
from forge_ray.train.exchange import Exchange
from forge_ray.train.loss import LossModule
from forge_ray.train.optimizers.schedule import learning_rate
from forge_ray.train.optimizers.sharded import ShardedOptimizer, hidden_matrices, squared_norm
from forge_ray.train.step_stats import PendingStep, StepResult, StepStats, Waits

__all__ = ["Engine", "PendingStep", "StepResult", "warm_up"]


class Unfinished(NamedTuple):
    """The step whose gradients the engine has begun to add up."""

    step: int = 0
    rows: tuple[int, ...] = ()  # this rank's, among the step's
    seconds: float = 0


class Engine:
    """One replica, on torch's default process group. `job.model` must be resolved."""

    def __init__(
        self,
        job: Job,
        device: torch.device,
        n_sources: int,
        reshards: bool | None = None,
        fewest_rows: int = 1,
    ) -> None:
        """Smaller micro-batches are filled up to `fewest_rows`, where one row would need compiling."""
        self._fewest_rows = fewest_rows
        self.job, self.device, self.n_sources = job, device, n_sources
        self.dtype = compute_dtype(job, device)
        mesh = parallelize.make_mesh(device)
        group = mesh.get_group()
        self.shard_index, self.shard_count = group.rank(), group.size()
        self.reshards = layout.reshards(job, self.shard_count) if reshards is None else reshards
        self.unfinished = Unfinished()
        self.unevaluated: int | None = None  # a step whose evaluation a fault has cut short
        self._stats: StepStats | None = None
        self._copy_wait, self._exchange_time = Stopwatch(device), Stopwatch(device)
        self.clock, self.stopwatch = DeviceClock(device), Stopwatch(device)

        network = build(job.model, job.run.seed)
        blocks = blocks_of(network)
        matrices = hidden_matrices(network, blocks)
        if job.train.fp8:
            parallelize.use_fp8(blocks, device, job.data.seq_len // job.train.context_parallel)
        if compiles := layout.compiles(job):
            parallelize.require_compiler(device)
        # On a CPU the compiler has grouped matmuls only in bf16.
        compiles_blocks = compiles and not (
            job.model.n_experts and (device.type, self.dtype) == ("cpu", torch.float32)
        )
        recomputes = bool(job.train.activation_checkpointing)
        for block in blocks:
            parallelize.wrap_block(block, self.stopwatch, compiles=compiles_blocks, recomputes=recomputes)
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
        """Queue a whole step of a lone replica, in which this rank has its even share of the rows."""
        train = self.job.train
        count = layout.accumulation_steps(
            train.global_batch, train.teams(self.shard_count), train.micro_batch
        )
        self.accumulate(step, (), batch, count)
        self.reduce(copy=copy)
        self.update(step)
        return self.pending(step)

    def accumulate(self, step: int, rows: Sequence[int], batch: Batch, accumulation_steps: int) -> None:
        """Add the gradients of more rows. The replica's ranks must agree on the number of micro-batches."""
        began, earlier = time.perf_counter(), self.unfinished
        if self._stats is None:
            self._stats, accumulation_steps = (
                StepStats(self.n_sources, self.device),
                max(1, accumulation_steps),
            )
        own = own_tokens(self.job.data.seq_len, self.job.train.context_parallel)
        batch = replace(batch, inputs=batch.inputs[:, own], targets=batch.targets[:, own])
        self._stats.count(batch)
        for number, micro_batch in enumerate(
            micro_batches(batch, accumulation_steps, self.device, self._fewest_rows), 1
        ):
            if accumulation_steps > 1 and not self.reshards:  # gather and reduce once a step
                self.loss_module.set_requires_gradient_sync(number == accumulation_steps)
                self.loss_module.set_reshard_after_backward(number == accumulation_steps)
            output = self.loss_module(micro_batch.inputs, micro_batch.targets, micro_batch.documents)
            output.objective.backward()
            self._stats.add(output, micro_batch.sources)
        self.unfinished = Unfinished(
            step, (*earlier.rows, *rows), earlier.seconds + time.perf_counter() - began
        )

    @torch.no_grad()
    def reduce(self, exchange: Exchange | None = None, copy: Future | None = None) -> None:
        """Sum over all ranks, and change nothing yet. It waits for a `copy` of the state to end."""
        assert self._stats
        if copy:
            with self._copy_wait.running():
                copy.result()
        gradients = self._gradients()
        if exchange:
            sent = exchange.links.sent_bytes
            with self._exchange_time.running():
                self._totals = self._stats.all_reduce(exchange.sum(gradients), exchange.links.all_reduce)
            self._sent_bytes: int | None = exchange.links.sent_bytes - sent
        else:
            self._totals = self._stats.all_reduce(squared_norm(list(gradients.values())), dist.all_reduce)
            self._sent_bytes = None

    @torch.no_grad()
    def update(self, step: int, exchange: Exchange | None = None) -> None:
        gradients, totals = self._gradients(), self._totals
        self.drop_gradients()
        if exchange:
            exchange.write_sums(gradients)
        clip = self.job.optimizer.grad_clip
        divisor = totals.tokens * (totals.norm / clip).clamp(min=1) if clip else totals.tokens
        self.optimizer.step(gradients, divisor.float(), totals.is_skipped, learning_rate(self.job, step))
        if exchange and self.device.type == "cuda" and self.shard_count > 1 and self.optimizer.muon.weights:
            torch.cuda.current_stream().synchronize()  # or an abort could garble a finished update

    def pending(self, step: int) -> PendingStep:
        """The figures of the step last reduced. It ends with the work that is queued now."""
        waits = Waits(self.stopwatch.take(), self._copy_wait.take(), self._exchange_time.take())
        return PendingStep(
            step, learning_rate(self.job, step), self._totals, self.clock, waits, self._sent_bytes
        )

    def drop_gradients(self) -> None:
        self.unfinished, self._stats = Unfinished(), None
        for parameter in self.trainable.values():
            parameter.grad = None

    def owe_evaluation(self, step: int | None) -> None:
        self.unevaluated = step

    def evaluate(
        self, held_out: Mapping[str, HeldOut], micro_batch: int | None = None, links: Links | None = None
    ) -> dict[str, float]:
        """Every rank of every replica must call it."""
        job = self.job
        ranks = evaluation.Ranks(self.shard_index, self.shard_count, dist.all_reduce)
        ranks = evaluation.Ranks(links.rank, links.world_size, links.all_reduce) if links else ranks
        micro_batch = micro_batch or job.train.micro_batch or job.train.rows_per_rank(ranks.world_size)
        try:
            return evaluation.evaluate(
                self.loss_module, held_out, job.eval.sequences, micro_batch, self.device, ranks
            )
        finally:
            # FSDP kept some weights whole for a backward pass that is not coming.
            for module in self.fsdp_modules:
                module.reshard()
            self.stopwatch.take()

    def _gradients(self) -> dict[str, Tensor]:
        return {
            name: torch.zeros_like(self.weights[name].local) if each.grad is None else each.grad.to_local()
            for name, each in self.trainable.items()
        }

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


def warm_up(job: Job, device: torch.device, row_counts: Sequence[int]) -> None:
    """Do what is slow in a process's first step, before it has a process group: imports, and compiling."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    if device.type == "cpu":
        keep_freed_memory()
    if not layout.compiles(job):
        job = Job(model=resolve_model(Model(), 1), optimizer=job.optimizer)
    elif not is_custom(job.model):  # all layers share their code
        job = job.model_copy(update={"model": job.model.model_copy(update={"n_layers": 1})})
    world_size = job.cluster.min_workers
    train = job.train.model_copy(update={"global_batch": 1, "micro_batch": max(row_counts)})
    # The real engine on a group that sends nothing: compiled code is reused only for the very same modules.
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=world_size)
    try:
        engine = Engine(job.model_copy(update={"train": train}), device, 1)
        for weight in engine.weights.values():
            weight.local.zero_()
        for count in row_counts:
            tokens = np.zeros((count, job.data.seq_len), np.int64)
            engine.step(
                1, Batch(tokens, tokens, tokens[:, 0], tokens if job.data.mask_documents else None)
            ).wait()
        engine.close()
    finally:
        dist.destroy_process_group()
    gc.freeze()  # later collections, as in close(), skip the million objects that torch imported
