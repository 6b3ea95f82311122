import itertools
import re
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from forge_ray.commands.planning.hardware import Hardware
from forge_ray.config import Job
from forge_ray.config.parse import parse_assignments, updated
from forge_ray.elastic.status import Machine
from forge_ray.errors import BadInput
from forge_ray.metrics.data_sheets import listed_peak
from forge_ray.models.shape import parameter_count, resolve_model
from forge_ray.train.admission import Admission
from forge_ray.train.layout import (
    WorkerSpec,
    choose_layout,
    warm_up_rows,
    with_recomputation_settled,
    workers_like,
)
from forge_ray.train.memory import GIB, USABLE_SHARE, device_bytes

(H100,) = Hardware().workers(1, 1)


def job_of(text):
    job = updated(
        Job(), parse_assignments(f"data.seq_len=2048 train.global_batch=256 model.preset={text}".split())
    )
    return job.model_copy(update={"model": resolve_model(job.model, 128_256)})


def nodes(*counts, gib=80, device_type="cuda"):
    sizes = gib if isinstance(gib, list) else [gib] * len(counts)
    return [
        WorkerSpec(f"node-{number}", device_type, int(size * GIB))
        for number, (count, size) in enumerate(zip(counts, sizes, strict=True))
        for _ in range(count)
    ]


def shape(job, workers):
    return [(len(each.ranks), each.reshards) for each in choose_layout(job_of(job), workers).replicas]


@pytest.mark.parametrize(
    ("job", "workers", "replicas"),
    [
        ("llama-1b", nodes(1, 1, 1), [(1, False)] * 3),
        ("llama-135m", nodes(2, 1, device_type="cpu"), [(2, True), (1, False)]),
        ("llama-8b", nodes(8, 7), [(8, True), (7, True)]),
        ("llama-8b", nodes(8, 1, 8), [(9, False), (8, True)]),
        ("llama-8b", nodes(1, 8, 8), [(9, False), (8, True)]),
        ("llama-8b train.reshard=true", nodes(*[1] * 7), [(3, True), (4, True)]),
        ("llama-8b", nodes(*[1] * 8, gib=40), [(8, True)]),
        ("llama-1b train.sharding=full", nodes(2, 2), [(4, False)]),
        ("llama-1b train.sharding=full train.reshard=true", nodes(2, 2), [(4, True)]),
        ("llama-8b train.sharding=hybrid", nodes(8, 8), [(8, True)] * 2),
    ],
)
def test_replicas_stay_within_nodes_where_they_can(job, workers, replicas):
    assert shape(job, workers) == replicas


def test_a_replica_takes_more_nodes_if_it_can_then_gather_once_a_step():
    workers = nodes(*[1] * 24)
    chosen, fewest = (
        choose_layout(job_of(f"llama-8b {each}"), workers) for each in ("", "train.reshard=true")
    )
    assert 1 < len(chosen.replicas) < len(fewest.replicas)
    assert chosen.sent_bytes < fewest.sent_bytes
    assert "once a step" in chosen.explanation


@settings(derandomize=True, deadline=None)
@given(
    st.sampled_from(["llama-135m", "llama-1b", "llama-3b", "llama-8b"]),
    st.sampled_from(["", "train.micro_batch=2", "train.reshard=false", "train.sharding=hybrid"]),
    st.lists(st.tuples(st.integers(1, 8), st.sampled_from([15, 22, 40, 80])), min_size=1, max_size=8),
)
def test_any_layout_covers_all_ranks_and_fits_each_card(preset, setting, kinds):
    job, workers = (
        job_of(f"{preset} {setting}"),
        nodes(*(each[0] for each in kinds), gib=[each[1] for each in kinds]),
    )
    try:
        layout = choose_layout(job, workers)
    except BadInput:
        return
    job = with_recomputation_settled(job, workers)
    assert [rank for each in layout.replicas for rank in each.ranks] == list(range(len(workers)))
    for ranks, resharding in layout.replicas:
        assert ranks.start == 0 or workers[ranks.start - 1].node != workers[ranks.start].node
        sums = min(layout.micro_batches[rank] for rank in ranks) < job.train.rows_per_rank(len(workers))
        step = {"resharding": resharding, "accumulates": sums, "exchanges": len(layout.replicas) > 1}
        for rank in ranks:
            need = device_bytes(job, len(ranks), layout.micro_batches[rank], "cuda", **step)
            assert need <= USABLE_SHARE * workers[rank].memory + 1


