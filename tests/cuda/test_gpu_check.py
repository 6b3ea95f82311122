"""The check's verdicts on links. The stand-in fails any matmul, so that part is passed over here."""

import pytest
import torch

from forge_ray.engine import gpu_check
from forge_ray.engine.process_group import ProcessGroup, open_store
from forge_ray.errors import ForgeError
from tests.cuda.driver import driver

SYSTEM_ERROR = 2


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
        monkeypatch.setattr("forge_ray.engine.process_group.CONNECT_SECONDS", 1)
    store, device = open_store("127.0.0.1"), torch.device("cuda", 0)
    group = ProcessGroup(device, ("127.0.0.1", store.port))
    control = group.join(0, 1)
    for name, value in switches.items():
        setattr(driver, name, value)
    with pytest.raises(ForgeError, match=f"(?s)H100 80GB HBM3 GPU-.* on .*{cause}.*NCCL_SOCKET_IFNAME"):
        gpu_check.check_gpus(group, control, device)
    group.leave()
    driver.init_error = driver.init_hangs = 0
