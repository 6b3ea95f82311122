"""Single decisions of the controller, on a cluster in which the test plays every part."""

from dataclasses import replace

import pytest

from forge_ray.checkpoint.catalog import LastSave
from forge_ray.elastic import messages as m
from forge_ray.elastic.controller import Controller, TooFewWorkers
from forge_ray.elastic.failures import CRASHES_ALLOWED, SPARE_SECONDS, KeepsFailing
from forge_ray.elastic.status import Failure, HeldShard, Machine, Phase, Status, Version
from forge_ray.errors import BadInput


class Cluster:
    """One worker a node. Workers warm up, join and abort at once, and otherwise do only as they are told."""

    def __init__(self, workers, min_workers=1, offences=(), **settings):
        self.now, self.actions, self.group = 1000.0, [], None
        self.statuses, self.nodes, self.fenced, self.arrivals = {}, {}, {}, 0
        self.stopped, self.unreachable = {}, {}  # pids and nodes, by node
        settings = m.Settings(min_workers, settings.pop("max_workers", 8), "head", **settings)
        self.controller = Controller(settings, LastSave(0, self.now), offences, self.now)
        self.tell(*(self.arrival(f"node-{number}") for number in range(workers)))

    def arrival(self, node, **rest):
        number, self.arrivals = self.arrivals, self.arrivals + 1
        self.statuses[number], self.nodes[number] = Status(), node
        self.fenced.setdefault(node, 0)
        return m.WorkerArrived(number, Machine(node, node, node, number), **rest)

    def tell(self, *events):
        """No time passes."""
        while True:
            heard = [m.WorkerHeard(*each) for each in self.statuses.items()]
            stores = [
                m.NodeHeard(node, {}, fenced, frozenset(self.stopped.get(node, ())))
                for node, fenced in self.fenced.items()
            ]
            actions = self.controller.step([*events, *heard, *stores], self.now)
            self.actions += actions
            if not actions:
                return
            events = [answer for action in actions for answer in self.obey(action) or ()]

    def obey(self, action):
        match action:
            case m.WarmUp(worker):
                self.statuses[worker] = Status(is_warm=True)
            case m.ReleaseWorker(worker):
                self.statuses.pop(worker, None)
            case m.StartGroup():
                self.group = action
                self.statuses |= dict.fromkeys(action.workers, Status(is_warm=True, attempt=action.attempt))
            case m.Abort(worker):
                self.statuses[worker] = replace(self.statuses[worker], outcome="aborted")
            case m.FenceStores(attempt, nodes):
                self.fenced |= dict.fromkeys(nodes, attempt)
            case m.ProbeLinks(probe, nodes):
                return [
                    m.LinksProbed(probe, node, frozenset(self.unreachable.get(node, ()))) for node in nodes
                ]
        return None

    def wait(self, seconds):
        for _ in range(seconds):
            self.now += 1
            self.tell()

    def set(self, *ranks, **fields):
        """Of every rank, if none is named."""
        for worker in [self.group.workers[rank] for rank in ranks] or self.group.workers:
            self.statuses[worker] = replace(self.statuses[worker], **fields)
        self.tell()

    def train(self, step, step_seconds=0.1, phase=Phase.STEPPING):
        began = {"restored": (0, "start"), "first_step_began": self.now, "uses_steps": True}
        self.set(step=step, changes=step, collectives=step, step_seconds=step_seconds, phase=phase, **began)

    def kill(self, rank):
        """Its node gets a new worker."""
        worker = self.group.workers[rank]
        del self.statuses[worker]
        self.tell(m.WorkerDied(worker), self.arrival(self.nodes[worker]))

    def raise_on(self, rank, summary):
        self.set(rank, outcome=Failure(summary, f"Traceback: {summary}", self.now))

    def sent(self, kind):
        return [action for action in self.actions if isinstance(action, kind)]

    def logs(self, kind):
        return [log for log in self.sent(m.Log) if log.kind == kind]

    def blamed(self):
        return [offence["device"] for write in self.sent(m.WriteOffences)[-1:] for offence in write.offences]

    def ranked_nodes(self):
        return [self.nodes[worker] for worker in self.group.workers]


