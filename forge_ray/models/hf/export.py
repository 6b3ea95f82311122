"""The settings files of an export: those that the run inherited, with what training changed."""

import re
from typing import Any

import orjson
from tokenizers import Tokenizer
from tokenizers.processors import TemplateProcessing

from forge_ray.models.args import ModelArgs
from forge_ray.models.hf.config import config_json
from forge_ray.models.hf.files import TOKENIZER_FILE
from forge_ray.models.lineage import Inheritance

Files = dict[str, Any]  # by name: a JSON value, or text

# These describe the source's own files and code, or are written anew in another spelling.
NOT_INHERITED = ("_name_or_path", "auto_map", "dtype", "rope_parameters", "rope_scaling", "tokenizer_file")
TEMPLATE_FILE = re.compile(r"(additional_chat_templates/)?[^/]+\.jinja")
MARKER_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")


def tokenizer_files(tokenizer: Tokenizer, bos: int | None, eos: int | None, inherited: Inheritance) -> Files:
    """A prompt gets the ids that a document's beginning had in training."""
    spec = _as_in_training(tokenizer, bos)
    files = {name: text for name, text in inherited.settings.items() if TEMPLATE_FILE.fullmatch(name)}
    config = _inherited(inherited, "tokenizer_config.json")
    names = _inherited(inherited, "special_tokens_map.json")
    if bos is not None:
        config["bos_token"] = tokenizer.id_to_token(bos)
        names.pop("bos_token", None)
    if eos is not None and not (config.get("eos_token") or names.get("eos_token")):
        config["eos_token"] = tokenizer.id_to_token(eos)
    if isinstance(config.get("model_max_length"), int):
        config["model_max_length"] = max(config["model_max_length"], inherited.context)
    config.setdefault("clean_up_tokenization_spaces", False)
    config |= {
        # Any other class may rebuild the tokenizer in its own way, and then gives other ids.
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_input_names": ["input_ids", "attention_mask"],
        "add_prefix_space": (spec.get("pre_tokenizer") or {}).get("add_prefix_space", False),
        "add_bos_token": bos is not None,
        "add_eos_token": False,
    }
    files |= {TOKENIZER_FILE: spec, "tokenizer_config.json": config}
    return files | ({"special_tokens_map.json": names} if names else {})


def model_files(
    args: ModelArgs,
    dtype: str,
    tokenizer: Tokenizer,
    bos: int | None,
    eos: int | None,
    inherited: Inheritance,
) -> Files:
    config = _inherited(inherited, "config.json")
    generation = _inherited(inherited, "generation_config.json")
    if not config:  # the rows that pad the vocabulary have no text
        padding = list(range(max(tokenizer.get_vocab().values()) + 1, args.vocab_size))
        generation["suppress_tokens"] = padding or None
    elif not generation:
        generation = {name: config[name] for name in MARKER_IDS if name in config}
    config |= config_json(args, inherited.context, config.get("model_type")) | {"torch_dtype": dtype}
    for settings in (config, generation):
        settings["bos_token_id"] = settings.get("bos_token_id") if bos is None else bos
    config.setdefault("eos_token_id", eos)
    generation["eos_token_id"] = _with_stop(generation.get("eos_token_id"), eos)
    return {"config.json": config, "generation_config.json": generation}


def _inherited(inherited: Inheritance, file: str) -> dict[str, Any]:
    return {
        name: value for name, value in inherited.settings.get(file, {}).items() if name not in NOT_INHERITED
    }


def _with_stop(stops: int | list[int] | None, eos: int | None) -> int | list[int] | None:
    if stops is None:
        return eos
    listed = stops if isinstance(stops, list) else [stops]
    return stops if eos is None or eos in listed else [*listed, eos]


def _as_in_training(original: Tokenizer, bos: int | None) -> dict[str, Any]:
    tokenizer = Tokenizer.from_str(original.to_str())
    tokenizer.no_padding()
    tokenizer.no_truncation()
    start = [] if bos is None else [bos]
    if tokenizer.encode("").ids != start or tokenizer.encode("a").ids[: len(start)] != start:
        marker = [tokenizer.id_to_token(each) for each in start]
        tokenizer.post_processor = TemplateProcessing(
            single=[*marker, "$A"],
            pair=[*marker, "$A", *marker, "$B"],
            special_tokens=list(zip(marker, start, strict=True)),
        )
    spec = orjson.loads(tokenizer.to_str())
    if "dropout" in spec["model"]:
        spec["model"]["dropout"] = None
    return spec
