"""Times the training side of the data: one reader, a huge manifest, and a run's wait for batches.

python -m benchmarks.reading DATASET

DATASET is a local dataset of at least 50 M tokens. It is copied to a SeaweedFS server (`weed` on PATH).
"""

import argparse
import json
import secrets
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from forge_ray.config import Data, Job, Train
from forge_ray.data.prepare.shuffle import SHARD_TOKENS
from forge_ray.data.stream import Stream
from forge_ray.storage import Folder
from tests.support.s3 import s3_server

READ_TOKENS = 40_000_000
OPEN = """
import sys, time
import pyarrow.fs
from forge_ray.config import Data, Job
from forge_ray.data.stream import Stream

def peak():
    return int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) / 1e3

before, began = peak(), time.perf_counter()
plan = Stream(Job(data=Data(path=sys.argv[1], seq_len=2048))).plan()
print(f"{time.perf_counter() - began:.3f} s, {peak() - before:.0f} MB; {plan[0]}")
"""


def one_reader(path: str, seq_len: int) -> None:
    rows = 2**19 // seq_len
    stream = Stream(Job(data=Data(path=path, seq_len=seq_len), train=Train(global_batch=rows)))
    began = time.perf_counter()
    with stream.prefetched(range(1, READ_TOKENS // 2**19), range(rows)) as batches:
        tokens = sum(batch.inputs.size for batch in batches)
    print(f"reading {path}, seq_len {seq_len}: {tokens / (time.perf_counter() - began) / 1e6:.1f} M tokens/s")


def huge_manifest(dataset: Folder, target: Folder) -> None:
    """Only the manifest is made, with shards at the smallest average size that prepare writes."""
    manifest, shards = dataset.read_json("manifest.json"), 10**12 // (SHARD_TOKENS // 2) + 1
    manifest["splits"]["train"] = {
        "tokens": [SHARD_TOKENS // 2] * shards,
        "documents": [9000] * shards,
        "checksums": [secrets.token_hex(8) for _ in range(shards)],
    }
    target.write_json("manifest.json", manifest)
    print(f"opening {shards:,} shards: ", end="", flush=True)
    subprocess.run([sys.executable, "-c", OPEN, target.uri], check=True)


def waiting_share(dataset: Folder, storage: Folder, steps: int) -> None:
    command = [sys.executable, "-m", "forge_ray"]
    settings = [f"data.path={dataset}", f"run.storage={storage}", f"train.steps={steps}"]
    settings += ["cluster.max_workers=1", "metrics.enable_mlflow=false"]
    subprocess.run([*command, "train", *settings], check=True, capture_output=True)
    history = subprocess.check_output([*command, "history", f"{storage}/tiny"])
    rows = [row for row in map(json.loads, history.splitlines()) if "time/data_loading_share" in row]
    shares = [row["time/data_loading_share"] for row in rows]
    step_time = statistics.median(row["train/step_time_sec"] for row in rows)
    print(f"waiting in {step_time:.3f} s steps: mean {statistics.mean(shares):.3%}, worst {max(shares):.3%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("dataset", type=Folder)
    parser.add_argument("--steps", type=int, default=100)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, s3_server(Path(folder)) as server:
        bucket = Folder(server.uri)
        for name in arguments.dataset.sizes():
            (bucket / "data").write(name, arguments.dataset.read(name))
        for dataset in (arguments.dataset, bucket / "data"):
            for seq_len in (128, 2048):
                one_reader(dataset.uri, seq_len)
        huge_manifest(arguments.dataset, bucket / "huge")
        waiting_share(bucket / "data", bucket / "runs", arguments.steps)


if __name__ == "__main__":
    main()
