"""The supervisor's judgements, which need no cluster."""

import pytest
from forge_ray.cluster.budget import CRASHES_OF_A_BUG, Budget
from forge_ray.cluster.growth import Growth
from forge_ray.cluster.hangs import find_hang
from forge_ray.cluster.messages import Status
from forge_ray.cluster.offenders import SLOW_SECONDS, Offenders

from forge_ray.cluster.worker import gpu_index
from forge_ray.elastic.worker.progress import Phase
from forge_ray.storage import Folder
from forge_ray.train.admission import Machine


def stepping(stalled=0, collectives=9, step_seconds=0.1, phase=Phase.STEPPING):
    return Status(phase=phase, seconds_in_phase=stalled, collectives=collectives, step_seconds=step_seconds)


def gpu(number, node="node-a", name="H100"):
    return Machine(node, "host", "10.0.0.1", 1, gpu_name=name, gpu_uuid=f"GPU-{node}-{number}")


def test_a_silent_rank_is_named():
    hang = find_hang([stepping(9), stepping(), stepping(9)], [0, 9, 0], 0)
    assert (hang.ranks, hang.answers) == ([1], False)


def test_a_rank_that_answers_is_named_by_the_collective_it_never_entered():
    hang = find_hang([stepping(30), stepping(30), stepping(30, collectives=8)], [0, 0, 0], 0)
    assert (hang.ranks, hang.answers) == ([2], True)


def test_nobody_is_blamed_when_all_wait_in_one_collective():
    assert find_hang([stepping(30), stepping(30)], [0, 0], 0).ranks == []


def test_the_bound_follows_the_step_time():
    assert find_hang([stepping(100, step_seconds=30)] * 2, [0, 100], 0) is None
    assert find_hang([stepping(400, step_seconds=30)] * 2, [0, 0], 0)


@pytest.mark.parametrize("phase", [phase for phase in Phase if phase != Phase.STEPPING])
def test_one_rank_that_compiles_evaluates_or_saves_excuses_the_group(phase):
    assert find_hang([stepping(600), stepping(600, phase=phase)], [0, 0], 0) is None
    assert find_hang([stepping(4000), stepping(4000, phase=phase)], [0, 0], 0)


def test_an_error_is_a_bug_only_after_a_try_without_its_rank():
    budget = Budget()
    verdicts = [budget.count(6, f"cause {n}", "gpu", is_error=True, has_spare=True) for n in range(3)]
    assert verdicts == ["retry", "retry without the suspect", "give up"]
    assert budget.first_cause == "cause 0"


def test_a_crash_that_never_lets_the_run_advance_ends_it():
    budget = Budget()
    verdicts = [
        budget.count(6, "died", "gpu", is_error=False, has_spare=False) for _ in range(CRASHES_OF_A_BUG)
    ]
    assert verdicts == ["retry"] * (CRASHES_OF_A_BUG - 1) + ["give up"]


def test_redoing_old_steps_is_not_getting_past_an_error():
    budget = Budget()
    budget.count(60, "error", "gpu", is_error=True, has_spare=False)
    assert not any(budget.is_passed(step) for step in range(62))
    assert budget.is_passed(70)


def test_a_device_is_shunned_at_its_third_fault_also_by_the_next_job(tmp_path):
    offenders = Offenders(Folder(tmp_path))
    for count in (1, 2, 3):
        offenders.add(gpu(0), "died").join()
        assert offenders.shuns(gpu(0)) == (count == 3)
    later = Offenders(Folder(tmp_path))
    assert later.shuns(gpu(0))
    assert not later.shuns(gpu(1))


def test_a_node_is_shunned_when_three_of_its_devices_fail(tmp_path):
    offenders = Offenders(Folder(tmp_path))
    for number in range(3):
        offenders.add(gpu(number), "died").join()
    assert offenders.shuns(gpu(7))
    assert not offenders.shuns(gpu(0, node="node-b"))


def test_only_lasting_slowness_among_equals_counts(tmp_path):
    offenders = Offenders(Folder(tmp_path))
    healthy = [(gpu(0), 1.0), (gpu(1), 1.05), (gpu(2, name="A100"), 3.0)]
    slow = [*healthy, (gpu(3), 1.6)]
    assert offenders.lastingly_slow(slow, 0) == []
    assert offenders.lastingly_slow([*healthy, (gpu(3), 1.0)], SLOW_SECONDS / 2) == []
    assert offenders.lastingly_slow(slow, SLOW_SECONDS) == []
    assert offenders.lastingly_slow(slow, 2 * SLOW_SECONDS) == [gpu(3)]


def test_nodes_that_come_and_go_quickly_are_soon_ignored():
    growth, joins = Growth(), 0
    for arrival in range(0, 500, 20):  # each stays for 12 s
        if growth.admits(node_age=12, now=arrival + 12):
            joins += 1
            growth.node_left(lifetime=12, now=arrival + 12)
    assert joins == 2
    assert growth.admits(node_age=30, now=500)


def test_a_costly_regroup_is_paid_back_before_the_next_by_choice():
    growth = Growth()
    growth.regrouped(seconds=5, now=100)
    assert not growth.admits(node_age=1000, now=120)
    assert growth.admits(node_age=1000, now=150)


@pytest.mark.parametrize(
    ("assigned", "mask", "index"),
    [([3], None, 3), (["3"], "2,3", 1), ([0], "1,0", 1), (["GPU-b"], "GPU-a,GPU-b", 1), ([], None, None)],
)
def test_a_worker_finds_its_own_gpu_under_any_mask(assigned, mask, index):
    assert gpu_index(assigned, mask) == index
