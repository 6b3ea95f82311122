import pytest
import torch.distributed as dist

from forge_ray.runs import submit
from forge_ray.storage import Folder


@pytest.fixture
def submission(tmp_path):
    return submit(Folder(tmp_path / "run"), {})


@pytest.fixture
def group_of_one():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()
