import importlib
import subprocess
import sys
import textwrap

import numpy as np
import pytest

from forge_ray.config import Model
from forge_ray.errors import BadInput
from forge_ray.models.custom.loader import load_class
from forge_ray.models.custom.source import has_same_code
from forge_ray.models.llama import Block
from forge_ray.models.shape import flops_per_token, parameter_count, resolve_model
from tests.support.ranks import on_ranks, small_job, train
from tests.support.servers import CHECKOUT

EXAMPLE = f"{CHECKOUT}/jobs/own_model.py:ParallelBlock"
WHOLE_MODEL = """
import torch
from torch import nn

OPTIONS = {}
OPTIONS["heads"] = 2
OPTIONS.update(dropout=0.0)

class Net(nn.Module):
    def __init__(self, sizes):
        super().__init__()
        self.embed = nn.Embedding(sizes.vocab_size, sizes.dim)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(sizes.dim, OPTIONS["heads"], 40, OPTIONS["dropout"], batch_first=True)
            for _ in range(2)
        )
        self.head = nn.Linear(sizes.dim, sizes.vocab_size, bias=False)
        self.head.weight = self.embed.weight
        self.gain = nn.Parameter(torch.tensor([0.125]))
        self.frozen = nn.Parameter(torch.ones(sizes.dim), requires_grad=False)
        self.unused = nn.Parameter(torch.ones(3))
        self.register_buffer("places", torch.randn(24, sizes.dim))
        self.register_buffer("future", nn.Transformer.generate_square_subsequent_mask(24))

    def forward(self, tokens):
        x = self.embed(tokens) + self.places
        for layer in self.layers:
            x = layer(x, self.future)
        return self.head(x * self.frozen) * self.gain

if __name__ == "__main__":
    raise SystemExit("the job would start here")
"""


def written(tmp_path, text, name="Net"):
    (tmp_path / "mine.py").write_text(textwrap.dedent(text))
    return f"{tmp_path}/mine.py:{name}"


def test_the_example_block_keeps_its_losses_through_a_resize():
    job = small_job(model={"block": EXAMPLE}, optimizer={"name": "muon"})
    start = on_ranks(3, train, job, [])[0].state
    assert set(start["model/blocks.1.scale"]) == {0.25}
    assert not np.array_equal(start["model/blocks.0.mlp.0.weight"], start["model/blocks.1.mlp.0.weight"])
    alone = on_ranks(1, train, job, range(1, 11))[0]
    first = on_ranks(3, train, job, range(1, 6))[0]
    second = on_ranks(2, train, job, range(6, 11), first.state)[0]
    assert first.losses + second.losses == pytest.approx(alone.losses, abs=1e-5)
    assert alone.losses[-1] < alone.losses[0]


def test_a_whole_model_keeps_its_buffers_ties_and_initial_values(tmp_path):
    model = {"module": written(tmp_path, WHOLE_MODEL)}
    job, rounded = small_job(model=model), small_job(model=model, train={"dtype": "bfloat16"})
    (tmp_path / "mine.py").unlink()  # the config alone must do
    assert on_ranks(2, train, job, [])[0].state["model/gain"] == [0.125]
    one, three = (on_ranks(workers, train, job, range(1, 6))[0] for workers in (1, 3))
    assert three.losses == pytest.approx(one.losses, abs=1e-5)
    assert on_ranks(2, train, rounded, range(1, 6))[0].losses == pytest.approx(one.losses, abs=0.05)
    assert "model/head.weight" not in three.state
    assert set(three.state["model/frozen"]) == {1}
    assert flops_per_token(job.model, 24) == 6 * 32 * (2 * (4 * 32 + 2 * 40) + 320) + 12 * 2 * 32 * 24


PROJECT = {
    "mine.py": """
        import helper
        from parts.deep import DEPTH

        class Net:
            scale = 1.0
            def values():
                from parts import late
                return Net.scale, helper.GAIN, DEPTH, late.VALUE

        Net.scale = 0.1
    """,
    "helper.py": "GAIN = 2",
    "parts/__init__.py": "",
    "parts/deep.py": "from .deeper import DEPTH",
    "parts/deeper.py": "DEPTH = 3",
    "parts/late.py": "VALUE = 4",
    "parts/packaged.py": "from . import deeper\nclass Net:\n    depth = deeper.DEPTH",
    "unused.py": "",
}


@pytest.fixture
def project(tmp_path):
    (tmp_path / "parts").mkdir()
    for name, text in PROJECT.items():
        (tmp_path / name).write_text(textwrap.dedent(text))
    return tmp_path


