import tomllib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import ValidationError

from forge_ray.config import Data, Job, Train
from forge_ray.config.parse import (
    explain,
    flatten,
    parse_assignments,
    parse_toml,
    to_assignment,
    to_toml,
    updated,
)
from forge_ray.errors import BadInput


def from_arguments(*arguments):
    return updated(Job(), parse_assignments(arguments))


def test_python_toml_and_arguments_set_the_same_fields():
    in_python = Job(train=Train(steps=10_000, compile=False), data=Data(path={"a": 3, "b": 1}))
    toml = b'[train]\nsteps = 10_000\ncompile = false\n[data]\npath = {"a" = 3, "b" = 1}\n'
    assert updated(Job(), parse_toml(toml, "job.toml")) == in_python
    assert from_arguments("train.steps=10_000", "train.compile=False", "data.path={a=3,b=1}") == in_python


@pytest.mark.parametrize("name", ["123", "1e3", "true", "none", "[x]", "a=b", "größe 1"])
def test_text_stays_text(name):
    assert from_arguments(f"run.name={name}").run.name == name


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("train.stpes=5", "There is no setting train.stpes. Did you mean train.steps?"),
        ("lr=0.1", "There is no setting lr. Did you mean optimizer.lr?"),
        ("train.lr=0.1", "Did you mean optimizer.lr?"),
        ("train.steps=many", "train.steps: should be a valid integer"),
        ("train.steps=0", "train.steps: should be greater than 0, not '0'."),
        ("optimizer.lr=nan", "optimizer.lr: should be a finite number"),
        ("train.dtype=fp16", "'auto', 'bfloat16' or 'float32', not 'fp16'"),
        ("data.path={a=-1}", "data.path: should be greater than 0, not -1."),
        ("data.skip_steps=[[1,", "data.skip_steps: '[[1,' is not a TOML list"),
        ("run.name=../x", "run.name: must be one folder name"),
        ("run.storage=/runs/\udcff", "run.storage: is not valid UTF-8"),
        (f"checkpoint.keep={10**30}", "checkpoint.keep: is too large"),
        ("data.skip_steps=[[1,2]]\nlr=3", "is not a TOML list"),
        ("steps", "Write section.field=value"),
    ],
)
def test_a_bad_argument_is_named_in_one_line(argument, message):
    with pytest.raises(BadInput) as refusal:
        from_arguments(argument)
    assert message in str(refusal.value)
    assert "\n" not in str(refusal.value)


def test_a_range_upside_down_names_both_ends():
    with pytest.raises(BadInput, match=r"min_workers \(4\) is above max_workers \(2\)"):
        from_arguments("cluster.min_workers=4", "cluster.max_workers=2")


def test_a_mistake_in_a_job_file_reads_like_one_on_the_command_line():
    with pytest.raises(ValidationError) as error:
        Train(stpes=5)
    assert str(explain(error.value)) == "There is no setting train.stpes. Did you mean train.steps?"


def test_toml_from_windows_gives_the_same_job():
    assert parse_toml(b"\xef\xbb\xbf[train]\r\nsteps = 7\r\n", "job.toml") == {"train.steps": 7}


@pytest.mark.parametrize(
    ("toml", "message"),
    [
        (b"[train]\nsteps = true", "train.steps: is not a switch"),
        (b"steps = 5", "Did you mean train.steps?"),
        (b"[train]\nsteps = = 5", "line 2"),
        ("[train]".encode("utf-16"), "not UTF-8"),
        (b"", "sets nothing"),
        ("[train]\nsteps =\xa05".encode(), r"steps =\\xa05"),
        (b"a = " + b"[" * 5000, "nested"),
        (b"a." * 100_000 + b"a = 1", "nested"),
        (b"a = {" + b'"\\"".' * 100_000 + b"a = 1}", "nested"),
        (b"[train]\nsteps = " + b"9" * 5000, "not valid TOML"),
        (b"[train]\nsteps = 0x" + b"f" * 5000, "too large"),
        (b"#" * (2**20 + 1), "larger than"),
        (b'[model]\nmodules = {"../outside.py" = ""}', "model.modules"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_toml_names_the_cause(toml, message):
    with pytest.raises(BadInput, match=message):
        updated(Job(), parse_toml(toml, "job.toml"))


@settings(derandomize=True, max_examples=60, deadline=None)
@given(
    weights=st.dictionaries(st.text(min_size=1), st.floats(0.001, 1e6), min_size=1, max_size=3),
    lr=st.floats(1e-9, 10),
    exclude=st.lists(st.text(), max_size=2),
)
def test_a_job_survives_being_written_as_toml_or_as_arguments(weights, lr, exclude):
    job = updated(
        Job(),
        {"data.path": weights, "optimizer.lr": lr, "cluster.exclude": exclude, "data.skip_steps": [[3, 4]]},
    )
    assert Job.model_validate(tomllib.loads(to_toml(job))) == job
    assert from_arguments(*(to_assignment(key, value) for key, value in flatten(job).items())) == job


def test_a_carriage_return_survives_being_written_as_toml():
    job = from_arguments("model.source=a = 1\r\nb = 2")
    assert Job.model_validate(tomllib.loads(to_toml(job))) == job
