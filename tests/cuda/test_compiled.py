import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch._dynamo.utils import counters

from benchmarks.cards import job_named
from forge_ray.data.batch import Batch
from forge_ray.train.engine import Engine, warm_up

SMALL = "llama-34m model.n_layers=1 train.micro_batch=8 cluster.max_workers=2 train.global_batch=8"


@pytest.mark.parametrize(
    "settings",
    ["data.mask_documents=true model.n_experts=4", "train.fp8=true", "train.fp8=true data.seq_len=1001"],
)
def test_after_the_warm_up_other_numbers_of_rows_and_documents_compile_nothing(settings):
    job, device = job_named(f"{SMALL} {settings}"), torch.device("cuda", 0)
    torch.compiler.reset()
    warm_up(job, device, [8])
    graphs = counters["stats"]["unique_graphs"]
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=2)
    try:
        engine = Engine(job, device, 1)
        for rows in range(4, 9):
            tokens = np.zeros((rows, job.data.seq_len), np.int64)
            documents = tokens + np.arange(job.data.seq_len) // (100 * rows)
            engine.step(
                1, Batch(tokens, tokens, tokens[:, 0], documents if job.data.mask_documents else None)
            )
        engine.close()
    finally:
        dist.destroy_process_group()
    assert counters["stats"]["unique_graphs"] == graphs
