"""One of three ranks of a 163M `transformers` Llama under plain FSDP2. host_speed.py starts them.

usage: fsdp_peer.py RANK_0_ADDRESS RANK DTYPE STEPS_FILE
"""

import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from transformers import LlamaConfig, LlamaForCausalLM

SIZES = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3}

if __name__ == "__main__":
    address, rank, dtype, log = sys.argv[1], int(sys.argv[2]), getattr(torch, sys.argv[3]), Path(sys.argv[4])
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"tcp://{address}:29511", rank=rank, world_size=3)
    model = LlamaForCausalLM(LlamaConfig(vocab_size=49_152, num_hidden_layers=30, **SIZES))
    mesh = dist.init_device_mesh("cpu", (3,))
    for module in [*model.model.layers, model]:
        fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(dtype, torch.float32))
    adam = torch.optim.AdamW(model.parameters(), fused=True)
    while True:
        for tokens in torch.randint(256, (4, 1, 128)):
            model(tokens, labels=tokens, use_cache=False).loss.backward()
        adam.step()
        adam.zero_grad()
        if rank == 0:
            with log.open("a") as ends:
                print(time.time(), file=ends)
