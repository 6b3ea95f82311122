"""Offences, quarantine and trials."""

from forge_ray.elastic.health import QUARANTINE_SECONDS, SLOW_SECONDS, TRIAL_SECONDS, Health
from forge_ray.elastic.status import Machine


def gpu(number, node="node-a", name="H100"):
    return Machine(node, "host", "10.0.0.1", 1, gpu_name=name, gpu_uuid=f"GPU-{node}-{number}")


def with_offences(*machines):
    health = Health()
    for machine in machines:
        health.blame(machine, "died", 100)
    return health


def test_a_device_is_quarantined_at_its_third_fault_also_by_the_next_job():
    assert not with_offences(gpu(0), gpu(0)).quarantine_left(gpu(0), 100)
    later = Health(with_offences(*[gpu(0)] * 3).offences)
    assert later.quarantine_left(gpu(0), 100) == QUARANTINE_SECONDS
    assert not later.quarantine_left(gpu(1), 100)


def test_a_node_is_quarantined_when_three_of_its_devices_fail():
    health = with_offences(*map(gpu, range(3)))
    assert health.quarantine_left(gpu(7), 100)
    assert not health.quarantine_left(gpu(0, node="node-b"), 100)


def test_a_trial_clears_the_record_and_a_fault_in_it_doubles_the_quarantine():
    passing, failing = (with_offences(*[gpu(0)] * 3) for _ in range(2))
    free = 100 + QUARANTINE_SECONDS
    assert passing.end_trials([gpu(0)], free) == []
    assert passing.end_trials([gpu(0)], free + TRIAL_SECONDS) == [gpu(0)]
    assert passing.offences == []
    failing.blame(gpu(0), "died", free)
    assert failing.quarantine_left(gpu(0), free) == 2 * QUARANTINE_SECONDS


def test_only_lasting_slowness_among_equals_counts():
    peers = [gpu(0), gpu(1), gpu(2, name="A100"), gpu(3)]

    def counts(machine, ratio, times):
        health = Health()
        return sum(health.note_straggler(machine, ratio, peers, now) for now in times)

    steadily = range(0, SLOW_SECONDS + 1, 10)
    assert counts(gpu(3), 1.6, steadily) == 1
    assert counts(gpu(3), 1.1, steadily) == 0
    assert counts(peers[2], 3, steadily) == 0
    assert counts(gpu(3), 1.6, [now for now in steadily if not 100 < now < 200]) == 0
