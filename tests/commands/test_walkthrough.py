"""The commands of docs/walkthrough.md on a small local corpus, and what eval and export then give."""

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from forge_ray.checkpoint.catalog import Damaged
from forge_ray.commands.evaluate import print_evaluation
from forge_ray.commands.export import export_run
from forge_ray.config import Data, Model
from forge_ray.data.stream import open_held_out
from forge_ray.errors import BadInput
from forge_ray.metrics.history import history
from forge_ray.models.shape import resolve_model
from forge_ray.storage import Folder
from tests.support.servers import CHECKOUT

SIZE = (
    "model.n_experts=4 model.qk_norm=true optimizer.name=muon train.steps=20 train.dtype=float32 "
    "eval.every_steps=10 checkpoint.every_steps=10 cluster.max_workers=2 metrics.enable_mlflow=false"
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("walkthrough")
    files = sorted(Path(sysconfig.get_path("stdlib"), "asyncio").glob("*.py"))
    paragraphs = [text for file in files for text in file.read_text().split("\n\n")]
    (folder / "corpus.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in paragraphs))
    page = (CHECKOUT / "docs/walkthrough.md").read_text()
    offline = re.findall(r"```bash\n(.*?)```", page[page.index("## 2.") : page.index("## 6.")], re.DOTALL)
    environment = os.environ | {"CORPUS": "corpus.jsonl", "TOKENIZER": "bytes", "SIZE": SIZE}
    environment["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{environment['PATH']}"
    environment.pop("RAY_ADDRESS", None)
    done = subprocess.run(
        ["bash", "-ec", "".join(offline)], cwd=folder, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "The water cycle" in done.stdout
    return folder


def logged_loss(folder, step):
    return next(row["eval/loss"] for row in history(Folder(folder / "runs/first")) if row["step"] == step)


def test_training_eval_and_transformers_agree_on_the_held_out_loss(folder):
    held_out, _ = open_held_out(str(folder / "dataset"), Data())
    batch = held_out.batch(range(len(held_out)))
    logits = AutoModelForCausalLM.from_pretrained(folder / "exported")(torch.from_numpy(batch.inputs)).logits
    expected = F.cross_entropy(logits.flatten(0, 1), torch.from_numpy(batch.targets).flatten()).item()
    scores = json.loads((folder / "scores.json").read_text())
    assert scores["step"] == 20
    assert scores["eval/loss"] == scores["eval/loss/dataset"] == pytest.approx(expected, abs=1e-5)
    assert logged_loss(folder, 20) == pytest.approx(expected, abs=1e-5)


def test_the_export_has_the_tokenizer_and_what_reproduces_the_run(folder):
    tokenizer = AutoTokenizer.from_pretrained(folder / "exported")
    assert (tokenizer("né").input_ids, tokenizer.eos_token_id) == (list("né".encode()), 256)
    assert {"config.toml", "submission.json"} < set(Folder(folder / "exported").names())


def test_any_kept_step_can_be_evaluated_and_exported(folder, tmp_path, capsys):
    run = str(folder / "runs/first")
    print_evaluation(run, [str(folder / "dataset")], 10, None, as_json=True)
    assert json.loads(capsys.readouterr().out)["eval/loss"] == pytest.approx(
        logged_loss(folder, 10), abs=1e-5
    )
    export_run(run, str(tmp_path), 10, "bfloat16")
    earlier, last = (
        load_file(each / "model.safetensors")["lm_head.weight"] for each in (tmp_path, folder / "exported")
    )
    assert earlier.dtype == torch.bfloat16
    assert not torch.equal(earlier, last.bfloat16())
    with pytest.raises(BadInput, match="kept steps are 10, 20"):
        export_run(run, str(tmp_path / "other"), 15)
    with pytest.raises(BadInput, match="not empty"):
        export_run(run, str(tmp_path))


def test_a_run_and_its_export_give_a_new_run_the_same_shape(folder):
    origins = (f"{folder}/runs/first@10", f"{folder}/exported")
    from_run, from_export = (resolve_model(Model(init_from=each), 257) for each in origins)
    assert from_run.n_experts == 4
    assert from_run.model_dump(exclude={"init_from"}) == from_export.model_dump(exclude={"init_from"})


def test_a_damaged_checkpoint_leaves_no_export(folder, tmp_path):
    shutil.copytree(folder / "runs/first", tmp_path / "run")
    shard = max((tmp_path / "run/checkpoints").glob("*/shard-00000.safetensors"))
    shard.write_bytes(shard.read_bytes()[:20_000])
    with pytest.raises(Damaged):
        export_run(str(tmp_path / "run"), str(tmp_path / "out"))
    assert [each.name for each in tmp_path.iterdir()] == ["run"]


def test_data_from_another_tokenizer_is_refused(folder, tmp_path):
    shutil.copytree(folder / "runs/first", tmp_path / "run")
    (file,) = (tmp_path / "run").glob("submissions/*/submission.json")
    record = json.loads(file.read_text())
    record["tokenizer"] |= {"name": "other", "fingerprint": "0"}
    file.write_text(json.dumps(record))
    with pytest.raises(BadInput, match="--tokenizer other"):
        print_evaluation(str(tmp_path / "run"), [str(folder / "dataset")], None, None, as_json=False)
