"""Times `forge-ray prepare` beside datatrove, as whole processes on the same files and cores.

python -m benchmarks.prepare CORPUS --peer-python /path/to/venv/bin/python

CORPUS is a folder of at least ten .jsonl.zst files of about equal size. The peer's environment needs:
pip install datatrove zstandard orjson 'tokenizers<1' regex
"""

import argparse
import contextlib
import json
import os
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import psutil
import pyarrow
from tokenizers import Tokenizer

from forge_ray.data.prepare.encoding.tokenizer import load_tokenizer

TOKENIZERS = [
    "openai-community/gpt2",
    "HuggingFaceTB/SmolLM2-135M",
    "EleutherAI/pythia-70m",
    "google-t5/t5-small",
]
CORES = len(os.sched_getaffinity(0))

# It shuffles within each task's file only; a shuffle across files would be one more step for it.
PEER = """
import sys
from datatrove.executor import LocalPipelineExecutor
from datatrove.pipeline.readers import JsonlReader
from datatrove.pipeline.tokens import DocumentTokenizer

if __name__ == "__main__":
    inputs, output, tokenizer, eos, cores = sys.argv[1:]
    step = DocumentTokenizer(output, tokenizer_name_or_path=tokenizer, eos_token=eos, shuffle_documents=True)
    # A fork server's children would not count towards this process's processor time.
    steps, logs = [JsonlReader(inputs), step], output + "/logs"
    LocalPipelineExecutor(steps, tasks=int(cores), logging_dir=logs, start_method="fork").run()
"""


class Cost(NamedTuple):
    seconds: float
    processor_seconds: float  # of the whole process tree; other work on the machine changes it less
    peak: float  # of the tree's summed resident memory, in MB


def processor_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def measure(command: list) -> Cost:
    with tempfile.TemporaryFile() as log:
        began, used, peak = time.perf_counter(), processor_seconds(), 0
        process = psutil.Popen(list(map(str, command)), stdout=log, stderr=log)
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):
                tree = [process, *process.children(recursive=True)]
                peak = max(peak, sum(each.memory_info().rss for each in tree))
            time.sleep(0.05)
        if process.returncode:
            log.seek(0)
            raise subprocess.SubprocessError(log.read().decode()[-3000:])
        return Cost(time.perf_counter() - began, processor_seconds() - used, peak / 1e6)


def report(label: str, tokens: int, cost: Cost) -> tuple[int, Cost]:
    print(
        f"  {label:22}{tokens:>14,} tokens {cost.seconds:7.2f} s {tokens / cost.seconds / 1e6:6.2f} M/s "
        f"{cost.processor_seconds:7.1f} processor s {cost.peak:7.0f} MB",
        flush=True,
    )
    return tokens, cost


def ours(label: str, files: list[Path], tokenizer: str) -> tuple[int, Cost]:
    with tempfile.TemporaryDirectory() as output:
        command = ["-m", "forge_ray", "prepare", *files, "--output", output, "--tokenizer", tokenizer]
        measured = measure([sys.executable, *command])
        splits = json.loads(Path(output, "manifest.json").read_text())["splits"]
    return report(label, sum(sum(split["tokens"]) for split in splits.values()), measured)


def peer(python: str, files: list[Path], tokenizer: str) -> tuple[int, Cost]:
    with tempfile.TemporaryDirectory() as folder:
        script, inputs, output = (Path(folder, name) for name in ("peer.py", "inputs", "output"))
        script.write_text(PEER)
        inputs.mkdir()
        for file in files:
            shutil.copy(file, inputs)
        info, saved = load_tokenizer(tokenizer, None, None), Path(folder, "tokenizer.json")
        saved.write_bytes(info.read_json())
        eos = Tokenizer.from_file(str(saved)).id_to_token(info.eos)
        measured = measure([python, script, inputs, output, saved, eos, CORES])
        stored = sum(file.stat().st_size for file in output.glob("*.ds"))
        tokens = stored // (2 if info.vocab_size <= 2**16 else 4)
    return report(f"datatrove, {len(files)} files", tokens, measured)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--peer-python", help="a Python that has datatrove")
    parser.add_argument(
        "--peer-share", type=float, default=1.0, help="time the peer on this share of the files"
    )
    parser.add_argument("--tokenizers", nargs="+", default=TOKENIZERS)
    parser.add_argument("--brief", action="store_true", help="time only the whole corpus, and the peer")
    arguments = parser.parse_args()
    files = sorted(arguments.corpus.glob("*.jsonl.zst"))
    with tempfile.TemporaryDirectory() as folder:
        small, single = Path(folder, "small.jsonl"), Path(folder, "single.jsonl.zst")
        small.write_bytes(pyarrow.input_stream(files[0]).read(10**6).rpartition(b"\n")[0])
        with single.open("wb") as joined:
            joined.writelines(file.read_bytes() for file in files)
        for tokenizer in arguments.tokenizers:
            print(f"{tokenizer}, {CORES} cores")
            tokens, whole = ours(f"all {len(files)} files", files, tokenizer)
            if not arguments.brief:
                ours("a small file", [small], tokenizer)
                ours("all in one file", [single], tokenizer)
                _, tenth = ours("a tenth", files[: len(files) // 10], tokenizer)
                longer, larger = whole.seconds / tenth.seconds, whole.peak / tenth.peak
                print(f"  10x the corpus: time {longer:.1f}x, memory {larger:.2f}x")
            if arguments.peer_python:
                share = files[: max(CORES, round(len(files) * arguments.peer_share))]
                its_tokens, its = peer(arguments.peer_python, share, tokenizer)
                by_clock = tokens / its_tokens * its.seconds / whole.seconds
                by_processor = tokens / its_tokens * its.processor_seconds / whole.processor_seconds
                print(f"  {by_clock:.1f}x datatrove's rate, and {by_processor:.1f}x by processor time")


if __name__ == "__main__":
    main()
