"""A worker like that of forge_ray/cluster/worker.py, on a pipe instead of Ray, with traps in its path."""

import gc
import itertools
import multiprocessing
import os
import random
import signal
import threading
import traceback
from collections import Counter
from functools import cache
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle, send_handle
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import psutil
import torch

from forge_ray.checkpoint.shard_file import ShardFile
from forge_ray.data.stream import HeldOut, Stream
from forge_ray.elastic.worker import peer_copy
from forge_ray.elastic.worker.attempt import Attempt, Leave, WorkerContext
from forge_ray.elastic.worker.process_group import Links, open_store
from forge_ray.elastic.worker.steps import Steps
from forge_ray.train import exchange, loop, shares
from forge_ray.train.engine import Engine, warm_up
from forge_ray.train.layout import ReplicaLayout, WorkerSpec
from forge_ray.train.loss import LossModule
from forge_ray.train.optimizers.muon import Muon
from forge_ray.train.step_stats import StepStats
from tests.support import ranks

HOST = "127.0.0.1"


class Trap(NamedTuple):
    place: str
    passes: int  # before it springs
    action: str  # "die", "raise", or "wait" for the abort


class NoStores:
    def clear(self, node, attempt):
        """Snapshots are off, so no store holds anything."""

    def replicator(self, index, is_aborted):
        return lambda *_: False


def start_worker():
    """Its pid and pipe. It is forked from a process that has already imported all that a step needs."""
    ours, theirs = multiprocessing.Pipe()
    send_handle(_nursery(), theirs.fileno(), None)
    theirs.close()
    return ours.recv(), ours


@cache
def _nursery():
    ours, theirs = multiprocessing.Pipe()
    ranks.start_process(_fork_on_request, theirs)
    return ours


def _fork_on_request(requests):
    torch.set_num_threads(1)
    with mock.patch("torch.Tensor.backward"):  # autograd refuses to run in a fork of a process that used it
        warm_up(job := ranks.small_job(), ranks.CPU, [1])
    Stream(job).batch(1, [0])
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while True:
        try:
            pipe = Connection(recv_handle(requests))
        except EOFError:
            return
        if not os.fork():
            try:
                Worker(pipe).serve()
            except (EOFError, ConnectionError):
                pass
            except BaseException:
                traceback.print_exc()
            os._exit(0)
        pipe.close()


