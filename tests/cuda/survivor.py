"""A real worker actor as rank 0 of groups whose other ranks only echo its control messages."""

import contextlib
import itertools
import threading
import time

import orjson
import ray
import torch.distributed as dist
from forge_ray.cluster.hub import Hub
from forge_ray.cluster.keeper import Keepers
from forge_ray.cluster.messages import Seat

from forge_ray.checkpoint.catalog import LastSave
from forge_ray.cluster import nodes
from forge_ray.cluster.worker import TrainWorker, train_rank
from forge_ray.commands.plan import make_plan
from forge_ray.commands.planning.provenance import make_record, write_files
from forge_ray.elastic.worker.control import Control
from forge_ray.runs import succeed
from tests.cuda.driver import driver


class Survivor:
    def __init__(self, job):
        plan = make_plan(job)
        submission = succeed(plan.run, None, make_record(plan, None))
        write_files(submission, plan, None)
        self._hub, self._keepers, self._node = (
            Hub.start(submission),
            Keepers(),
            nodes.own_id(),
        )
        self._keepers.ensure(self._node, 2**30)
        worker = ray.remote(num_gpus=1, max_concurrency=8, runtime_env=nodes.Need(1, 1).runtime_env)(
            TrainWorker
        )
        self.actor, self.attempt = worker.remote("survivor"), 0
        self.slowest_answer = 0
        self.actor.warm_up.remote(plan.job, submission, self._hub)
        assert self.until(lambda status: status.is_warm or status.outcome).outcome is None

    def close(self):
        ray.kill(self.actor)
        self._hub.close("stopped", 10)

    def read(self, name):
        return ray.get(self.actor.__ray_call__.remote(lambda _: getattr(driver, name)), timeout=60)

    def set(self, **switches):
        ray.get(
            self.actor.__ray_call__.remote(lambda _: [setattr(driver, *each) for each in switches.items()])
        )

    def join(self, world_size, peers=None):
        """By default all the other ranks come."""
        self.attempt += 1
        address = ray.get(self.actor.open_store.remote())
        keepers = self._keepers
        nodes = [self._node] * world_size
        room = {self._node: float("inf")}
        seat = Seat(self.attempt, nodes, address, keepers.actors, room, None, LastSave(0, time.time()), False)
        peers = world_size - 1 if peers is None else peers
        threading.Thread(target=_echo, args=(address, world_size, peers), daemon=True).start()
        self.actor.start.remote(train_rank, seat, 0)

    def steps(self, count=3):
        status = self.until(
            lambda status: status.attempt == self.attempt and (status.step >= count or status.outcome)
        )
        assert status.outcome is None, status.outcome

    def abort(self):
        self.actor.abort.remote(self.attempt)

    def leaves(self):
        """Its outcome, and the seconds until then."""
        began, self.slowest_answer = time.monotonic(), 0
        outcome = self.until(lambda status: status.attempt == self.attempt and status.outcome).outcome
        return outcome, time.monotonic() - began

    def status(self):
        asked = time.monotonic()
        status = ray.get(self.actor.status.remote(0.02), timeout=60)
        self.slowest_answer = max(self.slowest_answer, time.monotonic() - asked)
        return status

    def until(self, condition):
        deadline = time.monotonic() + 300
        while not condition(status := self.status()):
            assert time.monotonic() < deadline, status
        return status


def _echo(address, world_size, peers):
    with contextlib.suppress(dist.DistError):  # the next group closes this store
        store = dist.PrefixStore("control", dist.TCPStore(*address))
        controls = [Control(store, world_size) for _ in range(peers)]
        for number in itertools.count(1) if peers else []:
            value = orjson.loads(store.get(f"{number}/posted"))
            for control in controls:
                control.post(value)
