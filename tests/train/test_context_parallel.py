"""Several workers on one sequence."""

import pytest

from forge_ray.cli.job_file import job_from_arguments
from forge_ray.commands.plan import make_plan
from forge_ray.config.parse import updated
from forge_ray.errors import BadInput
from forge_ray.train.layout import choose_layout
from tests.support.ranks import on_ranks, small_job, train
from tests.train.test_layout import job_of, nodes

STEPS = range(1, 7)


@pytest.mark.parametrize(
    ("workers", "team_size", "settings"),
    [
        (2, 2, {}),
        (4, 4, {"data.mask_documents": True, "train.micro_batch": 3}),  # with fewer key heads than workers
        (4, 2, {"train.activation_checkpointing": True, "train.reshard": True, "train.micro_batch": 2}),
        (3, 2, {"data.mask_documents": True, "train.compile": True}),  # one is left over
    ],
)
def test_losses_and_evaluations_equal_one_workers(workers, team_size, settings):
    job = updated(small_job(model={"n_heads": 4, "n_kv_heads": 2}, eval={"every_steps": 6}), settings)
    alone = on_ranks(1, train, updated(job, {"train.compile": False}), STEPS)[0]
    shared = on_ranks(workers, train, updated(job, {"train.context_parallel": team_size}), STEPS)
    assert shared[0].losses == pytest.approx(alone.losses, abs=1e-5)
    assert shared[0].evaluations[0] == pytest.approx(alone.evaluations[0], rel=1e-5)
    assert sum(each.results[0].tokens for each in shared) == alone.results[0].tokens


@pytest.mark.parametrize(
    ("workers", "teams", "said"),
    [
        (nodes(8, 4), [[0, 4], [8]], "4 workers share each sequence."),
        (nodes(7, 4), [[0], [7]], "3 worker(s) that are left over"),
        (nodes(2, 2, 4), [[0], [4]], "not every node has train.context_parallel workers"),
    ],
)
def test_every_replica_has_whole_teams(workers, teams, said):
    layout = choose_layout(job_of("llama-1b train.context_parallel=4 cluster.min_workers=4"), workers)
    assert [[team.start for team in each.teams(4)] for each in layout.replicas] == teams
    assert said in layout.explanation


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("train.context_parallel=4", "needs cluster.min_workers=4 or more"),
        ("train.context_parallel=3 cluster.min_workers=3", "must divide model.n_heads.*data.seq_len"),
        ("model.n_experts=4", "does not work with experts"),
        ("model.block=jobs/own_model.py:ParallelBlock", "your own model.block"),
    ],
)
def test_what_cannot_work_is_refused_by_name(settings, message, tmp_path):
    usual = [f"run.storage={tmp_path}", "train.context_parallel=2", "cluster.min_workers=2"]
    with pytest.raises(BadInput, match=message):
        make_plan(job_from_arguments([*usual, *settings.split()]))
