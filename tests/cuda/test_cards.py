"""A sample of what benchmarks/cards.py runs in full: each kind of kernel, on the card that needs it."""

import re

import pytest

from benchmarks.cards import job_named, measure, on_card

MASKED = "data.mask_documents=true"
CUBLAS_WORKSPACE = 2**25
JOBS = {
    "T4": ["tiny.py", "smollm2_continued.py", f"moe_small.py {MASKED}", "tiny.py model.head_dim=6"],
    "A100": [f"moe_small.py {MASKED}", f"own_model.py {MASKED}"],
    "H100": [f"llama_1b.py {MASKED}", "llama_8b.py", "llama_8b_32k.py", "llama-3b"],
}


@pytest.mark.parametrize("card", JOBS)
def test_a_step_fits_its_estimate_waits_once_and_never_keeps_all_scores(card):
    for name, found in on_card(card, JOBS[card]):
        assert found["estimate"] == pytest.approx(found["peak"], rel=0.15, abs=CUBLAS_WORKSPACE), name
        assert found["waits"] == 1, name
        assert found["dtype"] == ("float32" if card == "T4" else "bfloat16")


def test_a_refusal_names_settings_with_which_the_job_takes_a_step():
    name = "llama-8b train.compile=false"
    advice = re.search(r"It would fit with (.*)\.$", measure(job_named(name))["refusal"])[1]
    for settings in advice.split(", or with "):
        assert measure(job_named(f"{name} {settings}"))["waits"] == 1


def test_four_workers_on_a_sequence_keep_a_third_of_the_activations():
    def per_row(team_size):
        name = "llama-1b model.n_layers=4 data.seq_len=16384 cluster.min_workers=4 train.compile=false"
        name += f" train.context_parallel={team_size} train.micro_batch="
        return measure(job_named(f"{name}3"))["peak"] - measure(job_named(f"{name}2"))["peak"]

    print(f"activation memory falls {(ratio := per_row(1) / per_row(4)):.2f}x")
    assert ratio > 3
