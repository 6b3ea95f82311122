import os
import runpy

import pytest

from forge_ray.config.parse import updated
from forge_ray.models.shape import parameter_count, resolve_model
from forge_ray.train.memory import USABLE_SHARE, device_bytes
from tests.support.servers import CHECKOUT


@pytest.mark.parametrize(
    ("name", "vocabulary", "billion_parameters", "billion_tokens"),
    [("llama_8b", 128_256, 8.03, 168), ("dclm_1b", 50_277, 1.44, 28.8), ("moe_small", 50_257, 0.55, 5.24)],
)
def test_a_recipe_has_its_stated_size_and_fits_its_fewest_gpus(
    name, vocabulary, billion_parameters, billion_tokens
):
    file = CHECKOUT / f"jobs/{name}.py"
    assert os.access(file, os.X_OK)
    names = runpy.run_path(str(file))
    job = names["recipe"]()
    job = job.model_copy(update={"model": resolve_model(job.model, vocabulary)})
    assert parameter_count(job.model) == pytest.approx(billion_parameters * 1e9, rel=0.005)
    tokens = job.train.steps * job.train.global_batch * job.data.seq_len
    assert tokens == pytest.approx(billion_tokens * 1e9, rel=0.005)
    assert device_bytes(job, job.cluster.min_workers, 1, "cuda") < USABLE_SHARE * 80e9
    assert updated(job, names["TRIAL"]).run.name != job.run.name
