"""What an export keeps of the model that a run started from, and what eval calls its figures."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from huggingface_hub import try_to_load_from_cache
from tokenizers import Tokenizer
from tokenizers.processors import TemplateProcessing
from transformers import AutoTokenizer

from forge_ray.cli.job_file import job_from_arguments
from forge_ray.commands.evaluate import print_evaluation
from forge_ray.commands.export import export_run
from forge_ray.commands.plan import make_plan
from forge_ray.config import Model
from forge_ray.data.vocabulary import bytes_tokenizer
from forge_ray.models.build import fill_initial
from forge_ray.models.shape import resolve_model
from tests.support.datasets import dataset_of, numbered_texts, stored_ids
from tests.support.networks import to_transformers, whole
from tests.support.plans import as_if_trained
from tests.support.servers import CHECKOUT, missing

INSTRUCT = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMALL = ["model.dim=64", "model.n_layers=1", "model.n_heads=4", "model.n_kv_heads=2", "model.ffn_dim=32"]


def weights_of(model):
    return dict(whole(model, lambda targets: fill_initial(model, 0, targets)).named_parameters())


def trained(storage, name, *settings, step=1):
    plan = make_plan(job_from_arguments([f"run.storage={storage}", f"run.name={name}", *settings]))
    state = {f"model/{name}": each.detach() for name, each in weights_of(plan.job.model).items()}
    return as_if_trained(plan, step, tensors=lambda _: state)


def exported(submission, folder):
    export_run(submission.run.uri, str(folder))
    return {file.stem: json.loads(file.read_text()) for file in folder.glob("*.json")}


@pytest.fixture
def source(tmp_path):
    folder, model = tmp_path / "source", resolve_model(Model(), 257)
    to_transformers(model, weights_of(model), folder)
    (folder / "tokenizer.json").write_bytes(bytes_tokenizer().read_json())
    (folder / "generation_config.json").write_text(
        '{"eos_token_id": [10, 13], "do_sample": true, "top_p": 0.9}'
    )
    (folder / "tokenizer_config.json").write_text('{"pad_token": "~", "model_max_length": 2048}')
    (folder / "chat_template.jinja").write_text("plain")
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/tools.jinja").write_text("with tools")
    return folder


def test_settings_are_handed_down_through_forks_and_runs_that_outlive_their_source(source, tmp_path):
    first = trained(tmp_path, "first", f"model.init_from={source}", "data.seq_len=64")
    shutil.rmtree(source)
    assert exported(first, tmp_path / "short")["config"]["max_position_embeddings"] == 2048
    fork = trained(tmp_path, "fork", f"run.fork_from={first.run}", "data.seq_len=4096", step=2)
    last = trained(tmp_path, "last", f"model.init_from={fork.run}", "data.seq_len=32")
    for ancestor in (first, fork):
        shutil.rmtree(ancestor.run.uri)
    files, tokenizer = exported(last, tmp_path / "out"), AutoTokenizer.from_pretrained(tmp_path / "out")
    assert files["config"]["max_position_embeddings"] == tokenizer.model_max_length == 4096
    assert (files["generation_config"]["eos_token_id"], files["generation_config"]["top_p"]) == (
        [10, 13, 256],
        0.9,
    )
    assert (tokenizer.pad_token, tokenizer.chat_template) == (
        "~",
        {"default": "plain", "tools": "with tools"},
    )


def test_a_run_that_kept_no_settings_takes_them_from_its_source_or_says_that_it_cannot(source, tmp_path):
    run = trained(tmp_path, "run", f"model.init_from={source}")
    run.folder.delete("inherited.json")
    assert exported(run, tmp_path / "out")["generation_config"]["top_p"] == 0.9
    shutil.rmtree(source)
    assert f"chat template of {source}" in export_run(run.run.uri, str(tmp_path / "bare"))


def test_scaled_rotary_embeddings_claim_no_context_that_was_not_trained(tmp_path):
    run = trained(tmp_path, "run", "model.preset=llama-1b", *SMALL, "data.seq_len=2048")
    assert exported(run, tmp_path / "out")["config"]["max_position_embeddings"] == 2048


@pytest.mark.parametrize("bos", [None, "", "<b>"])
@pytest.mark.parametrize("template", ["$A", "<s> $A", "$A <|endoftext|>"])
def test_a_prompt_gets_the_ids_that_began_a_document_in_training(tmp_path, template, bos):
    tokenizer = Tokenizer.from_buffer(bytes_tokenizer().read_json())
    tokenizer.add_special_tokens(["<s>", "<b>"])
    tokenizer.post_processor = TemplateProcessing(template, None, [("<|endoftext|>", 256), ("<s>", 257)])
    tokenizer.enable_truncation(8)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    text = "One document. " * 20
    data = dataset_of(
        tmp_path, "data", [text], tokenizer=tmp_path / "tokenizer.json", bos=bos, eos="<|endoftext|>"
    )
    exported(trained(tmp_path, "run", f"data.path={data}"), tmp_path / "out")
    ((*ids, _),) = stored_ids(data)
    assert AutoTokenizer.from_pretrained(tmp_path / "out")(text) == {
        "input_ids": ids,
        "attention_mask": [1] * len(ids),
    }
    assert Tokenizer.from_file(str(tmp_path / "out/tokenizer.json")).encode(text).ids == ids


@pytest.fixture(scope="module")
def instruct(tmp_path_factory):
    """The real model's settings and tokenizer on a small network, and the export of a run from it."""
    folder = tmp_path_factory.mktemp("instruct")
    if not isinstance(cached := try_to_load_from_cache(INSTRUCT, "tokenizer_config.json"), str):
        missing(f"{INSTRUCT} is not in the Hugging Face cache")
    model = resolve_model(Model(tie_embeddings=True), 49_152)
    to_transformers(model, weights_of(model), folder / "source")
    shape = json.loads((folder / "source/config.json").read_text())
    shutil.copytree(
        Path(cached).parent, folder / "source", ignore=lambda *_: ["model.safetensors"], dirs_exist_ok=True
    )
    config = json.loads((folder / "source/config.json").read_text())
    del shape["max_position_embeddings"]
    (folder / "source/config.json").write_text(json.dumps(config | shape))
    data = dataset_of(folder, "data", numbered_texts(50), tokenizer=folder / "source")
    run = trained(folder, "run", f"model.init_from={folder}/source", f"data.path={data}", "data.seq_len=64")
    export_run(run.run.uri, str(folder / "out"), dtype="bfloat16")
    return folder