def test_a_kill_and_a_drain_lead_to_the_next_group_with_no_time_passing():
    cluster = Cluster(3)
    cluster.train(5)
    del cluster.statuses[1]
    cluster.tell(m.WorkerDied(1))
    assert (cluster.group.attempt, cluster.group.workers) == (2, [0, 2])
    cluster.train(6)
    cluster.tell(m.Draining({"node-0": cluster.now + 30}))
    assert cluster.sent(m.AskToLeave)
    cluster.set(outcome="left")
    assert (cluster.group.attempt, cluster.group.workers) == (3, [2])


@pytest.mark.parametrize(
    ("notice", "drained", "is_at_once"), [(2, [0], True), (40, [0], False), (2, [0, 1, 2], False)]
)
def test_a_drained_replica_goes_at_once_if_its_step_cannot_end_and_another_is_left(
    notice, drained, is_at_once
):
    cluster = Cluster(3)
    cluster.train(5, step_seconds=30)
    for rank in range(3):
        cluster.set(rank, replicas=3, held=(HeldShard(Version(1, 5), (1, rank), 0, 1),))
    cluster.tell(m.Draining({f"node-{number}": cluster.now + notice for number in drained}))
    assert bool(cluster.sent(m.AskToLeave)) != is_at_once
    if is_at_once:
        assert (cluster.group.workers, cluster.group.replica) == ([1, 2], Version(1, 5))
        assert "is being drained" in cluster.logs("fault")[0].message
        assert not cluster.blamed()


def test_a_stuck_rank_is_named_by_the_collective_that_it_never_entered():
    cluster = Cluster(3)
    cluster.train(9)
    cluster.set(2, collectives=8, stack="in forward")
    cluster.wait(21)
    (fault,) = cluster.logs("fault")
    assert fault.fields["ranks"] == [2]
    assert "made no progress" in fault.message
    assert "in forward" in fault.message
    assert cluster.blamed() == ["node-2"]


def test_links_are_probed_soon_after_a_long_step_should_have_ended_and_no_sooner():
    cluster = Cluster(3)
    cluster.train(9, step_seconds=30)
    cluster.wait(29)
    cluster.set(collectives=10)  # all have come to the exchange
    cluster.wait(3)
    assert not cluster.sent(m.ProbeLinks)
    cluster.wait(1)
    assert cluster.sent(m.ProbeLinks)


@pytest.mark.parametrize("ahead", [0, 1])
def test_of_two_replicas_that_are_cut_apart_in_a_commit_the_one_ahead_goes_on(ahead):
    cluster = Cluster(2)
    cluster.train(5)
    for rank in range(2):
        step = 5 + (rank == ahead)
        cluster.set(rank, step=step, replicas=2, held=(HeldShard(Version(1, step), (1, rank), 0, 1),))
    cluster.unreachable = {"node-0": {"node-1"}, "node-1": {"node-0"}}
    cluster.wait(15)
    assert (cluster.group.workers, cluster.group.replica) == ([ahead], Version(1, 6))


def test_workers_that_were_all_paused_survive_although_their_nodes_tell_of_the_end_one_by_one():
    cluster = Cluster(2)
    cluster.train(5)
    for rank in range(2):
        cluster.set(rank, replicas=2, held=(HeldShard(Version(1, 5), (1, rank), 0, 1),))
    cluster.stopped = {"node-0": {0}, "node-1": {1}}
    cluster.wait(10)
    del cluster.stopped["node-0"]
    cluster.wait(1)
    assert not cluster.sent(m.ReleaseWorker)
    cluster.wait(6)
    assert cluster.sent(m.ReleaseWorker) == [m.ReleaseWorker(1)], "it has not woken up after all"


def test_nobody_is_blamed_when_all_wait_in_one_collective():
    cluster = Cluster(2)
    cluster.train(9)
    cluster.wait(21)
    assert "All ranks waited for each other" in cluster.logs("fault")[0].message
    assert cluster.group.workers == [0, 1]
    assert not cluster.blamed()


@pytest.mark.parametrize(("step_seconds", "limit"), [(30, 300), (0, 1800)])
def test_the_limit_for_a_hang_follows_the_step_time_once_that_is_known(step_seconds, limit):
    cluster = Cluster(2)
    cluster.train(9, step_seconds)
    cluster.wait(limit)
    assert not cluster.logs("fault")
    cluster.wait(1)
    assert cluster.logs("fault")


