import pytest

from forge_ray.runs import submit
from forge_ray.storage import Folder


@pytest.fixture
def submission(tmp_path):
    return submit(Folder(tmp_path / "run"), {})
