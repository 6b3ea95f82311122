"""Whole models in one process: ours, and transformers' from the same weights."""

import json

import torch

from forge_ray.models.args import model_args
from forge_ray.models.build import build, materialize
from forge_ray.models.families import hf_tensors
from forge_ray.models.hf import weights as hf_weights
from forge_ray.models.hf.config import config_json


def whole(model, fill):
    """`fill` takes the targets, as `fill_initial` and `load_rows` do."""
    network = build(model)
    materialize(network, torch.device("cpu"))
    fill({name: (range(len(each)), each.detach()) for name, each in network.named_parameters()})
    return network


def from_hugging_face(model):
    return whole(model, lambda targets: hf_weights.load_rows(model.init_from, model_args(model), targets))


def to_transformers(model, weights, folder):
    from transformers import AutoModelForCausalLM

    args = model_args(model)
    folder.mkdir(exist_ok=True)

    def fill(parameters):
        for name, parameter in parameters.items():
            parameter.copy_(torch.as_tensor(weights[name]).detach())

    hf_weights.save(folder, hf_tensors(args), fill, torch.float32)
    (folder / "config.json").write_text(json.dumps(config_json(args, 2048)))
    theirs, report = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values()), report
    return theirs
