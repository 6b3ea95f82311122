"""torchft's lighthouse, or one replica of a Llama as large as `llama-135m`. host_faults.py starts them.

usage: torchft_peer.py LIGHTHOUSE_ADDRESS [TIMEOUT_SECONDS STEPS_FILE]
"""

import os
import signal
import sys
import time
from datetime import timedelta
from pathlib import Path

import torch
import torchft
from torchft.coordination import LighthouseServer

SIZES = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3}


def replica(lighthouse, timeout, log):
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.set_num_threads(1)
    model = LlamaForCausalLM(LlamaConfig(vocab_size=320, num_hidden_layers=30, **SIZES))
    adam = torch.optim.AdamW(model.parameters(), fused=True)
    host = os.uname().nodename
    store = torch.distributed.TCPStore(host, 0, is_master=True, wait_for_workers=False)
    manager = torchft.Manager(
        torchft.ProcessGroupGloo(timeout=timedelta(seconds=timeout)),
        lambda state: (model.load_state_dict(state["model"]), adam.load_state_dict(state["adam"])),
        lambda: {"model": model.state_dict(), "adam": adam.state_dict()},
        min_replica_size=1,
        rank=0,
        world_size=1,
        store_addr=host,
        store_port=store.port,
        lighthouse_addr=f"http://{lighthouse}",
        replica_id=host,
        init_sync=False,
    )
    # One flat all-reduce: torchft 0.2.0's DistributedDataParallel fails an assertion after a failed one.
    sizes = [parameter.numel() for parameter in model.parameters()]
    gradients = torch.zeros(sum(sizes))
    for parameter, part in zip(model.parameters(), gradients.split(sizes), strict=True):
        parameter.grad = part.view_as(parameter)
    while True:
        tokens = torch.randint(256, (2, 64))
        manager.start_quorum()
        gradients.zero_()
        model(tokens, labels=tokens, use_cache=False).loss.backward()
        manager.allreduce(gradients).wait()
        if manager.should_commit():
            adam.step()
            print(manager.num_participants(), time.time(), file=log, flush=True)


if __name__ == "__main__":
    if sys.argv[2:]:
        with Path(sys.argv[3]).open("a") as steps:
            replica(sys.argv[1], float(sys.argv[2]), steps)
    else:
        server = LighthouseServer(
            sys.argv[1], min_replicas=1, join_timeout_ms=60_000, heartbeat_timeout_ms=2_000
        )
        signal.pause()
