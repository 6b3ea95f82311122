"""What a submission records, so that its run can be reproduced."""

import hashlib
import platform
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any

import forge_ray
from forge_ray.commands.plan import Plan
from forge_ray.config.parse import to_toml
from forge_ray.models.hf.files import TOKENIZER_FILE
from forge_ray.models.shape import flops_per_token, parameter_count, split_step
from forge_ray.runs import Submission

PACKAGES = ("torch", "ray", "numpy", "pyarrow", "tokenizers", "safetensors")


def make_record(plan: Plan, job_file: bytes | None) -> dict[str, Any]:
    job, tokenizer = plan.job, plan.stream.tokenizer
    return {
        "config": job.model_dump(mode="json"),
        "model_as_given": plan.model_as_given.model_dump(mode="json"),
        "parameters": parameter_count(job.model),
        "flops_per_token": flops_per_token(job.model, job.data.seq_len),
        "origin": asdict(plan.origin),
        "parent": job.run.fork_from and f"{split_step(job.run.fork_from)[0]}@{plan.origin.step}",
        "fingerprints": plan.stream.fingerprints(),
        "tokenizer": {name: getattr(tokenizer, name) for name in ("name", "fingerprint", "bos", "eos")},
        "source_sha256": _source_hash(),
        "job_file_sha256": job_file and hashlib.sha256(job_file).hexdigest(),
        "versions": {"python": platform.python_version(), "forge-ray": forge_ray.__version__}
        | {name: version(name) for name in PACKAGES},
    }


def write_files(submission: Submission, plan: Plan, job_file: bytes | None) -> None:
    config = to_toml(plan.job).encode()
    submission.folder.write("config.toml", config)
    submission.run.write("config.toml", config)
    submission.folder.write(TOKENIZER_FILE, plan.stream.tokenizer.read_json())
    plan.inheritance.write(submission)
    if job_file:
        submission.folder.write("job.py", job_file)


def code_changes(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    changes = ["forge-ray's source"] if old["source_sha256"] != new["source_sha256"] else []
    if old["job_file_sha256"] != new["job_file_sha256"]:
        changes.append("the job file")
    was = old["versions"]
    return changes + [
        f"{name} {was.get(name)} to {now}" for name, now in new["versions"].items() if was.get(name) != now
    ]


def _source_hash() -> str:
    package, digest = Path(forge_ray.__file__).parent, hashlib.sha256()
    for file in sorted(package.rglob("*.py")):
        digest.update(f"{file.relative_to(package)}\0".encode() + file.read_bytes())
    return digest.hexdigest()
