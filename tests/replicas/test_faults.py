"""Replicas through faults, on real processes. `Run` checks its promises after every group."""

import itertools
import random

from tests.replicas.run import Fault, Run, strike_at_random
from tests.support.servers import wait_for


def strike(run, *fault):
    group = run.train(4, Fault(*fault))
    assert group.has_struck
    return group


def test_unequal_replicas_lose_no_step_wherever_a_fault_strikes(tmp_path):
    with Run(tmp_path, "muon", "abbccc", steps=8) as run:
        strike(run, "abort", "exchange", 3, 2)
        unheard = strike(run, "abort", "commit", 2)
        assert len(unheard.tokens.get(1, {}).keys() & set(unheard.replicas[1])) in (0, 2)
        strike(run, "kill", "update", 4)  # leaves two of three
        strike(run, "silence", "evaluation", 0)
        strike(run, "abort", "checkpoint", 0)
        strike(run, "kill", "before the update", 1)
        run.train(8)
        assert run.has_finished
        run.check()
        assert sorted(run.evaluations) == [3, 6, 8]
        assert run.compared_checkpoints


def test_survivors_compute_only_the_missing_rows_also_when_that_is_cut_short(tmp_path):
    with Run(tmp_path, "adamw", "abc", steps=4) as run:
        strike(run, "abort", "exchange", 2, 1)
        run.living[2].kill()
        again = strike(run, "abort", "exchange", 0, 1)
        assert sorted(row for rows in again.rows[1].values() for row in rows) == [7, 8, 9]
        run.add("d")
        strike(run, "kill", "copy", 2, 1)
        assert not any(run.train(4).rows[1].values())
        run.check()
        assert run.compared_checkpoints == 1


def test_the_state_survives_a_fault_while_all_replicas_change_size(tmp_path):
    with Run(tmp_path, "adamw", "ab", steps=6) as run:
        step = max(run.train(1).tokens)
        run.living[1].kill()
        run.add("a")
        strike(run, "kill", "after the copy", 1)
        run.add("aab")
        strike(run, "abort", "copy", 0, 1)
        assert run.train(6).start == step
        run.check()


def test_down_to_a_lone_replica_and_back(tmp_path):
    with Run(tmp_path, "muon", "aab", steps=8) as run:
        strike(run, "kill", "commit", 2, 1)
        run.train(1)
        run.add("b")
        run.train(8)
        run.check()
        assert all(later.start == max(group.tokens) for group, later in itertools.pairwise(run.groups))


def test_replicas_that_span_nodes_finish_their_update_when_nobody_is_lost(tmp_path):
    with Run(tmp_path, "muon", "aabb", steps=3, spans_nodes=True) as run:
        strike(run, "abort", "update", 1, 1)
        assert run.train(3).start == 2
        run.check()


def test_the_state_can_be_saved_and_trained_on_after_an_error_on_every_rank(tmp_path):
    with Run(tmp_path, "adamw", "aabb", steps=3) as run:
        strike(run, "raise", "forward", 0, 2)
        assert run.save_held().step == 1
        assert run.train(3).start == 1
        run.check()
        assert run.compared_checkpoints == 2


def test_regroups_leave_nothing_behind(tmp_path):
    with Run(tmp_path, "adamw", "aab") as run:

        def regroup():
            strike(run, "abort", "exchange", 1, 1)
            strike(run, "raise", "forward")
            run.train(1)

        regroup()
        before = [each.ask("resources") for each in run.living]
        regroup()
        regroup()
        for worker, first in zip(run.living, before, strict=True):

            def is_level(worker=worker, first=first):
                now = worker.ask("resources")
                return now.threads <= first.threads and now.files <= first.files and now

            now = wait_for(is_level, "threads and files are as before", 10)
            assert now.tensor_bytes <= first.tensor_bytes + 4096
            assert now.resident_bytes < first.resident_bytes + 2**24


def test_rows_that_move_between_ranks_change_no_loss_also_through_faults(tmp_path):
    with Run(tmp_path, "adamw", "abbc", moves_rows=True) as run:
        group = run.train(5)
        assert len({tuple(map(tokens.get, group.workers)) for tokens in group.tokens.values()}) > 2
        run.train(4, Fault("kill", "exchange", 3, passes=3))
        run.train(4, Fault("kill", "forward", 0, passes=5))
        run.train(4)  # a lone replica
        run.check()


def test_workers_that_share_sequences_match_one_worker_through_kills(tmp_path):
    with Run(tmp_path, "adamw", "aabbbb", team_size=2) as run:
        run.train(3, Fault("kill", "forward", 5, passes=3))
        run.train(3, Fault("kill", "exchange", 0, passes=1))  # with a worker left over
        run.train(3)
        run.check()


def test_faults_at_random(tmp_path):
    choices = random.Random(0)
    with Run(tmp_path, "adamw", "abb", steps=12) as run:
        for _ in range(5):
            strike_at_random(run, choices)
        run.add("d")
        run.train(1)
        run.check()
