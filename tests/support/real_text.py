"""Some of Python's own source as a dataset of GPT-2's tokens."""

import json
import sysconfig
from pathlib import Path

from tests.support.jobs import forge_ray
from tests.support.servers import missing


def prepare_real_text(folder):
    from huggingface_hub import try_to_load_from_cache

    if not isinstance(try_to_load_from_cache("openai-community/gpt2", "tokenizer.json"), str):
        missing("needs the GPT-2 tokenizer: hf download openai-community/gpt2 tokenizer.json")
    sources = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    (folder / "text.jsonl").write_text(
        "".join(json.dumps({"text": each.read_text()}) + "\n" for each in sources)
    )
    done = forge_ray(
        "prepare", folder / "text.jsonl", "--output", folder / "data", "--tokenizer", "openai-community/gpt2"
    )
    assert done.returncode == 0, done.stderr
    return folder / "data"
