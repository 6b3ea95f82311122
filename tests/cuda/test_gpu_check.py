"""The check's verdicts. The stand-in gets every answer wrong, so a CPU gives the right ones."""

import os
import re
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from forge_ray.elastic.worker import gpu_check
from forge_ray.elastic.worker.control import Control
from forge_ray.elastic.worker.process_group import ProcessGroup, open_store
from forge_ray.errors import ForgeError
from tests.cuda.driver import driver
from tests.support.ranks import CPU, on_ranks

SYSTEM_ERROR = 2
NCCL_LOG = """
    NCCL INFO Channel 00/0 : 0[0] -> 1[1] via P2P/CUMEM
    NCCL INFO Channel 00/0 : 1[1] -> 2[0] [send] via NET/Socket/0
"""


def check_on_the_cpu(folder):
    control = Control(dist.FileStore(f"{folder}/store"), dist.get_world_size())
    with (
        mock.patch.dict(os.environ, NCCL_DEBUG_FILE=f"{folder}/log"),
        mock.patch.object(
            torch.cuda, "get_device_properties", return_value=torch.cuda.get_device_properties(0)
        ),
    ):
        return gpu_check.check_gpus(SimpleNamespace(connect=lambda: None), control, CPU)


def test_right_answers_pass_with_the_rate_and_the_transports(tmp_path):
    (tmp_path / "log").write_text(NCCL_LOG)
    for line in on_ranks(3, check_on_the_cpu, tmp_path):
        assert re.fullmatch(
            r"GPU check passed on 3 x NVIDIA H100 .* Gbit/s over NCCL's NET/Socket, P2P\.", line
        )


@pytest.mark.parametrize(
    ("switches", "cause"),
    [
        ({}, "an all-reduce gave a wrong answer"),
        ({"init_error": SYSTEM_ERROR}, "NCCL error"),
        ({"init_hangs": 1}, "NCCL did not connect"),
        ({"peer_dead": 1}, "an all-reduce did not end"),
    ],
)
def test_a_bad_link_is_refused_with_the_gpu_and_the_way_out(monkeypatch, switches, cause):
    monkeypatch.setattr(gpu_check, "_matmul_problem", lambda _: None)
    monkeypatch.setattr(gpu_check, "LINK_TEST_SECONDS", 0.2)
    if "init_hangs" in switches:
        monkeypatch.setattr("forge_ray.elastic.worker.process_group.CONNECT_SECONDS", 1)
    store, device = open_store("127.0.0.1"), torch.device("cuda", 0)
    group = ProcessGroup(device, ("127.0.0.1", store.port))
    control = group.join(0, 1)
    for name, value in switches.items():
        setattr(driver, name, value)
    with pytest.raises(ForgeError, match=f"(?s)H100 80GB HBM3 GPU-.* on .*{cause}.*NCCL_SOCKET_IFNAME"):
        gpu_check.check_gpus(group, control, device)
    group.leave()
    driver.init_error = driver.init_hangs = 0
