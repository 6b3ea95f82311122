"""Every setting, given extreme values, is accepted or refused at little cost."""

import os
import random
import subprocess
import sys
import time
from pathlib import Path

import orjson

from forge_ray.cli.job_file import job_from_arguments
from forge_ray.commands.plan import make_plan
from forge_ray.commands.planning.dry_run import describe
from forge_ray.commands.planning.provenance import make_record
from forge_ray.config.limits import LEAST, MOST
from forge_ray.config.parse import FIELDS
from forge_ray.elastic.status import Machine
from forge_ray.errors import BadInput
from forge_ray.train.admission import Admission
from forge_ray.train.memory import GIB
from forge_ray.train.optimizers.schedule import learning_rate
from tests.support.servers import CHECKOUT

NUMBERS = [0, -1, 1, 10**9, 2**63 - 1, 2**64, 10**30, "9" * 5000, 1e-5, 5e-324, 1e308, "nan", "inf", "1e999"]
TEXTS = [
    "",
    " ",
    "~nobody-here/x",
    "/\udcff",
    "a\0b",
    "\x1b[2J",
    "a\nb",
    "x" * 300,
    "x/" * 5000,
    "/dev/null/x",
]
TEXTS += ["s3://", "s3:/b", "s3:///b", "s3://[", "@", "/@" + "9" * 5000, "/dev/zero", ".py:", "[" * 5000]
GPU = Machine("node", "host", "10.0.0.1", 1, gpu_name="H100", gpu_bytes=80 * GIB)


def assignments():
    for key, field in FIELDS.items():
        kind = str(field.annotation)
        if "int" in kind or "float" in kind:
            shapes = (
                ["{}", "[{}]", "[[1,{}]]", "[1,{}]", "{{a={}}}"]
                if "[" in kind.replace("Annotated[", "")
                else ["{}"]
            )
            yield from ([f"{key}={shape.format(number)}"] for number in NUMBERS for shape in shapes)
        if "str" in kind:
            yield from ([f"{key}={text}"] for text in TEXTS)
    at_limits = [f"{key}={value}" for key, value in [*MOST.items(), *LEAST.items()]]
    draw = random.Random(0)
    yield from ([each] for each in at_limits)
    yield from (draw.sample(at_limits, draw.randint(2, 6)) for _ in range(100))


def outcome(arguments):
    """All that the driver works out before a worker starts."""
    try:
        plan = make_plan(job_from_arguments(arguments))
        orjson.dumps(make_record(plan, None))
        assert "\x1b" not in describe(plan)
        assert 0 <= learning_rate(plan.job, plan.job.train.steps) <= plan.job.optimizer.lr
        Admission(plan.job).check(GPU, 1)
    except BadInput:
        return "refused"
    return "accepted"


def try_all(storage):
    outcomes = set()
    for arguments in assignments():
        began = time.process_time()  # unlike the clock, this does not depend on the machine's load
        try:
            outcomes.add(outcome([f"run.storage={storage}", *arguments]))
            assert time.process_time() - began < 3
        except Exception as error:
            error.add_note(ascii([each[:80] for each in arguments]))
            raise
    assert outcomes == {"accepted", "refused"}
    assert peak_bytes() < GIB


def peak_bytes():
    """getrusage would count the parent's memory at the fork."""
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024


def test_extreme_settings_are_accepted_or_refused_within_3_seconds_and_1_gib(tmp_path):
    code = f"from tests.config.test_extremes import try_all; try_all({str(tmp_path)!r})"
    environment = os.environ | {"HF_HUB_OFFLINE": "1"}
    done = subprocess.run([sys.executable, "-c", code], cwd=CHECKOUT, env=environment, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()[-3000:]
