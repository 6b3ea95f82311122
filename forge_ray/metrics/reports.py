"""What a rank tells the hub."""

import time
import uuid
from collections.abc import Mapping
from typing import Any, NamedTuple

from forge_ray.metrics.secrets import plain_json

Event = dict[str, Any]
# A step's place in a submission: the attempt, then the count of earlier steps in that attempt.
# Step numbers cannot serve, because they have gaps and go back.
Place = tuple[int, int]
# Seconds since the state in the newest complete snapshot, and committed checkpoint, was taken.
AGES = ("cluster/snapshot_age_sec", "cluster/checkpoint_age_sec")
# Seconds of work that the loss of one node would undo: 0 with replicas, or else the lesser age.
WORK_AT_RISK = "cluster/work_at_risk_sec"


class Worker(NamedTuple):
    attempt: int
    rank: int
    world_size: int
    pid: int
    node_id: str
    host: str
    device: str
    peak_tflops: float  # 0 where it is not known
    peak_source: str
    flops_per_token: float


class Origin(NamedTuple):
    """The worker group that made a replayed step."""

    world_size: int
    began: float


class StepReport(NamedTuple):
    number: int  # of earlier steps in the attempt
    step: int
    tokens: int | None
    loss: float | None
    started: float
    ended: float
    grad_norm: float | None = None
    lr: float | None = None
    loss_tokens: int | None = None
    global_loss: float | None = None
    compute_sec: float | None = None
    data_loading_sec: float | None = None
    checkpoint_sec: float | None = None
    extra: Mapping[str, float] | None = None
    logged: bool = False
    total: int | None = None  # the loop's last step, where the submission's record has none
    is_step: bool = True  # or else a report from outside the loop, which follows `step`
    retracts: int | None = None  # the attempt's earlier steps, of which this was the last, were no steps
    origin: Origin | None = None
    exchange_sec: float | None = None  # of gradients between replicas, with the wait for the last to begin
    sent_bytes: int | None = None  # to other replicas


class Batch(NamedTuple):
    worker: Worker
    steps: list[StepReport]
    sample: dict[str, float]  # memory and device counters, by metric name
    urgent: bool = False  # store it now, and answer only then


class Receipt(NamedTuple):
    hub_id: str  # a new one has lost whatever was not stored
    stored: Place  # all steps up to here are in the journal


def send_interval(world_size: int) -> float:
    """Seconds between a rank's batches: the hub takes at most 500 calls a second at any size."""
    return max(0.25, world_size / 500)


def make_event(kind: str, message: str, **fields: Any) -> Event:
    """Plain JSON values, free of credentials. The id lets the hub drop a repeat."""
    text = str(message).encode(errors="replace").decode()
    return plain_json({"id": uuid.uuid4().hex, "time": time.time(), **fields, "kind": kind, "message": text})
