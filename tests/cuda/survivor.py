"""Real worker actors that run our trainer, with the test in the place of the controller and of Ray Train."""

import contextlib
import itertools
import time
from collections import Counter, defaultdict
from dataclasses import replace
from typing import NamedTuple
from unittest import mock

import pytest
import ray

from forge_ray.checkpoint.catalog import LastSave
from forge_ray.cluster import nodes
from forge_ray.cluster.connect import connected
from forge_ray.cluster.metrics.hub import Hub
from forge_ray.cluster.snapshot_actor import SnapshotActors, start_snapshot_actor
from forge_ray.cluster.worker import Setup, TrainWorker
from forge_ray.commands.plan import make_plan
from forge_ray.commands.planning.provenance import make_record, write_files
from forge_ray.config import Job
from forge_ray.config.parse import parse_assignments, updated
from forge_ray.elastic.worker.assignment import RankAssignment
from forge_ray.models.shape import parameter_count
from forge_ray.runs import succeed
from forge_ray.train.admission import Admission, train_on_worker
from tests.cuda.driver import driver
from tests.support.servers import wait_for

REMOTE_ERROR = 6
SENDS, GATHERS = 1, 2  # for the driver's `dead_in`
HEALTHY = {"queue_room": 1024} | dict.fromkeys(
    [
        "peer_dead",
        "dead_in",
        "init_hangs",
        "first_send_hangs",
        "async_error",
        "only_triton_blocks",
        "abort_waits",
    ],
    0,
)
SETTINGS = """
    model.preset=llama-135m model.n_layers=2 data.seq_len=2048 train.steps=100000000 train.global_batch=8
    train.micro_batch=4 train.dtype=bfloat16 train.reshard=true train.compile=false
    metrics.enable_mlflow=false
"""


class Counts(NamedTuple):
    syncs: int
    nccl_bytes: int
    sent_bytes: int
    comms_made: int


class _WatchedWorker(TrainWorker):
    def start_over(self, setup, prepare):
        if self._context:
            self._context.replica.take_apart()
            self._context.replica.forget_earlier()
        self._is_warming, self.rows, self.engines = False, defaultdict(list), 0
        self.warm_up(setup, prepare, None)

    def renew_context(self, attempt, arguments):
        self.counts = []  # at the end of each step

    def call(self, function, attempt):
        from forge_ray.train.engine import Engine

        finished, build, accumulate = attempt.progress.finished, Engine.__init__, Engine.accumulate

        def count(*arguments):
            self.counts.append(Counts(*(getattr(driver, name) for name in Counts._fields)))
            finished(*arguments)

        def note_engine(*arguments, **options):
            self.engines += 1
            build(*arguments, **options)

        def note_rows(engine, step, rows, *arguments, **options):
            self.rows[step] += rows
            accumulate(engine, step, rows, *arguments, **options)

        attempt.progress.finished = count
        with mock.patch.multiple(Engine, __init__=note_engine, accumulate=note_rows):
            function()


class Worker:
    def __init__(self, node):
        options = {"num_gpus": 0.5, "num_cpus": 0, "runtime_env": nodes.Need({"GPU": 1}).runtime_env}
        self.actor = ray.remote(max_concurrency=16, **options)(_WatchedWorker).remote("survivor")
        self.node, self.slowest_answer = node, 0

    def ask(self, function):
        return ray.get(self.actor.__ray_call__.remote(function), timeout=120)

    def read(self, name):
        return self.ask(lambda _: getattr(driver, name))

    def set(self, **switches):
        self.ask(lambda _: [setattr(driver, *each) for each in switches.items()])

    def blocks(self):
        wait_for(lambda: self.read("blocked"), "a call that waits for a lost peer")

    def each_step(self):
        """What it has counted in the steps of this group after the first."""
        counts = self.ask(lambda worker: list(worker.counts))
        pairs = itertools.pairwise(counts[1:])
        return [Counts(*(b - a for a, b in zip(*pair, strict=True))) for pair in pairs]

    def held_mib(self):
        return self.read("device_bytes") >> 20, self.read("pinned_bytes") >> 20

    def status(self):
        asked = time.monotonic()
        status = ray.get(self.actor.status.remote(0.02), timeout=60)
        self.slowest_answer = max(self.slowest_answer, time.monotonic() - asked)
        return status

    def until(self, condition, seconds=120):
        deadline = time.monotonic() + seconds
        while not condition(status := self.status()):
            assert time.monotonic() < deadline, status
        return status


