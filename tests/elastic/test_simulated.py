"""The controller keeps its invariants in a simulated cluster, and the simulator notices when it does not."""

from dataclasses import replace

import pytest

from forge_ray.elastic import group
from forge_ray.elastic.controller import Controller
from forge_ray.elastic.copies import Branch
from forge_ray.elastic.failures import FailurePolicy, Verdict
from forge_ray.elastic.links import Links
from forge_ray.elastic.membership import Membership
from forge_ray.elastic.recovery import Recovery
from forge_ray.elastic.status import Failure
from tests.elastic.simulator.invariants import Violation
from tests.elastic.simulator.schedules import draw, scenario
from tests.elastic.simulator.world import World

SCHEDULES, BATCH = 500, 50


def violations(schedules):
    found = {}
    for schedule in schedules:
        try:
            World(schedule).play()
        except Violation as violation:
            found[schedule.seed] = violation
    return found


@pytest.mark.parametrize("first", range(0, SCHEDULES, BATCH))
def test_seeded_schedules_keep_every_invariant(first):
    found = violations(map(draw, range(first, first + BATCH)))
    assert not found, "see python benchmarks/simulate.py --replay SEED"


def test_a_seed_replays_exactly():
    traces = [[], []]
    for trace in traces:
        World(draw(24), trace.append).play()
    assert traces[0] == traces[1]
    assert any("FAULT" in line for line in traces[0])


def test_a_replacement_does_not_wait_for_the_snapshot_to_be_saved():
    overtaken = 0
    for seed in range(10):
        world = World(replace(scenario(2, 2, 4, 4, (5, "crash")), seed=seed), (trace := []).append).play()
        story = "\n".join(trace).partition("crashes")[2]
        if "SaveSnapshot" in story:
            overtaken += story.index("StartGroup") < story.find("SaveEnded")
        assert world.ending in ("stopped", "finished")
    assert overtaken


def take_silence_for_death(patch):
    def bury(self, group, silent, wanted):
        for node in silent:
            self._members.bury_node(node.id)

    patch.setattr(Controller, "_weigh_silence", bury)


def never_wait_for_silent_state(patch):
    patch.setattr(Recovery, "is_worth_waiting", lambda self: False)


def never_fence_storage(patch):
    patch.setattr(Recovery, "fence_storage", lambda self, ended: True)


def never_fence_stores(patch):
    patch.setattr(Recovery, "fence_stores", lambda self, ended: True)


def keep_idle_workers_of_lost_nodes(patch):
    usable, seen = Membership.usable, {}

    def with_the_lost(self):
        seen.update(dict.fromkeys(usable(self)))
        return [each for each in seen if each.is_idle and each.node.is_dead] + usable(self)

    patch.setattr(Membership, "usable", with_the_lost)


def ignore_broken_links(patch):
    patch.setattr(Links, "cut_off", lambda self, weights: set())


def blame_slow_leavers(patch):
    patch.setattr(group, "SLOW_TO_LEAVE", group.SLOW_TO_LEAVE._replace(is_own_fault=True))


def blame_every_lost_rank(patch):
    def judge(self, group, *facts, **more):
        return Verdict([(group.workers[rank].machine, loss.what) for rank, loss in group.lost.items()])

    patch.setattr(FailurePolicy, "judge", judge)


def blame_starts_without_storage(patch):
    failed = Membership._failed_to_start

    def whatever_the_cause(self, worker, failure, **rest):
        failed(self, worker, Failure(failure.summary, failure.traceback, failure.time), **rest)

    patch.setattr(Membership, "_failed_to_start", whatever_the_cause)


def go_back_though_a_replica_lives(patch):
    patch.setattr(Branch, "replicas", lambda self, workers: [])


def release_the_only_holders(patch):
    patch.setattr(Recovery, "holders", lambda self: set())


def kill_the_only_holders_for_being_slow(patch):
    patch.setattr(Recovery, "try_to_spare", lambda self, workers: True)


def wait_for_a_stall_beside_a_replica(patch):
    patch.setattr(Controller, "_has_replica_at_hand", lambda self, group, wanted: False)


def forget_that_the_run_went_back(patch):
    patch.setattr(Branch, "includes", lambda self, version: True)


def replicated(*arguments, **rest):
    return scenario(*arguments, replica_nodes=1, checkpoint_seconds=600, **rest)


MISTAKES = {
    go_back_though_a_replica_lives: ("replicas", replicated(3, 2, 1, 6, (5, "kill_node"))),
    release_the_only_holders: (
        "replicas",
        replicated(2, 2, 2, 8, (5, "better_nodes"), (0, "storage_outage", 5), (15, "storage_outage", 45)),
    ),
    kill_the_only_holders_for_being_slow: (
        "replicas",
        replicated(2, 2, 1, 4, (5, "crash"), slow_leavers=0.5),
    ),
    wait_for_a_stall_beside_a_replica: ("replicas", replicated(3, 2, 1, 6, (5, "vanish"), step_seconds=15)),
    forget_that_the_run_went_back: (
        "branch",
        replicated(2, 1, 1, 2, (5, "cut_from_head", 130), (1, "join"), ray_bears=600),
    ),
    take_silence_for_death: ("state", scenario(3, 2, 1, 6, (5, "head_blip"))),
    never_wait_for_silent_state: ("state", scenario(3, 2, 1, 7, (15, "head_blip"), on_head=1)),
    never_fence_storage: ("one writer", scenario(4, 2, 2, 2, (5, "cut_from_head", 50), checkpoint_seconds=2)),
    never_fence_stores: ("one writer", scenario(3, 2, 1, 6, (5, "crash"))),
    keep_idle_workers_of_lost_nodes: ("progress", scenario(7, 2, 6, 6, (5, "crash"), (1, "vanish"))),
    ignore_broken_links: ("progress", scenario(3, 2, 1, 6, (5, "one_way_link"))),
    blame_slow_leavers: ("blame", scenario(2, 1, 1, 2, (5, "partition", 8), slow_leavers=0.5)),
    blame_every_lost_rank: ("blame", scenario(3, 3, 1, 9, (5, "pause", 10))),
    blame_starts_without_storage: ("blame", scenario(3, 2, 1, 8, (5, "storage_outage"))),
}


@pytest.mark.parametrize("mistake", MISTAKES, ids=lambda mistake: mistake.__name__)
def test_the_simulator_catches_a_controller_that_would(mistake, monkeypatch):
    invariant, schedule = MISTAKES[mistake]
    schedules = [replace(schedule, seed=seed) for seed in range(30)]
    assert not violations(schedules)
    mistake(monkeypatch)
    assert invariant in {violation.invariant for violation in violations(schedules).values()}