class Worker:
    """It is its own reporter, so the test hears of every step."""

    def __init__(self, pipe):
        self._pipe, self._sending = pipe, threading.Lock()
        self._context = self._attempt = self._thread = self._trap = None
        self._is_copying = False
        self._lay_traps()

    def serve(self):
        self._pipe.send(os.getpid())
        while True:
            name, *arguments = self._pipe.recv()
            if (answer := getattr(self, name)(*arguments)) is not None:
                self._send("answer", answer)

    # What the test asks for.

    def prepare(self, job, submission, node, moves_rows):
        if moves_rows:  # after almost every step, since this worker seems to have any speed
            shares.WINDOW_SECONDS, shares.FEWEST_STEPS = 0, 1
            add_timing, draw = shares.Shares.add_timing, random.Random(node)
            shares.Shares.add_timing = lambda self, _, rows: add_timing(self, rows * draw.uniform(1, 5), rows)
        prepared = loop.Prepared(job, WorkerSpec(node, "cpu", 2**34), Stream(job), 1.0, 1, shares.Pace())
        self._context = WorkerContext(
            job, submission, ranks.CPU, None, lambda *_, **__: None, lambda **_: self, prepared, HOST, True
        )

    def open_store(self):
        self._store = open_store(HOST)
        return HOST, self._store.port

    def run(self, assignment, steps, trap):
        self._attempt = Attempt(self._context, assignment, lambda: None)
        self._steps_left, self._trap, self._passes = steps, trap, 0
        self._thread = threading.Thread(target=self._run, args=(self._attempt,), daemon=True)
        self._thread.start()

    def abort(self, lost):
        if attempt := self._attempt:
            attempt.abort(lost)

    def save(self, held, entry):
        return self._context.replica.save(held, entry)

    def resources(self):
        self._thread.join()
        gc.collect()
        process = psutil.Process()
        tensors = [each for each in gc.get_objects() if type(each) is torch.Tensor]
        storages = {each.untyped_storage().data_ptr(): each.untyped_storage().nbytes() for each in tensors}
        return SimpleNamespace(
            threads=process.num_threads(),
            files=process.num_fds(),
            tensor_bytes=sum(storages.values()),
            resident_bytes=process.memory_info().rss,
        )

    # As a reporter.

    def step(self, step, *, tokens, global_loss, extra, **_):
        self._send("step", step, global_loss, tokens)
        self.outside_loop(step, extra)
        if step % self._context.job.checkpoint.every_steps == 0:
            self._send_states()
        self._steps_left -= 1
        if not self._steps_left:
            self._attempt.ask_to_leave(durably=False)

    def outside_loop(self, step, extra):
        if "eval/loss" in extra:
            self._send("evaluation", step, extra["eval/loss"])

    def flush(self, timeout):
        return True

    deliver = flush

    def close(self, timeout):
        """Every report has been sent."""

    def _run(self, attempt):
        try:
            attempt.run(loop.train)
            outcome = "finished"
        except Leave:
            outcome = "left"
        except Exception as error:
            is_echo = isinstance(error, ConnectionError | torch.distributed.DistError) or "gloo" in str(error)
            is_bug = isinstance(error, AssertionError | LookupError | TypeError | AttributeError | ValueError)
            is_expected = (is_echo or attempt.group.was_told_to_abort) and not is_bug
            outcome = "aborted" if is_expected else traceback.format_exc()
            attempt.abort()
        restored = attempt.progress.restored and attempt.progress.restored[0]
        try:
            attempt.close()
        except Exception:
            outcome = traceback.format_exc()
        self._attempt = None
        self._send_states()
        self._send("ended", outcome, self._context.replica.held(), restored)

    def _send_states(self):
        kept = self._context.replica
        for held in kept.held():
            tensors = {name: shard.local.numpy() for name, shard in kept.find(held).tensors.items()}
            self._send("state", held, tensors)

    def _send(self, *message):
        with self._sending:
            self._pipe.send(message)

    def _pass(self, place):
        """True if the trap has sprung here."""
        trap, attempt = self._trap, self._attempt
        if not (trap and attempt and trap.place == place):
            return False
        self._passes += 1
        if self._passes <= trap.passes:
            return False
        self._trap = None
        self._send("trapped")
        if trap.action == "die":
            os.kill(os.getpid(), signal.SIGKILL)
        if trap.action == "raise":
            raise FloatingPointError("on purpose")
        attempt.group.aborted.wait()
        return True

    def _lay_traps(self):
        peer_copy.BATCH_BYTES, exchange.ROUND_BYTES = 256 << 10, 128 << 10
        _before(LossModule, "forward", lambda *_: self._pass("forward"))
        _before(Engine, "update", lambda *_: self._pass("before the update"))
        _before(Muon, "step", lambda *_: self._pass("update"))
        _before(HeldOut, "batch", lambda *_: self._pass("evaluation"))
        _before(ShardFile, "seal", lambda *_: self._pass("checkpoint"))
        _before(Steps, "__init__", lambda *_: self._pass("after the copy"))
        _before(Links, "transfer", lambda *_: self._pass("exchange" if self._attempt.uses_steps else "copy"))
        _before(
            StepStats, "add", lambda *_: self._attempt.progress.first_step_began or self._pass("finishing")
        )
        accumulate, confirm, choose_layout = Engine.accumulate, Steps.confirm_step, loop.choose_layout

        def accumulate_and_tell(engine, step, rows, *arguments):
            accumulate(engine, step, rows, *arguments)
            self._send("rows", step, list(rows))

        def confirm_unheard(steps):
            confirm(steps)
            if self._pass("commit"):
                raise ConnectionAbortedError("the answer never came")

        def replica_on_each_node(job, workers):
            bounds = [0, *itertools.accumulate(Counter(each.node for each in workers).values())]
            replicas = [ReplicaLayout(range(a, b), b - a == 3) for a, b in itertools.pairwise(bounds)]
            micro_batches = [job.train.micro_batch] * len(workers)
            return choose_layout(job, workers)._replace(replicas=replicas, micro_batches=micro_batches)

        Engine.accumulate, Steps.confirm_step = accumulate_and_tell, confirm_unheard
        loop.choose_layout = replica_on_each_node


def _before(owner, name, hook):
    original = getattr(owner, name)

    def hooked(*arguments, **options):
        hook(*arguments)
        return original(*arguments, **options)

    setattr(owner, name, hooked)
