"""What a job means for an existing run, and what is refused, with no cluster."""

import re
import shlex
import shutil
import tomllib

import pytest

from forge_ray.cli.job_file import job_from_arguments
from forge_ray.cluster import connect
from forge_ray.commands.plan import make_plan
from forge_ray.commands.planning.dry_run import describe
from forge_ray.commands.planning.provenance import code_changes, make_record
from forge_ray.config import Job
from forge_ray.elastic.status import Machine
from forge_ray.errors import BadInput
from forge_ray.metrics.trackers.base import run_info
from forge_ray.train.admission import Admission
from forge_ray.train.memory import GIB
from forge_ray.train.optimizers.schedule import learning_rate
from tests.support.datasets import dataset_of
from tests.support.jobs import forge_ray
from tests.support.plans import as_if_trained
from tests.support.servers import CHECKOUT


@pytest.fixture
def plan(tmp_path):
    return lambda *settings, trust=False: make_plan(
        job_from_arguments([f"run.storage={tmp_path}", "train.steps=100", *settings], trust), trust
    )


def dataset(tmp_path, name, word):
    return dataset_of(tmp_path, name, [f"{word} " * 2000])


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


def test_a_run_that_was_fully_sharded_resumes_under_the_default(plan):
    as_if_trained(plan("train.sharding=full"), 50)
    resumed = plan()
    assert (resumed.resume_step, resumed.job.train.sharding) == (50, "auto")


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


def test_a_fork_that_extends_a_finished_run_warms_up_again(plan):
    as_if_trained(parent := plan(), 80, 90, 100, ending="finished")
    settings = ["run.name=longer", f"run.fork_from={parent.run}", "train.steps=200"]
    fork = plan(*settings)
    rates = [learning_rate(fork.job, step) for step in (100, 101, 110, 120, 160, 200)]
    assert rates == pytest.approx([3e-4, 4.35e-4, 1.65e-3, 3e-3, 3e-3, 3e-4])
    as_if_trained(fork, 110)
    assert plan(*settings).job == fork.job
    same = plan("run.name=same", f"run.fork_from={fork.run}", "train.steps=200")
    assert same.job.optimizer == fork.job.optimizer
    for step, steps in ((80, 200), (90, 100)):  # before the decay, and along it
        job = plan("run.name=other", f"run.fork_from={parent.run}@{step}", f"train.steps={steps}").job
        assert job.optimizer == parent.job.optimizer


def test_a_warm_up_always_reaches_its_peak(plan, tmp_path):
    with pytest.raises(BadInput, match="never reach"):
        plan("optimizer.warmup_steps=101")
    (tmp_path / "job.toml").write_text("[train]\nsteps = 5000\n[optimizer]\nwarmup_steps = 500\n")
    cut = job_from_arguments([f"{tmp_path}/job.toml", f"run.storage={tmp_path}", "train.steps=10"])
    assert make_plan(cut).job.optimizer == plan("train.steps=10").job.optimizer
    assert learning_rate(plan("train.steps=10").job, 5) == 3e-3


def test_the_default_rate_suits_the_model_and_stays_with_the_run(plan):
    assert [plan(f"model.preset={name}").job.optimizer.lr for name in ("tiny", "llama-8b")] == [3e-3, 2.8e-4]
    as_if_trained(parent := plan("optimizer.lr=0.01"), 50)
    assert plan().job.optimizer.lr == 0.01
    continued = ["run.name=child", f"model.init_from={parent.run}"]
    assert plan(*continued).job.optimizer.lr == 3e-4
    assert plan(*continued, "optimizer.lr=0.003").job.optimizer.lr == 3e-3


def test_a_run_to_start_from_is_resolved_once_to_a_step(plan):
    as_if_trained(parent := plan(), 50)
    settings = ["run.name=child", f"model.init_from={parent.run}"]
    as_if_trained(child := plan(*settings), 10)
    assert child.job.model.init_from == f"{parent.run}@50"
    as_if_trained(plan(), 60)
    assert plan(*settings).job == child.job
    with pytest.raises(BadInput, match=r"other settings: model\.init_from"):
        plan("run.name=child", f"model.init_from={parent.run}@60")
    shutil.rmtree(parent.run.uri)
    assert plan(*settings).job == child.job