@pytest.mark.parametrize(("device_type", "per_node"), [("cuda", 1), ("cuda", 2), ("cpu", 1), ("cpu", 2)])
def test_a_node_keeps_its_replica_while_others_come_and_go(device_type, per_node):
    job, seen = job_of("llama-1b train.global_batch=16"), set()
    for gib in range(10, 100) if device_type == "cuda" else range(40, 130):
        groups = [nodes(*[per_node] * count, gib=gib, device_type=device_type) for count in (8, 3, 2, 1)]
        first = choose_layout(job, groups[0]).replicas[0]
        if len(first.ranks) == per_node:
            assert {choose_layout(job, each).replicas[0] for each in groups} == {first}
        seen.add(len(first.ranks) == per_node)
    assert seen == {True, False}


def test_each_card_gets_the_largest_even_micro_batch_that_fits_it():
    job = job_of("llama-1b train.global_batch=48")
    room_for_ten = device_bytes(job, 1, 10, "cuda") / USABLE_SHARE / GIB + 0.01
    assert choose_layout(job, nodes(1, 1, gib=[room_for_ten, 180])).micro_batches == [8, 24]
    assert choose_layout(job, nodes(1, gib=800, device_type="cpu")).micro_batches == [2]
    assert choose_layout(job_of("llama-1b train.micro_batch=5"), nodes(1, 1)).micro_batches == [5, 5]


def test_a_smaller_card_is_admitted_after_a_larger_one():
    admission = Admission(job_of("llama-1b"))
    for gib in (80, 40):
        job, spec = admission.admit(Machine("n", "h", "", 1, gpu_name="A100", gpu_bytes=gib * GIB), 4).args
        assert (job.train.micro_batch, job.train.dtype) == (None, "bfloat16")
        assert spec.memory == pytest.approx(gib * GIB, rel=0.01)


def test_traffic_and_step_time_are_predicted():
    job = job_of("llama-1b")
    count, workers = parameter_count(job.model), workers_like(H100, 8)
    layout = choose_layout(job, workers)
    assert H100.peak_tflops == listed_peak("NVIDIA H100 80GB HBM3")
    assert layout.sent_bytes == 2 * 7 / 8 * 2 * count
    assert layout.network_seconds == pytest.approx(1.38, abs=0.01)
    assert layout.step_seconds == pytest.approx(1.38 + 1.36, abs=0.02)
    assert choose_layout(job, workers, gbit=100).network_seconds == layout.network_seconds / 4
    resharded = job_of("llama-1b train.sharding=full train.reshard=true train.micro_batch=8")
    assert choose_layout(resharded, workers).sent_bytes == 32 * 7 / 8 * count
    alone = choose_layout(job, nodes(8))
    assert (alone.sent_bytes, alone.step_seconds) == (0, None)


@pytest.mark.parametrize(
    ("job", "workers", "advice"),
    [
        ("llama-8b train.sharding=hybrid", nodes(8, 1), "train.sharding=auto"),
        (
            "llama-1b train.micro_batch=64 train.activation_checkpointing=false",
            nodes(1),
            "train.micro_batch=1",
        ),
        ("llama-135m", nodes(32, gib=32, device_type="cpu"), "cluster.max_workers="),
    ],
)
def test_a_refusal_says_what_would_fit(job, workers, advice):
    with pytest.raises(BadInput, match=f"It would fit with .*{re.escape(advice)}"):
        choose_layout(job_of(job), workers)


@pytest.mark.parametrize("preset", ["llama-135m", "llama-1b", "llama-8b cluster.min_workers=8"])
@pytest.mark.parametrize(
    "setting", ["", "train.micro_batch=1", "train.micro_batch=3", "train.global_batch=20"]
)
def test_no_group_meets_rows_that_the_warm_up_did_not_compile(preset, setting):
    job = job_of(f"{preset} cluster.max_workers=16 {setting}")
    warmed = {each == 1 for each in warm_up_rows(job, H100)}
    for count, per_node in itertools.product(range(job.cluster.min_workers, 17), (1, 8)):
        layout = choose_layout(job, workers_like(H100._replace(node_slots=per_node), count))
        for micro_batch in set(layout.micro_batches):
            passes = -(-job.train.rows_per_rank(count) // micro_batch)
            fewest, most = (
                job.train.global_batch // count // passes,
                min(micro_batch, job.train.rows_per_rank(count)),
            )
            assert {fewest <= 1, most == 1} <= warmed


def test_a_roomy_card_compiles_once():
    assert len(warm_up_rows(job_of("llama-1b cluster.max_workers=8"), H100)) == 1


def test_a_thousand_workers_are_laid_out_without_torch():
    code = (
        "import sys; from forge_ray.config import Job; from forge_ray.models.shape import resolve_model;"
        "from forge_ray.commands.planning.forecast import Hardware, choose_layout;"
        "job = Job(model=resolve_model(Job().model, 257));"
        "assert len(choose_layout(job, Hardware().workers(1024, 1)).replicas) == 1024;"
        "sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
