"""What a job means for an existing run, and what is refused, with no cluster."""

import re
import shlex
import shutil
import tomllib

import pytest

from forge_ray.cli.job_file import job_from_arguments
from forge_ray.cluster import connect
from forge_ray.commands.dry_run import describe
from forge_ray.commands.plan import make_plan
from forge_ray.commands.provenance import code_changes, make_record, write_files
from forge_ray.config import Job
from forge_ray.engine.machine import GIB, Machine, fitted
from forge_ray.errors import BadInput
from forge_ray.runs import succeed
from tests.support.jobs import forge_ray
from tests.support.saved_state import random_tensors, save


@pytest.fixture
def plan(tmp_path):
    return lambda *settings: make_plan(
        job_from_arguments([f"run.storage={tmp_path}", "train.steps=100", *settings])
    )


def as_if_trained(plan, *steps, ending="stopped"):
    submission = succeed(plan.run, plan.earlier, make_record(plan, None))
    write_files(submission, plan, None)
    for step in steps:
        save(submission, step, random_tensors(step))
    submission.end(ending)


def dataset(tmp_path, name, word):
    (tmp_path / f"{name}.txt").write_text(f"{word} " * 2000)
    prepared = forge_ray(
        "prepare", tmp_path / f"{name}.txt", "--output", tmp_path / name, "--tokenizer", "bytes"
    )
    assert prepared.returncode == 0, prepared.stderr
    return tmp_path / name


@pytest.mark.parametrize(
    "change",
    [
        "cluster.min_workers=4",
        "train.micro_batch=1",
        "metrics.enable_wandb=true",
        "checkpoint.keep=9",
        "train.steps=500",
        "data.skip_steps=[[51,60]]",
    ],
)
def test_a_change_that_leaves_the_past_alone_resumes(plan, change):
    as_if_trained(plan(), 50)
    assert plan(change).resume_step == 50


@pytest.mark.parametrize(
    "change",
    [
        "optimizer.lr=0.1",
        "train.global_batch=4",
        "run.seed=1",
        "data.seq_len=64",
        "data.skip_steps=[[40,60]]",
    ],
)
def test_a_change_of_meaning_is_refused_with_a_fork_command_that_works(plan, change):
    as_if_trained(plan(), 25, 50)
    with pytest.raises(BadInput, match=re.escape(change.partition("=")[0])) as refusal:
        plan(change)
    fork = make_plan(job_from_arguments(shlex.split(str(refusal.value).partition("forge-ray train ")[2])))
    assert (fork.fork_source.step, fork.origin.position, fork.job.run.name) == (50, 400, "tiny-fork")
    assert fork.job.model_dump(exclude={"run"}) == plan("run.name=new", change).job.model_dump(
        exclude={"run"}
    )


def test_another_shape_can_be_neither_resumed_nor_forked(plan):
    as_if_trained(parent := plan(), 50)
    with pytest.raises(BadInput, match=r"(?s)model.n_layers.*another run.name to start anew"):
        plan("model.n_layers=5")
    with pytest.raises(BadInput, match=r"needs model\.n_layers="):
        plan("run.name=child", f"run.fork_from={parent.run}", "model.n_layers=5")


def test_a_run_past_its_decay_is_extended_by_a_fork_from_before_it(plan):
    as_if_trained(plan(), 70, 100, ending="finished")
    assert plan().is_finished
    with pytest.raises(BadInput, match=r"(?s)train.steps.*learning rates.*tiny@70"):
        plan("train.steps=200")


def test_a_run_that_never_made_a_step_may_be_given_anything(plan):
    as_if_trained(plan(), ending="failed")
    assert plan("model.n_layers=5").resume_step is None