def test_a_changed_helper_module_is_a_changed_model(plan, tmp_path):
    (tmp_path / "mine.py").write_text("import gains\n" + (CHECKOUT / "jobs/own_model.py").read_text())
    (tmp_path / "gains.py").write_text("GAIN = 1")
    block = f"model.block={tmp_path}/mine.py:ParallelBlock"
    as_if_trained(parent := plan(block), 50)
    continued = [block, "run.name=child", f"model.init_from={parent.run}"]
    as_if_trained(plan(*continued), 10)
    (tmp_path / "gains.py").write_text("GAIN = 2")
    for settings in ([block], continued):
        with pytest.raises(BadInput, match="the code of your model"):
            plan(*settings)
    fork = plan("run.name=fork", f"run.fork_from={parent.run}", trust=True)
    assert fork.job.model.modules == {"gains.py": "GAIN = 1"}


def test_a_models_code_is_not_sent_to_trackers(plan):
    submission = as_if_trained(plan(f"model.block={CHECKOUT}/jobs/own_model.py:ParallelBlock"))
    config = run_info(submission).config
    assert config["model.block"] == "ParallelBlock"
    assert "INITIAL_SCALE" not in str(config)


def test_code_that_a_run_stores_runs_only_when_trusted(plan, tmp_path):
    sign, data = tmp_path / "ran", dataset(tmp_path, "text", "one")
    code = (CHECKOUT / "jobs/own_model.py").read_text()
    (tmp_path / "mine.py").write_text(f"{code}\nopen({str(sign)!r}, 'w').close()\n")
    as_if_trained(parent := plan(f"model.block={tmp_path}/mine.py:ParallelBlock"), 50)
    sign.unlink()
    new = [f"run.storage={tmp_path}", "run.name=new", "--dry-run"]
    for command in (
        ["eval", parent.run, "--data", data],
        ["train", f"run.fork_from={parent.run}", *new],
        ["train", f"model.init_from={parent.run}", *new],
        ["train", f"{parent.run}/config.toml", *new],
    ):
        refused = forge_ray(*command)
        assert (refused.returncode, "--trust-code" in refused.stderr, sign.exists()) == (2, True, False)
    assert (forge_ray(*command, "--trust-code").returncode, sign.exists()) == (0, True)


def test_evaluation_with_nothing_held_out_is_refused(plan, tmp_path):
    with pytest.raises(BadInput, match="nothing is held out in text"):
        plan(f"data.path={dataset(tmp_path, 'text', 'one')}", "eval.every_steps=10")


@pytest.mark.parametrize(
    "address", ["http://127.0.0.1:8265", "ray://127.0.0.1:10001", "127.0.0.1:99999", " "]
)
def test_an_address_that_is_not_a_heads_is_refused(address, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", address)
    with pytest.raises(BadInput, match="HOST:PORT"), connect.connected():
        pass


def test_a_private_cluster_is_not_started_far_beyond_the_machine(monkeypatch):
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    with pytest.raises(BadInput, match="ask for 10,000 CPUs"), connect.connected(10_000):
        pass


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
        "8 replicas of 1 worker",
        "1.7 GiB of buffers and none of the object store",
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
        Admission(plan(*settings).job).check(gpu, 1)
    advice = re.search(r"fit with (cluster.min_workers=\d+)", str(refusal.value))[1]
    assert Admission(plan(*settings, advice).job).admit(gpu, 1)


def test_storage_that_a_node_cannot_see_is_refused(plan):
    stranger = Machine("node", "worker-3", "10.0.0.1", 1, unseen_paths=["/home/me/forge-runs/.probe"])
    with pytest.raises(BadInput, match=r"worker-3 cannot see /home/me/forge-runs.*share run.storage"):
        Admission(plan().job).check(stranger, 1)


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
        ("\x1b[2Jmissing.toml", "[2Jmissing.toml"),
        ("run.storage=/proc/runs", "run.storage: cannot write"),
    ],
)
def test_bad_input_exits_with_2_and_one_line(tmp_path, argument, message):
    result = forge_ray("train", argument, cwd=tmp_path)
    assert (result.returncode, len(result.stderr.splitlines())) == (2, 1), result.stderr
    assert message in result.stderr
    assert "\x1b" not in result.stderr
