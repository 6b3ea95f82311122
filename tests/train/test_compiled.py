import os
import subprocess
import sys

import pytest
import torch
from torch._dynamo.utils import counters

from forge_ray.errors import BadInput
from forge_ray.train.engine import warm_up
from forge_ray.train.parallelize import require_compiler
from tests.support.ranks import CPU, on_ranks, small_job, train
from tests.support.servers import CHECKOUT


def graphs_so_far():
    return counters["stats"]["unique_graphs"]


def test_after_the_warm_up_no_regroup_or_ragged_batch_compiles_again():
    def job(compile, global_batch=5):
        train = {"compile": compile, "dtype": "bfloat16", "micro_batch": 3, "global_batch": global_batch}
        return small_job(train=train, eval={"every_steps": 2, "sequences": 2})

    for process in (0, 1):  # the second finds the kernels on disk
        on_ranks([process], warm_up, job(True), CPU, [3, 1], backend=None)
    warm = on_ranks(2, graphs_so_far)
    assert min(warm) > 0
    # Micro-batches of 3 and 2 rows; then of 1 row and of none.
    for processes, rows in (([0], 5), ([1, 0], 5), ([0, 1], 1)):
        compiled, eager = (on_ranks(processes, train, job(on, rows), range(1, 5))[0] for on in (True, False))
        assert compiled.losses == pytest.approx(eager.losses, abs=0.005)
        assert compiled.results[0].grad_norm == pytest.approx(eager.results[0].grad_norm, rel=0.01)
    assert on_ranks(2, graphs_so_far) == warm


def test_a_missing_compiler_is_named_with_the_way_out(monkeypatch):
    monkeypatch.setenv("CXX", "absent++")
    with pytest.raises(BadInput, match=r"absent\+\+.*train\.compile=false"):
        require_compiler(CPU)


COMPILED_LOSS = """
import torch
from forge_ray.train.parallelize import compile_for_any_rows
from forge_ray.train.loss import losses_and_gradient

inputs = torch.randn(72, 320).bfloat16(), torch.arange(72), 0.0
compiled = compile_for_any_rows(losses_and_gradient)(*inputs)
torch.testing.assert_close(compiled, losses_and_gradient(*inputs), atol=0.02, rtol=0.02)
"""


@pytest.mark.skipif(torch.backends.cpu.get_cpu_capability() != "AVX512", reason="needs two vector widths")
def test_processors_with_other_vector_widths_can_share_the_compile_cache(tmp_path):
    for capability in ("avx2", "avx512"):
        variables = {"ATEN_CPU_CAPABILITY": capability, "TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}
        subprocess.run(
            [sys.executable, "-c", COMPILED_LOSS], env=os.environ | variables, cwd=CHECKOUT, check=True
        )
