"""What the service costs around the step, and whether its numbers agree with a clock outside it.

usage: python benchmarks/end_to_end.py [clock] [service]
"""

import multiprocessing
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1]))

from forge_ray.cli.job_file import job_from_arguments
from forge_ray.commands.plan import make_plan
from forge_ray.metrics.history import history
from forge_ray.storage import Folder
from tests.support.jobs import FORGE_RAY
from tests.support.ray_head import ray_head

MODEL_34M = "model.preset=llama-34m model.vocab_size=32000 data.seq_len=512 train.micro_batch=8"
TRACKERS = "metrics.enable_mlflow=true metrics.enable_wandb=true metrics.enable_tensorboard=true"
BARE_STEPS, SUBMITTED_STEPS, WARM_STEPS = 10, 50, 10


def clock(folder):
    """The reported rates against the times at which the log's lines reach this process."""
    for micro_batch, steps in ((8, 800), (2, 400)):
        settings = [f"run.name={micro_batch}", f"train.micro_batch={micro_batch}", f"train.steps={steps}"]
        command = [*FORGE_RAY, "train", f"run.storage={folder}", "cluster.max_workers=1", *settings]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as job:
            seen = [time.time() for line in job.stdout if re.match(r"step +\d", line)]
        rates = [row["train/tokens_per_sec"] for row in history(Folder(folder / str(micro_batch)))]
        claimed = np.cumsum([10 * 8 * 128 / rate for rate in rates])
        slope = np.polyfit(claimed[2:-1], seen[2:-1], 1)[0]  # a fit, since lines come in batches
        print(f"micro-batch {micro_batch}: the reported rate is {slope:.2%} of tokens over wall time")


def serve_bare_engine(settings, pipe):
    """Answers each request with the seconds of some steps."""
    import torch
    import torch.distributed as dist

    from forge_ray.train.engine import Engine, warm_up

    plan, device = make_plan(job_from_arguments(settings)), torch.device("cpu")
    torch.set_num_threads(int(plan.job.cluster.cpus_per_worker))
    warm_up(plan.job, device, [8])
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    engine = Engine(plan.job, device, 1)
    engine.initialize()
    while count := pipe.recv():
        steps = (engine.step(step, plan.stream.batch(step, range(8))) for step in range(1, count + 2))
        pipe.send(list(np.diff([step.wait().ended for step in steps])))


def service(folder):
    """The bare engine runs before and after the job, alone and beside a Ray head that has no job."""
    for threads in (1, 2):
        settings = [
            *MODEL_34M.split(),
            f"train.steps={SUBMITTED_STEPS}",
            f"run.storage={folder}",
            f"cluster.cpus_per_worker={threads}",
            "cluster.max_workers=1",
        ]
        pipe, theirs = multiprocessing.Pipe()
        engine = multiprocessing.Process(target=serve_bare_engine, args=(settings, theirs), daemon=True)
        engine.start()

        def bare(count=BARE_STEPS, pipe=pipe):
            pipe.send(count)
            return pipe.recv()

        bare(2)
        alone = bare()
        with tempfile.TemporaryDirectory() as logs, ray_head(Path(logs)) as ray:
            job = ["jobs/tiny.py", f"run.name={threads}", *settings, *TRACKERS.split()]
            assert ray("job", "submit", *job).returncode == 0
            beside_ray = np.mean(bare())
        alone = np.mean(alone + bare())
        engine.kill()
        ends = [row["time"] for row in history(Folder(folder / str(threads)), every_step=True)]
        submitted = np.diff(ends)[WARM_STEPS:].mean()
        print(
            f"{threads} thread(s): a bare step takes {alone:.3f} s; "
            f"beside an idle Ray {beside_ray:.3f} s ({alone / beside_ray:.1%} of the rate); "
            f"submitted {submitted:.3f} s ({alone / submitted:.1%})",
            flush=True,
        )


if __name__ == "__main__":
    parts = {part.__name__: part for part in (clock, service)}
    for chosen in sys.argv[1:] or parts:
        with tempfile.TemporaryDirectory() as scratch:
            parts[chosen](Path(scratch))
