"""Times `forge-ray prepare` beside datatrove, as whole processes on the same files and cores.

python benchmarks/prepare.py CORPUS --peer-python /path/to/venv/bin/python

CORPUS is a folder of at least ten .jsonl.zst files of about equal size. The peer's environment needs:
pip install datatrove zstandard orjson 'tokenizers<1' regex
"""

import argparse
import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pyarrow
from huggingface_hub import hf_hub_download

TOKENIZERS = ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M"]
EOS = "<|endoftext|>"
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
    LocalPipelineExecutor([JsonlReader(inputs), step], tasks=int(cores), logging_dir=output + "/logs").run()
"""


def measure(command: list) -> tuple[float, float]:
    """Seconds, and the peak of the process tree's summed resident memory in MB."""
    with tempfile.TemporaryFile() as log:
        began, peak = time.perf_counter(), 0
        process = psutil.Popen(list(map(str, command)), stdout=log, stderr=log)
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):
                tree = [process, *process.children(recursive=True)]
                peak = max(peak, sum(each.memory_info().rss for each in tree))
            time.sleep(0.05)
        if process.returncode:
            log.seek(0)
            raise subprocess.SubprocessError(log.read().decode()[-3000:])
        return time.perf_counter() - began, peak / 1e6


def report(label: str, tokens: int, seconds: float, peak: float) -> tuple[float, float, float]:
    rate = tokens / seconds / 1e6
    print(f"  {label:22}{tokens:>14,} tokens {seconds:7.2f} s {rate:6.2f} M/s {peak:7.0f} MB", flush=True)
    return rate, seconds, peak


def ours(label: str, files: list[Path], tokenizer: str) -> tuple[float, float, float]:
    with tempfile.TemporaryDirectory() as output:
        command = ["-m", "forge_ray", "prepare", *files, "--output", output, "--tokenizer", tokenizer]
        measured = measure([sys.executable, *command])
        splits = json.loads(Path(output, "manifest.json").read_text())["splits"]
    return report(label, sum(sum(split["tokens"]) for split in splits.values()), *measured)


def peer(python: str, files: list[Path], tokenizer: str) -> float:
    with tempfile.TemporaryDirectory() as folder:
        script, inputs, output = (Path(folder, name) for name in ("peer.py", "inputs", "output"))
        script.write_text(PEER)
        inputs.mkdir()
        for file in files:
            shutil.copy(file, inputs)
        measured = measure(
            [python, script, inputs, output, hf_hub_download(tokenizer, "tokenizer.json"), EOS, CORES]
        )
        tokens = sum(file.stat().st_size for file in output.glob("*.ds")) // 2
    return report(f"datatrove, {len(files)} files", tokens, *measured)[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--peer-python", help="a Python that has datatrove")
    parser.add_argument(
        "--peer-share", type=float, default=1.0, help="time the peer on this share of the files"
    )
    parser.add_argument("--tokenizers", nargs="+", default=TOKENIZERS)
    arguments = parser.parse_args()
    files = sorted(arguments.corpus.glob("*.jsonl.zst"))
    with tempfile.TemporaryDirectory() as folder:
        small, single = Path(folder, "small.jsonl"), Path(folder, "single.jsonl.zst")
        small.write_bytes(pyarrow.input_stream(files[0]).read(10**6).rpartition(b"\n")[0])
        with single.open("wb") as joined:
            joined.writelines(file.read_bytes() for file in files)
        for tokenizer in arguments.tokenizers:
            print(f"{tokenizer}, {CORES} cores")
            ours("a small file", [small], tokenizer)
            _, tenth_seconds, tenth_peak = ours("a tenth", files[: len(files) // 10], tokenizer)
            rate, seconds, peak = ours(f"all {len(files)} files", files, tokenizer)
            ours("all in one file", [single], tokenizer)
            print(f"  10x the corpus: time {seconds / tenth_seconds:.1f}x, memory {peak / tenth_peak:.2f}x")
            if arguments.peer_python:
                share = files[: max(CORES, round(len(files) * arguments.peer_share))]
                print(f"  {rate / peer(arguments.peer_python, share, tokenizer):.1f}x datatrove's rate")


if __name__ == "__main__":
    main()
