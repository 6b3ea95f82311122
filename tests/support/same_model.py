"""Checks that transformers reads an export as it reads its source: same_model MAJOR SOURCE EXPORT."""

import sys

import transformers
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM, AutoTokenizer

PROMPT = "It is 12.5 km to the café, 中文."
INDENTED_NUMBERS = "x =   12\n\n  3"
CHAT = [{"role": "user", "content": PROMPT}]


def reading(location):
    model, tokenizer = (each.from_pretrained(location) for each in (AutoModelForCausalLM, AutoTokenizer))
    assert model.generate(**tokenizer(PROMPT, return_tensors="pt"), max_new_tokens=1).ndim == 2
    return {
        **{
            f"config.{name}": value
            for name, value in model.config.to_dict().items()
            if name != "_name_or_path"
        },
        **{f"generation.{name}": value for name, value in model.generation_config.to_dict().items()},
        "padded": dict(tokenizer([PROMPT, "Hi"], padding=True)),
        "chat": tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, return_dict=False),
        "template": tokenizer.chat_template,
        "markers": [getattr(tokenizer, f"{name}_token") for name in ("bos", "eos", "pad", "unk")],
        "special": sorted(tokenizer.all_special_ids),
        "longest": tokenizer.model_max_length,
    }


if __name__ == "__main__":
    major, source, export = sys.argv[1:]
    assert transformers.__version__.startswith(f"{major}.")
    theirs, ours = reading(source), reading(export)
    assert theirs == ours, {
        name: (theirs.get(name), ours.get(name))
        for name in theirs | ours
        if theirs.get(name) != ours.get(name)
    }
    # On this text, transformers 5 gives the source other ids than its tokenizer.json, which training used.
    trained = Tokenizer.from_file(f"{source}/tokenizer.json").encode(INDENTED_NUMBERS).ids
    assert AutoTokenizer.from_pretrained(export)(INDENTED_NUMBERS).input_ids == trained
