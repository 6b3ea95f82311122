"""Runs store their model's code, so what it imports must stay.

own-model-source.txt is what forge-ray 0.1.0 stored for its jobs/own_model.py. Never write it anew.
"""

from dataclasses import replace
from importlib import import_module
from pathlib import Path

import pytest

from forge_ray.cli.job_file import job_from_arguments
from forge_ray.commands.plan import make_plan
from forge_ray.config import Model
from forge_ray.model.llama import Block
from forge_ray.models.custom.source import has_same_code
from forge_ray.models.shape import resolve_model
from tests.support.plans import as_if_trained

HERE = Path(__file__).parent


@pytest.mark.parametrize(
    ("module", "names"),
    [
        ("layers", "INIT_STD Attention FeedForward Positions Projection rotary_table rotate swiglu"),
        ("llama", "Block Llama"),
        ("attention", "Documents attend"),
        ("moe", "Experts"),
        ("sizes", "Sizes sizes_of"),
    ],
)
def test_the_released_names_are_there(module, names):
    assert set(names.split()) <= set(vars(import_module(f"forge_ray.model.{module}")))


def test_a_run_of_the_released_example_resumes_with_todays_file_and_with_its_stored_code(tmp_path):
    settings = [f"run.storage={tmp_path}", f"model.block={HERE.parents[1]}/jobs/own_model.py:ParallelBlock"]
    today = make_plan(job_from_arguments(settings))
    released = today.job.model.model_copy(
        update={"source": (HERE / "own-model-source.txt").read_text(), "modules": None}
    )
    as_if_trained(replace(today, job=today.job.model_copy(update={"model": released})), 3)
    assert make_plan(job_from_arguments(settings)).resume_step == 3
    stored = job_from_arguments([f"{today.run}/config.toml"], trust_code=True)
    assert make_plan(stored, trust_code=True).resume_step == 3


def test_a_built_in_class_is_stored_under_its_released_name():
    released = Model(block="forge_ray.model.llama:Block")
    assert has_same_code(released, resolve_model(Model(block=Block), 257))