class Workers:
    """Each is named by its node and a number, as in "a0"."""

    def __init__(self, names, storage, settings):
        self._by_name = {name: Worker(name[0]) for name in names.split()}
        job = updated(Job(), parse_assignments(f"{SETTINGS} {settings} run.storage={storage}".split()))
        self._plan = plan = make_plan(job)
        self.parameters = parameter_count(plan.job.model)
        self.submission = succeed(plan.run, None, make_record(plan, None))
        write_files(self.submission, plan, None)
        self.hub = Hub.start(self.submission)
        store, names = start_snapshot_actor(nodes.own_id()), {each.node for each in self._by_name.values()}
        self._stores = SnapshotActors(dict.fromkeys(names, store), dict.fromkeys(names, float("inf")))
        self.attempt, self.group = 0, []

    def __getitem__(self, name):
        return self._by_name[name]

    def start_over(self, settings="", names=None):
        """Afterwards they are warm, and hold no state."""
        job = updated(self._plan.job, parse_assignments(settings.split()))
        setup = Setup(job, self.submission, self.submission.record(), self.hub, "nccl", makes_replicas=True)
        chosen, calls = [self[name] for name in (names.split() if names else self._by_name)], []
        hellos = ray.get([worker.actor.hello.remote([]) for worker in chosen])
        for worker, (machine, _) in zip(chosen, hellos, strict=True):
            prepare = Admission(job).admit(replace(machine, node_id=worker.node), 2)
            calls.append(worker.actor.start_over.remote(setup, prepare))
        ray.get(calls)
        for worker in chosen:
            assert (status := worker.status()).is_warm, status.outcome.traceback

    def join(self, names, absent="", check_gpus=False):
        """From the newest state that a whole replica among them holds."""
        self.attempt += 1
        ranks = [self[name] for name in names.split()]
        self.group = [self[name] for name in names.split() if name not in absent.split()]
        held = Counter(
            (each.version, each.replica, each.shards) for one in ranks for each in one.status().held
        )
        version = max((key[0] for key, count in held.items() if count == key[2]), default=None)
        begun = ray.get([each.actor.begin.remote(self.attempt, {}, each is ranks[0]) for each in self.group])
        place, last_save = (
            ([each.node for each in ranks], begun[0][0], self._stores),
            LastSave(0, time.time()),
        )
        given = RankAssignment(self.attempt, *place, None, last_save, check_gpus, replica=version)
        ray.get([each.actor.run.remote(train_on_worker, given, ranks.index(each)) for each in self.group])

    def steps(self, count=3):
        """The first rank's status, once all have taken as many in this group."""

        def has_stepped(status):
            assert status.outcome is None, getattr(status.outcome, "traceback", status.outcome)
            return status.restored and status.step >= status.restored[0] + count

        return next(iter([worker.until(has_stepped) for worker in self.group]))

    def abort(self, lost=(), workers=None):
        for worker in workers or self.group:
            worker.actor.abort.remote(self.attempt, frozenset(lost))

    def leaves(self, worker):
        """Its outcome."""
        began, worker.slowest_answer = time.monotonic(), 0
        outcome = worker.until(lambda status: status.outcome, seconds=30).outcome
        print(f"left in {time.monotonic() - began:.2f} s, answering within {worker.slowest_answer:.2f} s")
        return outcome

    def disband(self, lost=()):
        self.abort(lost)
        for worker in self.group:
            worker.until(lambda status: status.outcome, seconds=30)
        for worker in self.group:
            worker.set(**HEALTHY)
        self.group = []


@contextlib.contextmanager
def workers_on_two_gpus(names, storage, settings=""):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_OVERRIDE_RESOURCES", '{"GPU": 2}')
        with connected():
            workers = Workers(names, storage, settings)
            yield workers
            workers.hub.close("stopped", 10)
