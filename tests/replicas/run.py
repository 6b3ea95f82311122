"""Takes real workers through groups and faults as the controller would, and checks them on the way."""

import contextlib
import os
import signal
import time
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from multiprocessing.connection import wait
from typing import NamedTuple

import numpy as np

from forge_ray import runs
from forge_ray.checkpoint.catalog import Entry, LastSave, checkpoints
from forge_ray.config.parse import updated
from forge_ray.data.stream import Stream
from forge_ray.elastic.worker.assignment import RankAssignment
from forge_ray.storage import Folder
from forge_ray.train.engine import Engine
from tests.replicas.worker import NoStores, Trap, start_worker
from tests.support.ranks import CPU, on_ranks, small_job
from tests.support.saved_state import loaded

HANG_SECONDS = 120
DIM = 32
MODELS = {
    "adamw": {"model": {"dim": DIM}},
    "muon": {"model": {"dim": DIM, "n_experts": 2}, "optimizer": {"name": "muon"}},
}
PLACES = (
    "forward",
    "exchange",
    "commit",
    "before the update",
    "update",
    "evaluation",
    "checkpoint",
    "copy",
    "after the copy",
    "finishing",
)


class Fault(NamedTuple):
    """A `kill` ends the victim, and an `abort` names nobody. After `silence`, its node is left out once."""

    kind: str
    place: str | float  # or seconds after the start
    victim: int = 0  # a rank
    passes: int = 0


@dataclass(eq=False)
class Worker:
    node: str
    pid: int
    pipe: object
    held: tuple = ()
    is_alive: bool = True

    def tell(self, *message):
        with contextlib.suppress(OSError):
            self.pipe.send(message)

    def ask(self, *message):
        self.pipe.send(message)
        return self.pipe.recv()[1]

    def kill(self):
        if self.is_alive:
            self.is_alive = False
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGKILL)


@dataclass
class Group:
    workers: list
    start: int  # the step that it was given
    holders: set  # of a complete replica, when it began
    has_struck: bool = False
    lost: set = field(default_factory=set)
    outcomes: dict = field(default_factory=dict)
    rows: dict = field(default_factory=lambda: defaultdict(dict))  # by step and worker
    tokens: dict = field(default_factory=lambda: defaultdict(dict))  # likewise, as reported

    @property
    def replicas(self):
        nodes = dict.fromkeys(each.node for each in self.workers)
        return [[each for each in self.workers if each.node == node] for node in nodes]


def job_of(model, steps, team_size):
    return small_job(
        **MODELS[model],
        train={"steps": steps, "global_batch": 10, "micro_batch": 2, "context_parallel": team_size},
        cluster={"min_workers": team_size},
        eval={"every_steps": 3, "sequences": 6},
        checkpoint={"every_steps": 4, "keep": 1000, "snapshots": False},
    )


def undisturbed(job, last):
    job = updated(job, {"train.context_parallel": 1})
    engine, stream, losses, evaluations = Engine(job, CPU, 1), Stream(job), {}, {}
    engine.initialize()
    for step in range(1, last + 1):
        losses[step] = engine.step(step, stream.batch(step, range(job.train.global_batch))).wait().loss
        if step % job.eval.every_steps == 0 or step == job.train.steps:
            evaluations[step] = engine.evaluate({"text": stream.held_out(stream.names[0])})["eval/loss"]
    return losses, evaluations


