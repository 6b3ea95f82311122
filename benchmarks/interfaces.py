"""Every command and public function, on a small run and a large one, and saving beside the disk's rate.

usage: python benchmarks/interfaces.py [commands] [disk] [functions] [--keep FOLDER]

The small run is `tiny` on 1 MB of text as bytes. The large one is SmolLM2-135M on the installed Python files.
"""

import argparse
import contextlib
import itertools
import json
import os
import shutil
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from forge_ray.checkpoint.catalog import Entry, find, shard_name
from forge_ray.runs import submit
from forge_ray.storage import Folder
from tests.support.jobs import FORGE_RAY, start_job

LARGE_MODEL = "HuggingFaceTB/SmolLM2-135M"
TEXT_BYTES = {"small": 10**6, "large": 300 * 10**6}
TOKENIZERS = {"small": "bytes", "large": LARGE_MODEL}
SETTINGS = {
    "small": [],
    "large": [
        f"model.init_from={LARGE_MODEL}",
        "data.seq_len=256",
        "train.global_batch=2",
        "train.compile=false",
    ],
}


def timed(work, *arguments):
    began = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - began


def command_seconds(*arguments, code=0):
    began = time.perf_counter()
    done = subprocess.run(
        [*FORGE_RAY, *map(str, arguments)], stdout=subprocess.DEVNULL, stderr=subprocess.PIPE
    )
    assert done.returncode == code, done.stderr.decode()
    return time.perf_counter() - began


def make_run(folder, size):
    """In `folder`: the text, its dataset, and a run that was stopped."""
    folder.mkdir(parents=True)
    with (folder / "text.jsonl").open("w") as text:
        for file in sorted(Path(sysconfig.get_path("purelib")).rglob("*.py")):
            if text.tell() < TEXT_BYTES[size]:
                print(json.dumps({"text": file.read_text(errors="replace")}), file=text)
        written = text.tell()
    data = folder / "data"
    seconds = command_seconds(
        "prepare", folder / "text.jsonl", "--output", data, "--tokenizer", TOKENIZERS[size]
    )
    print(f"{size}: prepare, {written / 1e6:.0f} MB: {seconds:.2f} s")
    settings = [f"data.path={data}", "train.steps=1000000", "cluster.max_workers=1", "metrics.log_interval=1"]
    began = time.time()
    with start_job(folder, *settings, *SETTINGS[size]) as job:
        job.until(lambda: job.status()["step"], "the first step")
        print(f"{size}: train on a private cluster, to its first step: {time.time() - began:.2f} s")
        job.training_on(1, steps=3)
        print(f"{size}: stop: {command_seconds('stop', job.run):.2f} s", flush=True)
        job.ends()


def commands(root):
    for name, code, *arguments in (("--help", 0, "--help"), ("a config error", 2, "train", "train.stpes=1")):
        print(f"{name}: {statistics.median(command_seconds(*arguments, code=code) for _ in range(5)):.2f} s")
    for size in SETTINGS:
        run, data = root / size / "run", root / size / "data"
        for name, *arguments in (
            ("train --dry-run", "train", run / "config.toml", "--dry-run"),
            ("inspect DATASET", "inspect", data),
            ("inspect --verify", "inspect", data, "--verify"),
            ("inspect --ids", "inspect", data, "--ids"),
            ("inspect --step", "inspect", run, "--step", 500_000),
            ("status", "status", run),
            ("history", "history", run),
            ("report", "report", run),
            ("eval, 8 sequences", "eval", run, "--data", data, "--sequences", 8),
            ("export", "export", run, "--output", root / "exported"),
        ):
            times = []
            for _ in range(3):
                times.append(command_seconds(*arguments))
                shutil.rmtree(root / "exported", ignore_errors=True)
            print(f"{size}: {name}: {statistics.median(times):.2f} s", flush=True)


def forget(folder):
    """Take a folder's files out of the page cache."""
    os.sync()
    for path in filter(Path.is_file, Path(folder).rglob("*")):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def disk(root):
    """Beside plain reads and writes of as many bytes. Files are new, synced, and read from the disk."""
    import torch

    from forge_ray.checkpoint.reader import Reader
    from forge_ray.checkpoint.shard_file import ShardFile
    from forge_ray.commands.export import export_run
    from tests.support.saved_state import loaded

    run, scratch = root / "large/run", root / "scratch"
    state = loaded(find(Folder(run)))
    file = ShardFile(state)
    file.capture()
    payload = file.seal()[0].data
    weights = sum(shard.local.nbytes for name, shard in state.tensors.items() if name.startswith("model/"))
    saved = Path(find(Folder(run)).folder.path(shard_name(0)))

    def save():
        submission = submit(Folder(scratch), {})
        entry = Entry.new(submission, 1, 1)
        file.capture()
        data, receipt = file.seal()
        entry.folder.write(shard_name(0), data.data)
        entry.commit(submission, [receipt])

    def write(size):
        with (scratch / "plain").open("wb") as plain:
            plain.write(payload[:size])
            os.fsync(plain.fileno())

    def read(size):
        with saved.open("rb", buffering=0) as plain:
            assert plain.readinto(payload[:size]) == size

    def export():
        export_run(str(run), str(scratch / "model"))
        os.sync()

    def from_cold(work):
        shutil.rmtree(scratch, ignore_errors=True)
        scratch.mkdir()
        forget(run)
        return timed(work)

    for name, size, ours, plain in (
        ("save", len(payload), save, lambda: write(len(payload))),
        (
            "load",
            len(payload),
            lambda: Reader(find(Folder(run)).source()).load(state),
            lambda: read(len(payload)),
        ),
        ("export", weights, export, lambda: (read(weights), write(weights))),
    ):
        pairs = torch.tensor([(from_cold(ours), from_cold(plain)) for _ in range(5)])
        our_rate, plain_rate = (size / 1e9 / pairs.median(dim=0).values).tolist()
        rates = f"{our_rate:.2f} GB/s, {our_rate / plain_rate:.0%} of the plain {plain_rate:.2f}"
        print(f"{name}, {size / 1e9:.2f} GB: {rates}", flush=True)


def functions(root):
    import forge_ray
    from forge_ray.config import Profiling

    timer, monitor, steps = forge_ray.CUDATimer(), forge_ray.DeviceMemoryMonitor(), itertools.count()
    profiler = forge_ray.build_profiler(Profiling(), str(root), rank=0)
    compute_mfu = forge_ray.compute_mfu

    def time_a_region():
        with timer("region"):
            pass

    for name, call in (
        ("compute_mfu", lambda: compute_mfu(7e4, 8e9, 989)),
        ("get_memory_stats", forge_ray.get_memory_stats),
        ("DeviceMemoryMonitor.read", monitor.read),
        ("a CUDATimer region", time_a_region),
        ("Profiler.step outside its range", lambda: profiler.step(next(steps))),
    ):
        print(f"{name}: {1e6 * statistics.median(timed(call) for _ in range(1000)):.1f} us")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (commands, disk, functions)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--keep", help="a folder for the two runs, which the next call uses again")
    options = parser.parse_args()
    with contextlib.nullcontext(options.keep) if options.keep else tempfile.TemporaryDirectory() as place:
        for each in SETTINGS:
            if not Path(place, each).exists():
                make_run(Path(place, each), each)
        for part in options.parts:
            parts[part](Path(place))
