import os
from unittest import mock

import torch.distributed as dist

from forge_ray.elastic.status import CUDA_ENVIRONMENT
from tests.cuda.driver import is_loaded

# `make test-cuda` starts these over the stand-in driver.
collect_ignore_glob = [] if is_loaded() else ["test_*.py"]

if is_loaded():
    # This process gets the workers' NCCL backend. They must not inherit the choice, but make it themselves.
    with mock.patch.dict(os.environ, CUDA_ENVIRONMENT):
        dist.Backend._ensure_backend_registered("nccl")