class Run:
    """A node's workers are one replica. With `spans_nodes`, each is told that it has a node to itself."""

    def __init__(self, folder, model, nodes, steps=30, spans_nodes=False, moves_rows=False, team_size=1):
        self.job, self._spans_nodes, self._moves_rows = (
            job_of(model, steps, team_size),
            spans_nodes,
            moves_rows,
        )
        self.submission = runs.submit(Folder(folder), {})
        self.workers, self.groups = [], []
        self.losses, self.evaluations = defaultdict(list), defaultdict(list)
        self._shards, self._states = defaultdict(dict), {}
        self._away = set()
        self.compared_checkpoints = 0
        self.add(nodes)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for worker in self.workers:
            worker.kill()
            worker.pipe.close()

    @property
    def living(self):
        return sorted((each for each in self.workers if each.is_alive), key=lambda each: each.node)

    @property
    def at_hand(self):
        return [each for each in self.living if each not in self._away] or self.living

    @property
    def has_finished(self):
        return bool(self.groups) and set(self.groups[-1].outcomes.values()) == {"finished"}

    def add(self, nodes):
        """A worker for each letter."""
        for node in nodes:
            self.workers.append(worker := Worker(node, *start_worker()))
            worker.tell("prepare", self.job, self.submission, node, self._moves_rows)

    def train(self, steps=2, fault=None, workers=None):
        """One group, until the fault or for about so many steps."""
        workers = workers or self.at_hand
        saved = self._last_saved()
        version, replicas = self._newest(workers, saved)
        holders = {worker for replica in replicas for worker, _ in replica}
        group = Group(workers, version.step if version else saved, holders)
        self.groups.append(group)
        nodes = [f"{each.node}{each.pid if self._spans_nodes else ''}" for each in workers]
        common = (len(self.groups), nodes, workers[0].ask("open_store"), NoStores(), None)
        for rank, worker in enumerate(workers):
            given = RankAssignment(*common, LastSave(saved, time.time()), False, replica=version, rank=rank)
            worker.tell("run", given, steps, _trap(fault, rank))
        self._watch(group, fault)
        self._away = group.lost
        self._check_outcomes(group, fault)
        self._check_rows(group)
        self._check_that_steps_stand(group)
        return group

    def save_held(self):
        """As the controller does between groups."""
        version, (replica, *_) = self._newest(self.living, 0)
        entry = Entry.new(self.submission, len(self.groups), version.step)
        entry.commit(self.submission, [worker.ask("save", held, entry) for worker, held in replica])
        return entry

    def check(self):
        """Returns the largest difference from an undisturbed run's losses."""
        last = max(self.losses)
        assert sorted(self.losses) == list(range(1, last + 1)), "a step was never reported"
        losses, evaluations = on_ranks(1, undisturbed, self.job, last)[0]
        worst = max(abs(loss - losses[step]) for step, each in self.losses.items() for loss in each)
        assert worst < 1e-5, worst
        for step, each in self.evaluations.items():
            np.testing.assert_allclose(each, evaluations[step], atol=1e-5, rtol=0)
        for entry in checkpoints(self.submission.run):
            saved = {name: shard.local.numpy() for name, shard in loaded(entry).tensors.items()}
            if state := self._states.get((int(entry.writer.rpartition("-")[2]), entry.step)):
                np.testing.assert_equal(saved, state)
                self.compared_checkpoints += 1
        return worst

    def _last_saved(self):
        return max((entry.step for entry in checkpoints(self.submission.run)), default=0)

    def _newest(self, workers, saved):
        """A version, and its complete replicas."""
        found = defaultdict(list)
        for worker in workers:
            for held in (each for each in worker.held if each.version.step >= saved):
                found[held.version, held.replica].append((worker, held))
        complete = {key: each for key, each in found.items() if len(each) == each[0][1].shards}
        newest = max((version for version, _ in complete), default=None)
        return newest, [each for (version, _), each in complete.items() if version == newest]

    def _watch(self, group, fault):
        inside, began, told = {each.pipe: each for each in group.workers}, time.monotonic(), None
        is_timed = bool(fault) and not isinstance(fault.place, str)
        while inside:
            waited = time.monotonic() - began
            assert waited < HANG_SECONDS, f"ranks {list(map(group.workers.index, inside.values()))} hang"
            if is_timed and not group.has_struck and waited >= fault.place:
                self._strike(group, fault)
            for pipe in wait(inside, 0.01):
                worker = inside[pipe]
                try:
                    kind, *content = pipe.recv()
                except (EOFError, OSError):
                    assert group.has_struck, f"rank {group.workers.index(worker)} crashed"
                    assert not worker.is_alive, f"rank {group.workers.index(worker)} crashed"
                    group.lost.add(inside.pop(pipe))
                    continue
                if kind == "trapped":
                    self._strike(group, fault)
                elif kind == "ended":
                    group.outcomes[inside.pop(pipe)], worker.held, restored = content
                    assert restored in (None, 0, group.start), restored
                else:
                    self._hear(group, worker, kind, *content)
            has_failed = set(group.outcomes.values()) - {"left", "finished"}
            is_called_off = group.has_struck and fault.kind == "abort"
            lost = frozenset(map(group.workers.index, group.lost))
            if (has_failed or is_called_off or lost) and told != lost:
                told = lost
                for worker in inside.values():
                    worker.tell("abort", lost)

    def _strike(self, group, fault):
        group.has_struck, victim = True, group.workers[fault.victim]
        if fault.kind == "kill":
            victim.kill()
        elif fault.kind == "silence":
            group.lost |= {each for each in group.workers if each.node == victim.node}

    def _hear(self, group, worker, kind, key, *content):
        if kind == "step":
            self.losses[key].append(content[0])
            group.tokens[key][worker] = content[1]
        elif kind == "evaluation":
            self.evaluations[key].append(content[0])
        elif kind == "rows":
            group.rows[key][worker] = content[0]
        else:
            self._check_bits(key, content[0])

    def _check_bits(self, held, tensors):
        shards = self._shards[held.version, held.replica]
        shards[held.shard] = tensors
        if len(shards) == held.shards:
            whole = {
                name: np.concatenate([shards[at][name] for at in range(held.shards)]) if first.ndim else first
                for name, first in tensors.items()
            }
            known = self._states.setdefault(held.version, whole)
            differing = [name for name in known if whole[name].tobytes() != known[name].tobytes()]
            assert not differing, f"{held}: {differing}"

    def _check_outcomes(self, group, fault):
        allowed = {"left", "finished", "aborted"} if group.has_struck else {"left", "finished"}
        for outcome in sorted(group.outcomes.values(), key=len, reverse=True):
            assert outcome in allowed or (fault and fault.kind == "raise" and "on purpose" in outcome), (
                outcome
            )

    def _check_rows(self, group):
        """Each counts once, and none that a surviving replica has gradients of is computed again."""
        job = self.job
        for tokens in group.tokens.values():
            if len(tokens) == len(group.workers):
                assert sum(tokens.values()) == job.train.global_batch * job.data.seq_len
        if len(self.groups) < 2 or len((last := self.groups[-2]).replicas) < 2:
            return
        # One that comes back may bring rows of its own, which then count instead.
        if any(each not in last.workers for each in group.holders):
            return
        step = group.start + 1
        computed = Counter(row for rows in group.rows.get(step, {}).values() for row in rows)
        earlier = last.rows.get(step, {})
        for replica in last.replicas:
            has_survived = all(last.outcomes.get(each) == "aborted" for each in replica)
            is_kept = has_survived and replica in group.replicas and last.lost.isdisjoint(replica)
            if is_kept and all(each in earlier and each in group.holders for each in replica):
                assert not any(computed[row] for each in replica for row in earlier[each])

    def _check_that_steps_stand(self, group):
        if len(group.replicas) < 2:
            return
        survivors = [each for each in self.living if each not in group.lost]
        version, _ = self._newest(survivors, saved := self._last_saved())
        next_start = version.step if version else saved
        for replica in group.replicas:
            if set(replica) <= set(survivors):
                finished = [step for step, heard in group.tokens.items() if heard.keys() & set(replica)]
                assert next_start >= max(finished, default=0), "a finished step would be made again"
        if not group.rows and group.holders and group.holders <= set(survivors):
            assert next_start >= group.start, "the state was lost while it was being passed on"


def _trap(fault, rank):
    if fault and isinstance(fault.place, str) and (rank == fault.victim or fault.kind == "raise"):
        return Trap(fault.place, fault.passes, {"kill": "die", "raise": "raise"}.get(fault.kind, "wait"))
    return None


def strike_at_random(run, random):
    """Changes the cluster at times, and trains with one fault. Returns that if it has struck."""
    while len({each.node for each in run.living}) < random.choice([1, 2, 2, 3, 3]) or random.random() < 0.2:
        node = random.choice("abc")
        if len(run.living) >= 6:
            break
        if sum(each.node == node for each in run.living) < 3:
            run.add(node)
    place = random.choice([*PLACES, None, None, None]) or random.uniform(0, 0.8)
    passes = random.randrange(
        {"forward": 4, "exchange": 8, "copy": 4, "commit": 2, "update": 2}.get(place, 1)
    )
    kind = random.choice(["kill", "kill", "abort", "silence"])
    fault = Fault(kind, place, random.randrange(len(run.at_hand)), passes)
    return fault if run.train(4, fault).has_struck else None
