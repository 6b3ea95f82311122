"""A dry run's plan: time, cost and advice for the hardware that the user names."""

import re
import subprocess
import sys

import pytest

from forge_ray.commands.planning.forecast import Forecast
from forge_ray.commands.planning.hardware import CARDS, Hardware
from forge_ray.commands.train import would_it_fit
from forge_ray.elastic.status import Machine
from forge_ray.errors import BadInput
from forge_ray.metrics.data_sheets import listed_peak
from forge_ray.train.layout import choose_layout, with_recomputation_settled
from forge_ray.train.memory import GIB
from tests.support.jobs import forge_ray
from tests.support.servers import CHECKOUT
from tests.train.test_layout import job_of

EIGHT = "llama-1b train.steps=40000 cluster.max_workers=8"


def plan_of(settings, count=8, per_node=1, first_step=0, **hardware):
    return "\n".join(Forecast(job_of(settings), Hardware(**hardware), count, per_node, first_step).lines())


def bills(text):
    found = re.findall(r"([\d,.]+) hours, which is ([\d,.]+) GPU-hours(?: and costs ([\d,.]+\d))?", text)
    return [[float(each.replace(",", "")) for each in bill if each] for bill in found]


def test_hours_and_cost_follow_from_the_work_the_traffic_and_the_price():
    compute = 32 * 2048 * 8_219_787_264 / (989e12 * 0.5)
    network = 2 * 7 / 8 * 2 * 1_235_814_400 * 8 / 10e9
    hours = 30_000 * (compute + network) / 3600
    text = plan_of(EIGHT, first_step=10_000, gbit=10, mfu=0.5, price=2.1)
    assert bills(text)[0] == pytest.approx([hours, 8 * hours, 8 * 2.1 * hours], rel=0.005)
    assert "at 50% MFU" in text
    assert "bound by the network, which takes 76%" in text
    assert "bound by its GPUs" in plan_of(EIGHT, per_node=8)


@pytest.mark.parametrize(
    ("settings", "hardware", "advice"),
    [
        (EIGHT, {}, "train.global_batch=1024 train.steps=10000"),
        (f"{EIGHT} train.sharding=full train.reshard=true train.micro_batch=1", {}, "train.sharding=auto"),
        (
            f"{EIGHT} train.activation_checkpointing=true",
            {"gbit": 1000},
            "train.activation_checkpointing=none",
        ),
        (EIGHT, {"gbit": 1000}, "cluster.max_workers=16"),
        (EIGHT, {"gbit": 0.1}, "cluster.max_workers=1"),
    ],
)
def test_the_advice_gives_what_it_promises(settings, hardware, advice):
    text = plan_of(settings, **hardware)
    assert f"\n{advice} would help most" in text
    count = job_of(f"{settings} {advice}").most_workers
    assert bills(plan_of(f"{settings} {advice}", count, **hardware))[0] == bills(text)[1]


def test_a_run_under_way_and_a_group_that_may_still_grow_get_no_such_advice():
    assert "global_batch" not in plan_of(EIGHT, first_step=1)
    assert "No single setting" in plan_of(EIGHT, count=1)


def test_blocks_are_recomputed_only_where_the_job_would_not_fit_otherwise():
    job = job_of("llama-8b cluster.min_workers=8 data.seq_len=8192")
    small, large = (Hardware(gpu).workers(8, 8) for gpu in ("A100-40GB", "H100"))
    groups = (small, large, large + [each._replace(node="other") for each in small])
    settled = [with_recomputation_settled(job, each).train.activation_checkpointing for each in groups]
    assert settled == [True, False, True]
    assert "Activation checkpointing is on" in choose_layout(job, small).explanation
    off = job_of("llama-8b cluster.min_workers=8 data.seq_len=8192 train.activation_checkpointing=false")
    with pytest.raises(BadInput, match=r"train\.activation_checkpointing=true"):
        choose_layout(off, small)


@pytest.mark.parametrize("typed", ["a100-40gb", "A100 40 GB", "NVIDIA A100_40GB"])
def test_a_card_is_found_however_it_is_typed(typed):
    assert Hardware(typed).gpu == "A100-40GB"


def test_every_card_with_bf16_has_a_peak():
    assert all(listed_peak(card.name) for card in CARDS.values() if card.has_bf16)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--dry-run --gpu A100", "Choose from A100-40GB, A100-80GB."),
        ("--dry-run --mfu 40", "--mfu must be between 0.001 and 1"),
        ("--dry-run --gbit nan", "--gbit must be between"),
        ("--dry-run --gpus-per-node 0", "--gpus-per-node must be between"),
        ("--dry-run --gpu T4 train.dtype=bfloat16", "the T4 has no bf16"),
        ("--price 2", "--price only describes a plan, so it needs --dry-run"),
    ],
)
def test_bad_options_are_refused_by_name(options, message, tmp_path):
    result = forge_ray("train", f"run.storage={tmp_path}", *options.split())
    assert (result.returncode, message in result.stderr) == (2, True), result.stderr


def test_a_recipe_without_data_is_planned_at_its_real_size(tmp_path):
    options = f"--gpu=L40S run.storage={tmp_path} --dry-run --gpus-per-node 4 train.steps=5000 --price 1"
    text = subprocess.check_output(
        [sys.executable, CHECKOUT / "jobs/llama_1b.py", *options.split()], text=True
    )
    for figure in ("parameters: 1,235,814,400", "524,288 a step", "5,000 steps take", "2 replicas of 4"):
        assert figure in text


def test_a_trial_says_whether_the_real_job_would_fit():
    gpu = Machine("node", "host", "10.0.0.1", 1, gpu_name="L4", gpu_bytes=22 * GIB)
    assert "would fit on these nodes" in would_it_fit(job_of("llama-135m"), [(gpu, 1)])
    assert "It would fit with cluster.min_workers=" in would_it_fit(job_of("llama-3b"), [(gpu, 1)])


def test_a_trial_may_be_cut_shorter_than_its_warm_up(tmp_path):
    command = [sys.executable, CHECKOUT / "jobs/llama_1b.py", f"run.storage={tmp_path}", "train.steps=2"]
    assert "llama-1b-trial" in subprocess.check_output([*command, "--dry-run"], text=True)