@pytest.mark.parametrize("major", [4, 5])
def test_an_export_equals_its_source_under_transformers(instruct, major):
    environment = dict(os.environ)
    if major == 4:
        environment["PYTHONPATH"] = os.environ.get("TRANSFORMERS_4") or missing(
            "TRANSFORMERS_4 names no folder"
        )
    command = [
        sys.executable,
        "-m",
        "tests.support.same_model",
        str(major),
        instruct / "source",
        instruct / "out",
    ]
    done = subprocess.run(command, cwd=CHECKOUT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]


def test_eval_names_each_split_and_keeps_training_text_out_of_the_eval_loss(tmp_path, capsys):
    seen, unseen = (dataset_of(tmp_path, name, [f"{name} " * 100]) for name in ("seen", "unseen"))
    split = dataset_of(tmp_path, "split", numbered_texts(400))
    first = trained(tmp_path, "first", f"data.path={seen}")
    run = trained(tmp_path, "run", f"model.init_from={first.run}", f"data.path={split}")

    def scores(*datasets):
        print_evaluation(run.run.uri, list(datasets), None, None, as_json=True)
        return json.loads(capsys.readouterr().out)

    assert not any(name.startswith("eval/") for name in scores(seen))
    every = scores(seen, unseen, split)
    assert [every[f"split/{name}"] for name in ("seen", "unseen", "split")] == ["train", "all", "held-out"]
    assert every["train_text/loss/seen"] == pytest.approx(5.77, abs=0.2)
    assert every["eval/loss"] == scores(unseen, split)["eval/loss"]