@pytest.mark.parametrize("phase", [phase for phase in Phase if phase != Phase.STEPPING])
def test_a_rank_that_does_other_work_excuses_the_group_and_is_not_blamed(phase):
    cluster = Cluster(2)
    cluster.train(9)
    cluster.set(1, phase=phase, collectives=8)
    cluster.wait(1800)
    assert not cluster.logs("fault")
    cluster.wait(1)
    assert cluster.logs("fault")
    assert not cluster.blamed()


def test_rank_0_of_a_function_may_work_on_for_long_after_the_others_have_finished():
    cluster = Cluster(2)
    cluster.train(9, phase=Phase.USER_CODE)
    cluster.set(1, outcome="finished")
    cluster.wait(2000)
    cluster.set(0, outcome="finished")
    assert cluster.sent(m.Finish) == [m.Finish("finished")]
    assert not cluster.logs("fault")


@pytest.mark.parametrize(("broke_replica", "lost"), [(False, set()), (True, {1})])
def test_a_rank_that_has_left_its_replicas_group_is_lost_to_its_neighbours(broke_replica, lost):
    cluster = Cluster(3)
    cluster.train(6)
    cluster.set(1, outcome=Failure("NCCL", "", cluster.now, from_peer=True, broke_replica=broke_replica))
    assert [abort.lost for abort in cluster.sent(m.Abort)] == [lost, lost]
    assert not cluster.blamed()


def test_an_error_is_a_bug_only_after_a_try_without_its_rank():
    cluster = Cluster(3)
    cluster.train(6)
    cluster.raise_on(1, "cause 0")
    assert cluster.group.workers == [0, 1, 2]
    cluster.raise_on(1, "cause 1")
    assert cluster.group.workers == [0, 2]
    assert "Trying once without node-1" in cluster.logs("notice")[-1].message
    cluster.raise_on(0, "cause 2")
    (finish,) = cluster.sent(m.Finish)
    assert isinstance(finish.ending, KeepsFailing)
    assert "Traceback: cause 0" in str(finish.ending)
    assert not cluster.blamed()


def test_a_rank_whose_error_others_do_not_repeat_is_blamed_once_they_are_past_it():
    cluster = Cluster(3)
    cluster.train(60)
    for _ in range(2):
        cluster.raise_on(1, "error")
    cluster.train(61)
    assert not cluster.blamed()
    cluster.train(70)
    assert cluster.blamed() == ["node-1"]


def test_crashes_that_never_let_the_run_advance_end_it_and_a_lone_worker_is_not_blamed():
    cluster = Cluster(1)
    for _ in range(CRASHES_ALLOWED + 1):
        assert not cluster.sent(m.Finish)
        cluster.kill(0)
        cluster.wait(1)
    assert not cluster.sent(m.Finish), "a worker may yet come on another device"
    cluster.wait(int(SPARE_SECONDS))
    assert isinstance(cluster.sent(m.Finish)[0].ending, KeepsFailing)
    assert not cluster.blamed()


def test_a_device_that_has_spent_the_retries_gives_way_to_a_worker_that_comes_a_little_later():
    cluster = Cluster(1)
    for _ in range(CRASHES_ALLOWED + 1):
        cluster.kill(0)
        cluster.wait(1)
    cluster.wait(5)
    cluster.tell(cluster.arrival("healthy"))
    assert cluster.ranked_nodes() == ["healthy"]
    assert not cluster.sent(m.Finish)


def test_a_slow_device_that_min_workers_needs_is_told_of_once():
    cluster = Cluster(3, min_workers=3)
    for step in range(1, 160):
        cluster.train(step, step_seconds=10)
        cluster.tell(m.Straggling(1, 2, 1.6))
        cluster.wait(10)
    assert len(cluster.logs("excluded")) == 1