def test_data_counts_by_its_contents_and_can_be_switched_on_purpose(plan, tmp_path):
    first, second = dataset(tmp_path, "first", "one"), dataset(tmp_path, "second", "two")
    as_if_trained(plan(f"data.path={first}"), 50)
    moved = shutil.move(first, tmp_path / "moved")
    assert plan(f"data.path={moved}").resume_step == 50
    with pytest.raises(BadInput, match=r"other settings: data\.path"):
        plan(f"data.path={second}")
    assert plan(f"data.path={moved}", f"data.switch_path={second}", "data.switch_step=51").resume_step == 50
    with pytest.raises(BadInput, match=r"data\.switch_step"):
        plan(f"data.path={moved}", f"data.switch_path={second}", "data.switch_step=50")


def test_changed_code_is_noticed(plan):
    old, new = make_record(plan(), b"a = 1"), make_record(plan(), b"a = 2")
    assert code_changes(old, old) == []
    assert code_changes(old | {"source_sha256": ""}, new) == ["forge-ray's source", "the job file"]


def test_a_dry_run_is_a_job_file_with_its_figures_and_writes_nothing(plan, tmp_path):
    big = plan("model.preset=llama-1b", "model.vocab_size=128256", "cluster.max_workers=8")
    text = describe(big)
    assert Job.model_validate(tomllib.loads(text)) == big.job
    for figure in (
        "1,235,814,400",
        "epochs",
        "checkpoint: 13.8 GiB",
        "at 1 worker",
        "at 8 worker",
        "would start",
    ):
        assert figure in text
    assert list(tmp_path.iterdir()) == []
    as_if_trained(plan(), 50)
    assert describe(plan()).endswith("from step 50")


def test_output_in_rays_temporary_folder_is_refused(plan, tmp_path, monkeypatch):
    upload = tmp_path / "session/runtime_resources/working_dir_files/_ray_pkg_1"
    upload.mkdir(parents=True)
    monkeypatch.chdir(upload)
    with pytest.raises(BadInput, match="which Ray deletes"):
        plan("run.storage=runs")
    assert "_ray_pkg_" not in make_plan(Job()).run.uri


def test_a_model_that_cannot_fit_is_refused_with_need_have_and_a_worker_count_that_fits(plan):
    gpu = Machine("node", "host", "10.0.0.1", 1, gpu_name="H100", gpu_bytes=80 * GIB)
    settings = ["model.preset=llama-8b", "data.seq_len=2048"]
    with pytest.raises(BadInput, match=r"needs [\d.]+ GiB and has 80.0 GiB") as refusal:
        fitted(plan(*settings).job, gpu, 0, 1)
    advice = re.search(r"Try (cluster.min_workers=\d+)", str(refusal.value))[1]
    assert fitted(plan(*settings, advice).job, gpu, 0, 1).train.micro_batch >= 1


def test_storage_that_a_node_cannot_see_is_refused(plan):
    stranger = Machine("node", "worker-3", "10.0.0.1", 1, unseen_paths=["/home/me/forge-runs/.probe"])
    with pytest.raises(BadInput, match=r"worker-3 cannot see /home/me/forge-runs.*share run.storage"):
        fitted(plan().job, stranger, 64 * GIB, 1)


def test_another_ray_is_refused(monkeypatch):
    monkeypatch.setattr(connect, "version", lambda _: "2.6.1")
    with pytest.raises(BadInput, match=r"needs Ray 2\.61, not 2\.6\.1"):
        connect.check_ray_version()


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("train.stpes=5", "Did you mean train.steps?"),
        ("train.steps=soon", "train.steps"),
        ("data.path=/no/such/data", "data.path"),
        ("model.vocab_size=100", "model.vocab_size (100) is smaller"),
        ("missing.toml", "missing.toml"),
        ("run.storage=/proc/runs", "run.storage: cannot write"),
    ],
)
def test_bad_input_exits_with_2_and_one_line(tmp_path, argument, message):
    result = forge_ray("train", argument, cwd=tmp_path)
    assert (result.returncode, len(result.stderr.splitlines())) == (2, 1), result.stderr
    assert message in result.stderr
