"""One training step of our model's shape in other trainers, each set up as its own manual advises."""

import dataclasses
import itertools
import tempfile
from functools import partial

import torch
import torch.distributed as dist
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from forge_ray.models.args import model_args
from forge_ray.models.hf.config import config_json


def transformers_step(job, device, micro_batches, *, compiles):
    from transformers import LlamaConfig, LlamaForCausalLM

    with device:
        model = LlamaForCausalLM(LlamaConfig(**config_json(model_args(job.model), job.data.seq_len)))
    if compiles:
        model.loss_function = torch.compile(model.loss_function)
        for module in [*model.model.layers, model.model.norm]:
            module.compile()
    mesh = dist.init_device_mesh(device.type, (dist.get_world_size(),))
    precision = MixedPrecisionPolicy(torch.bfloat16, reduce_dtype=torch.float32)
    for module in [*model.model.layers, model]:
        fully_shard(module, mesh=mesh, mp_policy=precision)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    on_device = [ids.to(device) for ids in micro_batches]

    def step():
        for ids in on_device:
            model(input_ids=ids, labels=ids, use_cache=False).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return step


def torchtitan_step(job, device, micro_batches, *, fp8):
    """The Trainer of torchtitan 0.2.2, compiled, with no recomputation. Its Llama has no tied embeddings."""
    from torchtitan.config import ConfigManager
    from torchtitan.models import llama3
    from torchtitan.protocols.train_spec import register_train_spec
    from torchtitan.train import Trainer

    args = model_args(job.model)
    shape = llama3.TransformerModelArgs(
        dim=args.dim,
        n_layers=args.n_layers,
        n_heads=args.n_heads,
        n_kv_heads=args.n_kv_heads,
        vocab_size=args.vocab_size,
        ffn_dim_multiplier=0.1,
        multiple_of=args.ffn_dim,  # which rounds that small width up to ours
    )
    without_data = {"build_tokenizer_fn": None, "build_dataloader_fn": None, "state_dict_adapter": None}
    spec = dataclasses.replace(llama3.get_train_spec(), model_args={"same": shape}, **without_data)
    register_train_spec("peer", spec)
    settings = f"""
        --job.dump_folder {tempfile.mkdtemp()} --model.name peer --model.flavor same
        --training.seq_len {job.data.seq_len} --training.steps 10000 --metrics.log_freq 10000
        --training.local_batch_size {len(micro_batches[0])}
        --training.global_batch_size {job.train.global_batch}
        --compile.enable --activation_checkpoint.mode none
    """
    if fp8:
        settings += " --model.converters quantize.linear.float8 --quantize.linear.float8.filter_fqns output"
    dist.destroy_process_group()  # it makes its own
    trainer = Trainer(ConfigManager().parse_args(settings.split()))
    trainer.step = 2  # it logs its first
    on_device = [ids.to(device) for ids in micro_batches]
    pairs = [({"input": ids}, host.roll(-1, 1)) for ids, host in zip(on_device, micro_batches, strict=True)]
    return partial(trainer.train_step, itertools.cycle(pairs))


PEERS = {
    "transformers-eager": partial(transformers_step, compiles=False),
    "transformers-compiled": partial(transformers_step, compiles=True),
    "torchtitan": partial(torchtitan_step, fp8=False),
    "torchtitan-fp8": partial(torchtitan_step, fp8=True),
}