def test_a_device_is_left_out_at_its_third_crash_also_by_the_next_job():
    cluster = Cluster(3, min_workers=3)
    for step in (10, 20, 30):
        assert not cluster.logs("excluded")
        cluster.train(step)
        cluster.kill(cluster.ranked_nodes().index("node-1"))
    assert cluster.logs("excluded")
    assert "node-1" in cluster.ranked_nodes(), "min_workers needs it"
    later = Cluster(3, offences=cluster.sent(m.WriteOffences)[-1].offences)
    assert later.ranked_nodes() == ["node-0", "node-2"]
    assert not later.sent(m.ReleaseWorker), "Ray would hand it out again"


def test_a_run_moves_to_a_higher_tier_once_that_can_carry_it():
    cluster = Cluster(2, min_workers=2)
    cluster.train(5)
    cluster.tell(cluster.arrival("new-0", tier=m.Tier(1, why_idle="It waits for its like.")))
    assert cluster.logs("notice")[-1].message == "It waits for its like."
    assert not cluster.sent(m.AskToLeave)
    cluster.tell(cluster.arrival("new-1", tier=m.Tier(1)))
    assert cluster.sent(m.AskToLeave)
    cluster.set(outcome="left")
    cluster.train(6)
    assert cluster.ranked_nodes() == ["new-0", "new-1"]
    assert cluster.sent(m.AvoidNode) == [m.AvoidNode("node-0"), m.AvoidNode("node-1")]
    assert not cluster.logs("fault")


def test_a_refusal_ends_a_run_that_has_not_trained_and_later_only_costs_the_node():
    problem = BadInput("cannot use its GPU")
    new = Cluster(0)
    new.tell(new.arrival("odd", refusal=problem))
    assert new.sent(m.Finish) == [m.Finish(problem)]
    old = Cluster(1)
    old.train(5)
    old.tell(old.arrival("odd", refusal=problem))
    assert (old.sent(m.Finish), old.sent(m.AvoidNode)) == ([], [m.AvoidNode("odd")])


def test_workers_that_never_start_end_the_run_with_the_reason():
    cluster = Cluster(0)
    for number in range(3):
        assert not cluster.sent(m.Finish)
        cluster.wait(1)
        cluster.tell(m.WorkerDied(number, "No module named torch"))
    assert "No module named torch" in str(cluster.sent(m.Finish)[0].ending)


def test_too_few_workers_are_held_for_a_while_and_the_wait_has_a_deadline():
    cluster = Cluster(1, min_workers=2, hold_seconds=30, wait_seconds=60)
    cluster.wait(30)
    assert "1 of 2 (cluster.min_workers)" in cluster.logs("waiting")[0].message
    assert not cluster.sent(m.ReleaseWorker)
    cluster.wait(31)
    assert cluster.sent(m.ReleaseWorker)
    assert cluster.sent(m.RequestWorkers)[-1].gang
    assert isinstance(cluster.sent(m.Finish)[0].ending, TooFewWorkers)


def test_a_costly_regroup_is_paid_back_before_the_next_by_choice():
    cluster = Cluster(1)
    cluster.set(start_seconds=5)
    cluster.train(5, step_seconds=60)
    cluster.tell(cluster.arrival("new"))
    cluster.wait(49)
    assert not cluster.sent(m.AskToLeave)
    cluster.wait(1)
    assert cluster.sent(m.AskToLeave)


def test_nodes_that_come_and_go_quickly_must_first_outlive_the_others():
    cluster = Cluster(1)
    for node in ("brief-0", "brief-1"):
        cluster.train(5, step_seconds=60)
        cluster.wait(1)
        cluster.tell(cluster.arrival(node))
        cluster.set(outcome="left")
        assert node in cluster.ranked_nodes()
        cluster.wait(12)
        cluster.tell(m.NodeDied(node))
    cluster.train(6, step_seconds=60)
    cluster.tell(cluster.arrival("lasting"))
    cluster.wait(23)
    assert len(cluster.sent(m.AskToLeave)) == 2
    cluster.wait(1)
    assert len(cluster.sent(m.AskToLeave)) == 3


def test_the_first_node_to_be_missed_in_a_blip_at_the_head_starts_no_resize():
    cluster = Cluster(2)
    cluster.train(5)
    cluster.wait(1)
    missed = m.NodeUnreachable("node-0", cluster.now + 0.6)
    actions = cluster.controller.step([missed], cluster.now + 1.9)
    assert not [each for each in actions if isinstance(each, m.AskToLeave | m.Abort)]
