"""The folder version-1 holds a dataset and two runs as forge-ray 0.1.0 wrote them. Never write it anew."""

import json
import shutil
from pathlib import Path

import pytest

from forge_ray.checkpoint.catalog import find
from forge_ray.checkpoint.reader import Reader
from forge_ray.cli.job_file import job_from_arguments
from forge_ray.commands.evaluate import print_evaluation
from forge_ray.commands.export import export_run
from forge_ray.commands.plan import make_plan
from forge_ray.commands.status import status
from forge_ray.data.stream import Stream
from forge_ray.errors import BadInput
from forge_ray.metrics.history import events, history
from forge_ray.storage import Folder
from forge_ray.train.engine import Engine
from tests.support.datasets import stored_texts
from tests.support.plans import as_if_trained
from tests.support.ranks import CPU, on_ranks

SETTINGS = (
    "run.storage=runs data.path=dataset data.seq_len=16 model.dim=4 model.n_layers=1 model.n_heads=2 "
    "model.n_kv_heads=1 model.ffn_dim=8 model.tie_embeddings=true train.steps=6"
)
OWN = ["run.name=own", "model.block=job.py:Mixer"]


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parent / "version-1", tmp_path / "moved"))


def plan(*settings):
    return make_plan(job_from_arguments([*SETTINGS.split(), *settings]))


def losses_from(job, step):
    engine, stream = Engine(job, CPU, 1), Stream(job)
    Reader(find(Folder(job.run_uri), step).source()).load(engine.state())
    return [engine.step(each, stream.batch(each, range(8))).wait().loss for each in range(step + 1, 7)]


def test_the_dataset_is_whole():
    assert sorted(stored_texts("dataset")) == sorted(f"{n} times {n} is {n * n}." for n in range(120))


@pytest.mark.parametrize("settings", [["run.name=plain"], OWN])
def test_a_run_opens_and_the_same_job_resumes_it_with_the_same_losses(settings, capsys):
    run = plan(*settings).run
    assert plan(*settings).is_finished
    assert (status(run)["state"], status(run)["step"]) == ("finished", 6)
    assert [event["step"] for event in events(run) if event["kind"] == "checkpoint"] == [3, 6]
    print_evaluation(run.uri, ["dataset"], None, None, as_json=True, trust_code=True)
    assert json.loads(capsys.readouterr().out)["eval/loss"] == pytest.approx(5.75, abs=0.05)
    assert "Exported step 6" in export_run(run.uri, "exported")

    logged = [row["train/loss"] for row in history(run, every_step=True)]
    find(run, 6).folder.delete_all()
    resumed = plan(*settings)
    assert resumed.resume_step == 3
    assert on_ranks(1, losses_from, resumed.job, 3)[0] == pytest.approx(logged[3:], abs=1e-5)
    as_if_trained(resumed)
    assert plan(*settings).job == resumed.job


@pytest.mark.parametrize(
    ("old", "new"),
    [("SCALE = 0.5", "SCALE = 0.6"), ("def recipe", "Mixer.forward = None\ndef recipe"), ("tanh", "relu")],
)
def test_a_run_that_stored_only_a_part_of_its_file_still_refuses_other_code(old, new):
    Path("job.py").write_text(Path("job.py").read_text().replace(old, new))
    with pytest.raises(BadInput, match="the code of your model"):
        plan(*OWN)
    arguments = ["runs/own/config.toml", "run.storage=runs", "data.path=dataset"]
    assert make_plan(job_from_arguments(arguments, trust_code=True)).resume_step == 6