def test_whole_files_and_what_they_import_are_stored_and_compared(project):
    def resolved():
        return resolve_model(Model(block=f"{project}/mine.py:Net"), 257)

    model = resolved()
    assert model == resolve_model(model, 257)
    assert set(model.modules) == set(PROJECT) - {"mine.py", "unused.py", "parts/packaged.py"}
    (project / "helper.py").write_bytes(b"\xef\xbb\xbf# a remark\r\nGAIN  =  2\r\n")
    assert has_same_code(model, resolved())
    (project / "parts/deeper.py").write_text("DEPTH = 30")
    assert not has_same_code(model, resolved())
    assert load_class(model).values() == (0.1, 2, 3, 4)
    assert load_class(resolved()).values() == (0.1, 2, 30, 4)


@pytest.mark.parametrize("reference", ["parts.packaged:Net", "parts/packaged.py:Net"])
def test_a_class_in_one_of_the_projects_packages_is_stored_too(project, monkeypatch, reference):
    monkeypatch.chdir(project)
    model = resolve_model(Model(block=reference), 257)
    (project / "parts/deeper.py").unlink()
    assert load_class(model).depth == 3


def test_a_value_that_the_job_sets_on_an_imported_class_is_not_lost_silently(project, monkeypatch):
    (project / "blocks_of_mine.py").write_text("class Net:\n    options = {'scale': 1.0}")
    monkeypatch.syspath_prepend(project)
    imported = importlib.import_module("blocks_of_mine").Net
    imported.options["scale"] = 0.1
    with pytest.raises(BadInput, match=r"Net.options is \{'scale': 0.1\} in this job"):
        load_class(resolve_model(Model(block=imported), 257))


def test_a_file_that_cannot_be_imported_is_refused_with_the_cure(tmp_path):
    with pytest.raises(BadInput, match=r"SystemExit.*__main__"):
        load_class(resolve_model(Model(block=written(tmp_path, "class Net: ...\nraise SystemExit")), 257))


@pytest.mark.parametrize(
    ("ending", "code", "output"),
    [
        ("main(recipe)", 0, "would start"),
        ("if __name__ == '__main__':\n    INITIAL_SCALE = 0.1\n    main(recipe)", 2, "INITIAL_SCALE is 0.1"),
    ],
)
def test_a_job_file_starts_once_and_loses_no_value_that_it_sets(tmp_path, ending, code, output):
    written(tmp_path, (CHECKOUT / "jobs/own_model.py").read_text().partition("if __name__")[0] + ending)
    command = [sys.executable, tmp_path / "mine.py", f"run.storage={tmp_path}", "--dry-run"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, (done.stdout + done.stderr).count(output)) == (code, 1), done.stderr


@pytest.mark.parametrize("n_experts", [0, 4])
def test_counting_a_class_agrees_with_the_formulas(n_experts):
    built_in, counted = (
        resolve_model(Model(n_experts=n_experts, block=block), 257) for block in (None, Block)
    )
    assert counted.block == "forge_ray.model.llama:Block"
    assert load_class(counted) is Block
    assert parameter_count(counted) == parameter_count(built_in)
    assert flops_per_token(counted, 128) == flops_per_token(built_in, 128)


def one_line_model(tmp_path, construct="pass", forward="pass", more=""):
    text = f"""
        import torch
        class Net(torch.nn.Module):
            def __init__(self, sizes):
                super().__init__()
                self.table = torch.nn.Embedding(sizes.vocab_size, sizes.vocab_size)
                {construct}
            def forward(self, tokens):
                {forward}
                return self.table(tokens)
            {more}
        """
    return resolve_model(Model(module=written(tmp_path, text)), 257)


def test_a_formula_is_used_where_the_class_gives_one(tmp_path):
    model = one_line_model(
        tmp_path, forward="tokens.max().item()", more="flops_per_token = lambda _, n: 7 * n"
    )
    assert flops_per_token(model, 10) == 70


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ({"construct": "1 / 0"}, r"Net\(sizes\).*ZeroDivisionError"),
        ({"construct": "self.gain = torch.nn.Parameter(torch.tensor(1.0))"}, "scalar gain"),
        (
            {"construct": "self.register_buffer('seen', torch.zeros(1))", "forward": "self.seen += 1"},
            "buffer seen",
        ),
        (
            {
                "construct": "self.register_buffer('seen', torch.zeros(1))",
                "forward": "self.seen = self.seen + 1",
            },
            "buffer seen",
        ),
        ({"forward": "tokens.max().item()"}, "flops_per_token"),
        ({"forward": "return tokens"}, "must return logits"),
    ],
)
def test_a_class_that_cannot_train_is_refused_while_planning(code, message, tmp_path):
    with pytest.raises(BadInput, match=message):
        flops_per_token(one_line_model(tmp_path, **code), 8)


@pytest.mark.parametrize(
    ("reference", "message"),
    [
        ("/absent.py:Net", "cannot read"),
        (EXAMPLE + "s", "no class ParallelBlocks"),
        ("absent:Net", "cannot load"),
    ],
)
def test_a_class_that_cannot_be_found_is_refused(reference, message):
    with pytest.raises(BadInput, match=message):
        parameter_count(resolve_model(Model(block=reference), 257))
