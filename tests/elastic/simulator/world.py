"""The clock, Ray and storage: carries out the controller's actions, and tells it what a head would hear."""

import heapq
import itertools
import random
import time
from dataclasses import dataclass, replace

from forge_ray.checkpoint.catalog import LastSave
from forge_ray.elastic import messages as m
from forge_ray.elastic.controller import Controller
from forge_ray.elastic.liveness import HEARTBEAT_SECONDS
from forge_ray.elastic.status import Failure, Machine, Status
from tests.elastic.simulator import faults
from tests.elastic.simulator.invariants import WAIT_SECONDS, Checks
from tests.elastic.simulator.machines import NEVER, Device, Host, Network, Process, Store
from tests.elastic.simulator.replicas import ReplicatedRun
from tests.elastic.simulator.training import Run

START = 1_000_000.0
INSTANT = 0.05  # all that happens within one reaches the controller together
KNOCK_AFTER_SECONDS, KNOCK_SECONDS = 0.6, 1.26
WARM, NO_PIDS = Status(is_warm=True), frozenset()


@dataclass
class Storage:
    step: int = 0  # of the newest checkpoint
    fence: int = 0
    outages: int = 0


class World:
    def __init__(self, schedule, trace=None):
        self.schedule, self._trace = schedule, trace
        self.rng, self.now = random.Random(schedule.seed), START
        self.network, self.storage = Network(), Storage()
        self.hosts, self.workers, self.runs = {}, {}, []
        self.head = self.add_host(schedule.on_head, "head")
        for _ in range(schedule.nodes):
            self.add_host(schedule.per_node)
        self.last_step = self.bug_step = NEVER
        self.ending, self.slowest_decision, self.flickered = None, 0, 0
        self.checks = Checks(self)
        self._timers, self._order, self._inbox = [], itertools.count(), []
        self._request, self._starting, self._live = m.RequestWorkers(0, False), {}, {}
        self._stretch, self._traced = schedule.stretch_seconds, {}
        settings = m.Settings(
            schedule.min_workers,
            schedule.max_workers,
            "head",
            schedule.asks_for_all,
            wait_seconds=WAIT_SECONDS,
        )
        self._controller = Controller(settings, LastSave(0, START), [], START)

    def play(self):
        """Until the controller finishes. Raises Violation if an invariant breaks."""
        self.after(0, self._beat)
        delays = itertools.accumulate(fault.delay for fault in self.schedule.faults)
        first = self.rng.choice([0, 8, 8, 8, 8, 8]) + min(60, 2 * self.schedule.step_seconds)
        for delay, fault in zip(delays, self.schedule.faults, strict=True):
            self.checks.faults_to_come += 1
            self.after(first + delay, self._strike, fault)
        while not self.ending:
            instant, self._has_beaten = self._timers[0][0], False
            self.now = instant * INSTANT
            while self._timers[0][0] == instant:
                _, _, call, arguments = heapq.heappop(self._timers)
                call(*arguments)
            if self._inbox or self._has_beaten:
                self._decide()
        return self

    def after(self, seconds, call, *arguments):
        instant = round(self.now / INSTANT) + max(1, round(seconds / INSTANT))
        heapq.heappush(self._timers, (instant, next(self._order), call, arguments))

    def note(self, text):
        if self._trace:
            self._trace(f"{self.now - START:8.2f}  {text}"[:220])

    def tell(self, event):
        self._inbox.append(event)

    def _strike(self, fault):
        self.checks.faults_to_come -= 1
        getattr(faults, fault.kind)(self, *filter(None, [fault.seconds]))

    def _decide(self):
        events, self._inbox = self._inbox, []
        for event in events if self._trace else ():
            self._trace_event(event)
        began = time.process_time() if len(self.workers) > 100 else None
        actions = self._controller.step(events, self.now)
        if began:
            self.slowest_decision = max(self.slowest_decision, time.process_time() - began)
        for action in actions:
            if self._trace:
                self.note(f"  <- {action.message if isinstance(action, m.Log) else action}")
            getattr(self, f"_on_{type(action).__name__}")(action)

    def _trace_event(self, event):
        if isinstance(event, m.WorkerHeard):
            status = event.status
            outcome = getattr(status.outcome, "summary", status.outcome)
            news = (status.is_warm, status.attempt, outcome, status.first_step_began)
            if self._traced.get(event.worker) != news:
                self._traced[event.worker] = news
                state = f"attempt {status.attempt}, step {status.step}, {outcome or status.phase}"
                state += "".join(f", holds {tuple(held.version)}" for held in status.held)
                self.note(f"  -> worker {event.worker}: {state if status.attempt else outcome or news[:1]}")
        elif isinstance(event, m.WorkerArrived):
            self.note(f"  -> worker {event.worker} arrived on {self.workers[event.worker].device.name}")
        elif not isinstance(event, m.NodeHeard):
            self.note(f"  -> {event}")

    # Machines.

    def add_host(self, devices, name=None):
        host = Host(name or f"n{len(self.hosts)}")
        names = [f"{host.id}-gpu{at}" if self.schedule.has_gpus else host.id for at in range(devices)]
        host.devices = [Device(name, host) for name in names]
        self.hosts[host.id] = host
        return host

    def update_hosts(self, backoff=0):
        """After a change to hosts or links. A mended connection wakes up as much as `backoff` later."""
        for host in self.hosts.values():
            was_cut, host.is_cut = host.is_cut, not self.network.can_talk(host, self.head)
            if was_cut and not host.is_cut:
                for actor in filter(None, [host.store, *host.workers]):
                    actor.awake_at = self.now + self.rng.uniform(0, backoff)
            if host.runs and not host.is_cut and not host.is_given_up:
                host.dark_since = None
            elif host.dark_since is None:
                host.dark_since = self.now
                self.after(self.rng.uniform(self.schedule.ray_bears, 60), self._give_up, host, self.now)
                quiet = min(HEARTBEAT_SECONDS, self.now - host.store.last_heard) if host.store else 0
                self.after(KNOCK_AFTER_SECONDS - quiet, self._knock, host, self.now)

    def _knock(self, host, dark_since):
        """The kernel sends a second try after one second."""

        def try_again(since):
            rest = KNOCK_SECONDS - 1
            if (host.is_off or host.is_cut) and host.is_watched:
                self.after(rest, self.tell, m.NodeUnreachable(host.id, since))
            self.after(rest, self._knock, host, dark_since)

        if host.dark_since != dark_since or host.is_given_up:
            return
        if host.refuses and not host.is_cut:
            self._give_up(host, dark_since)
        elif host.is_off or host.is_cut:
            self.after(1, try_again, self.now)
        else:
            self.after(HEARTBEAT_SECONDS, self._knock, host, dark_since)

    def _give_up(self, host, dark_since):
        if host.dark_since == dark_since and not host.is_given_up:
            self.note(f"Ray gives up {host.id}")
            host.is_given_up = True
            self.checks.disturbed()
            self.tell(m.NodeDied(host.id))
            for worker in host.workers:
                self._tell_of_death(worker)
            self.after(dark_since + 60 - self.now, self.switch_off, host)

    def switch_off(self, host, *, refuses=False):
        if not host.is_off:
            host.is_off, host.refuses, host.store = True, refuses, None
            self.update_hosts()
            for worker in host.workers:
                self.kill(worker)

    def kill(self, worker):
        if not worker.is_dead:
            worker.is_dead, worker.device.worker = True, None
            self._live.pop(worker, None)
            if worker.run:
                worker.run.exit(worker, "aborted")
            self._wait_to_tell_of_death(worker)

    def _wait_to_tell_of_death(self, worker):
        host = worker.host
        if host.dark_since is None or host.is_given_up or (host.refuses and self.schedule.seed % 2):
            self._tell_of_death(worker)
        else:
            self.after(1, self._wait_to_tell_of_death, worker)

    def _tell_of_death(self, worker):
        self._starting.pop(worker, None)
        if not worker.is_released:
            worker.is_released = True
            self.tell(m.WorkerDied(worker.id))

    def crash(self, worker):
        self.note(f"worker {worker.id} on {worker.device.name} crashes")
        self.checks.device_failed(worker)
        self.kill(worker)

    def can_read(self, generation, index, node, readers):
        host = self.hosts[node]
        holds = host.store and host.store.runs and (generation, index) in host.store.inventory
        return holds and (
            not self.network.cuts or host in readers or not self.network.splits({host, *readers})
        )

    def take_stretch(self):
        if not self._stretch or self.rng.random() > 0.1:
            return 0
        stretch, self._stretch = self._stretch, 0
        self.note(f"rank 0 works alone for {stretch} s")
        self.checks.disturbed(stretch)
        return stretch

    # What the head hears.

    def report(self, worker):
        if worker.has_arrived and worker.is_heard(self.now) and not worker.is_released:
            status = worker.run.status(worker) if worker.run else worker.status
            self.checks.head_hears(worker, status)
            self._inbox.append(m.WorkerHeard(worker.id, status))

    def report_store(self, store, stopped=NO_PIDS):
        if store.is_heard(self.now) and store.host.store is store and store.host.is_watched:
            store.last_heard, store.told = self.now, store.inventory
            self._inbox.append(m.NodeHeard(store.host.id, store.inventory, store.fenced, stopped))

    def _beat(self):
        self._has_beaten, stopped = True, {}
        for worker in list(self._live):
            if worker.mail:
                self._deliver(worker)
            if worker.is_frozen and not worker.is_dead:
                stopped[worker.host] = stopped.get(worker.host, NO_PIDS) | {worker.id}
            self.report(worker)
        for host in self.hosts.values():
            if host.store and host.store.mail:
                self._deliver(host.store)
            if host.dark_since is None and host.store:
                self.report_store(host.store, stopped.get(host, NO_PIDS))
        self._place_workers()
        self._report_straggler()
        self.checks.look()
        self.after(HEARTBEAT_SECONDS, self._beat)

    def _report_straggler(self):
        run = self.runs[-1] if self.checks.flawed and self.runs else None
        if run and run.last_step_ended and not run.closed and len(run.ranks) > 1:
            slow = [at for at, rank in enumerate(run.ranks) if rank.device.flaw == "slow"]
            if slow:
                self.tell(m.Straggling(run.attempt, slow[0], 1.6))

    def _send(self, actor, call, *arguments, can_be_lost=True):
        actor.mail.append((self.now, can_be_lost, call, arguments))
        self.after(0, self._deliver, actor)

    def _deliver(self, actor):
        """A message outlasts a short cut. After a longer one it may be lost."""
        if actor.is_heard(self.now):
            mail, actor.mail = actor.mail, []
            for sent, can_be_lost, call, arguments in mail:
                if not (can_be_lost and self.now - sent > 5 and self.rng.random() < 0.5):
                    call(*arguments)

    # The controller's actions.

    def _on_RequestWorkers(self, action):
        self._request = action
        for worker in list(self._starting)[action.number :]:
            worker.is_released = True
            self.kill(worker)
        self._place_workers()

    def _place_workers(self):
        """The first free device is handed out, so a bad one comes back."""
        if (room := self._request.number - len(self._starting)) <= 0:
            return
        free = [
            device
            for host in self.hosts.values()
            if host.dark_since is None and not (host.is_draining or host.is_avoided)
            for device in host.devices
            if not device.worker
        ]
        if self._request.gang and len(free) + len(self._starting) < self.schedule.min_workers:
            return
        for device in free[:room]:
            device.worker = worker = Process(len(self.workers), device)
            self.workers[worker.id], self._starting[worker] = worker, None
            self.after(self.rng.choice([1, 1, 1, 2.5]), self._arrive, worker)

    def _arrive(self, worker):
        if worker not in self._starting:
            return None
        if not worker.is_heard(self.now):
            return self.after(1, self._arrive, worker)
        del self._starting[worker]
        worker.has_arrived, self._live[worker] = True, None
        self._request = self._request._replace(number=self._request.number - 1)
        host, gpu = worker.host.id, worker.device.name if self.schedule.has_gpus else None
        machine = Machine(host, host, host, worker.id, gpu_name=gpu and "H100", gpu_uuid=gpu)
        return self.tell(m.WorkerArrived(worker.id, machine, m.Tier(worker.host.tier)))

    def _on_WarmUp(self, action):
        self._send(worker := self.workers[action.worker], self._warm_up, worker)

    def _warm_up(self, worker):
        if not worker.is_warming:
            worker.is_warming = True
            self.after(self.rng.choice([2, 2, 2, 4]), self._end_warm_up, worker)

    def _end_warm_up(self, worker):
        failure = Failure("Storage is down", "", self.now, from_storage=True)
        worker.status = Status(outcome=failure) if self.storage.outages else WARM
        self.report(worker)

    def _on_ReleaseWorker(self, action):
        worker = self.workers[action.worker]
        self.checks.worker_is_released(worker)
        worker.is_released = True
        self.after(0, self._end_process, worker)

    def _end_process(self, worker):
        if worker.host.dark_since is None:
            self.kill(worker)
        elif not worker.is_dead:
            self.after(1, self._end_process, worker)

    def _on_WatchNode(self, action):
        host = self.hosts[action.machine.node_id]
        host.is_watched = True
        self.after(1, self.start_store, host)

    def start_store(self, host):
        if host.is_watched and not host.store and not host.is_off:
            if host.dark_since is not None:
                return self.after(1, self.start_store, host)
            host.store = Store(host)
            self.report_store(host.store)
        return None

    def _on_ReleaseNode(self, action):
        host = self.hosts[action.node]
        self.checks.store_ends(host)
        host.is_watched, host.store = False, None

    def _on_AvoidNode(self, action):
        self.hosts[action.node].is_avoided = True
        self.checks.disturbed()

    def _on_StartGroup(self, action):
        run = (ReplicatedRun if self.schedule.replica_nodes else Run)(self, action)
        self.checks.group_starts(run)
        self.runs.append(run)
        if not all(rank.is_heard(self.now) for rank in run.ranks) and self.rng.random() < 0.5:
            return self.after(2, self._start_or_fail, run)
        return self._start(run)

    def _start_or_fail(self, run):
        """A call outlasts a very short cut."""
        if all(rank.is_heard(self.now) for rank in run.ranks):
            return self._start(run)
        failure = Failure("An actor is unavailable", "", self.now, from_peer=True)
        return self.tell(m.StartFailed(run.attempt, failure))

    def _start(self, run):
        for rank in run.ranks:
            self._send(rank, run.join, rank)

    def _on_AskToLeave(self, action):
        self._send(worker := self.workers[action.worker], self._ask_to_leave, worker, action)

    def _ask_to_leave(self, worker, action):
        if worker.run and worker.run.attempt == action.attempt and worker.run.leave != "durably":
            worker.run.leave = "durably" if action.durably else "with a snapshot"

    def _on_Abort(self, action):
        self.checks.gave_up(action.attempt, action.lost)
        self._send(worker := self.workers[action.worker], self._abort, worker, action.attempt, action.lost)

    def _abort(self, worker, attempt, lost):
        if worker.run and worker.run.attempt <= attempt:
            worker.run.abort(worker, lost)
        elif not worker.run and worker.status.attempt < attempt:
            worker.status = replace(WARM, attempt=attempt, outcome="aborted", held=worker.held)
            self.report(worker)

    def _on_EndGroup(self, action):
        self.checks.ended_attempt = action.attempt
        self.checks.gave_up(action.attempt, action.lost)

    def _on_FenceStores(self, action):
        for store in filter(None, (self.hosts[node].store for node in action.nodes)):
            self._send(store, self._fence, store, action.attempt)

    def _fence(self, store, attempt):
        store.fence(attempt)
        self.report_store(store, frozenset(each.id for each in store.host.workers if each.is_frozen))

    def _on_FenceStorage(self, action):
        self.after(self.rng.choice([0.1, 0.1, 3]), self._fence_storage, action)

    def _fence_storage(self, action):
        if self.storage.outages:
            return self.after(2, self._fence_storage, action)
        self.storage.fence = max(self.storage.fence, action.attempt)
        return self.tell(m.StorageFenced(action.attempt))

    def _on_ProbeLinks(self, action):
        hosts = [self.hosts[node] for node in action.nodes]
        off, found = frozenset(host.id for host in hosts if host.is_off), {}
        for host in hosts:
            if host.store and host.store.is_heard(self.now):
                sides = tuple(self.network.cannot_dial(host))
                if sides not in found:
                    found[sides] = off | {each.id for each in hosts if any(each in side for side in sides)}
                answer = m.LinksProbed(action.probe, host.id, found[sides])
                self.after(2 if found[sides] else 0, self.tell, answer)

    def _on_SaveSnapshot(self, action):
        self.after(self.rng.choice([1, 1, 15]), self._save_snapshot, action.snapshot)

    def _save_snapshot(self, snapshot):
        generation = snapshot.generation
        is_readable = all(
            any(self.can_read(generation, index, node, ()) and not self.hosts[node].is_cut for node in nodes)
            for index, nodes in enumerate(snapshot.holders)
        )
        self._end_save(generation.step, is_readable)

    def _on_SaveReplica(self, action):
        self.after(0, self._copy_shards, [(self.workers[number], held) for number, held in action.shards])

    def _copy_shards(self, shards):
        def end():
            is_written = is_copied and all(worker.is_heard(self.now) for worker, _ in shards)
            self._end_save(shards[0][1].version.step, is_written)

        is_copied = all(held in worker.held for worker, held in shards)
        self.after(self.rng.choice([1, 1, 15]) if is_copied else 0, end)

    def _end_save(self, step, is_readable):
        error = "Storage is down" if self.storage.outages else None if is_readable else "A shard is gone"
        self.checks.save_ended(error)
        if not error:
            self.storage.step = max(self.storage.step, step)
        self.tell(m.SaveEnded(step, error))

    def _on_WriteOffences(self, action):
        self.checks.blamed(action.offences)

    def _on_Log(self, action):
        self.checks.logged(action)

    def _on_Finish(self, action):
        self.ending = action.ending
        self.checks.finished(action.ending)
