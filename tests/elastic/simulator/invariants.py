"""What must hold in every schedule, judged by what really happened and never by the controller's state.

progress    While storage is up and min_workers healthy devices can talk to each other and to the head, a step
            is made within the bound below, counted from the last start or end of a fault. The run never ends
            unasked, unless its first three starts all crash.
size        Once the faults are over, the group grows to the largest set that can talk, up to max_workers.
state       No group starts from less than a checkpoint that the head was told of, or a snapshot that is
            complete on the stores that it hears. No working store is ended while the newest state needs it.
            For a minute, a group starts at most one snapshot behind what silent stores are known to hold.
            A blip at the head redoes nothing, unless the head itself trains with no other replica.
            A blip of one second, anywhere, changes nothing.
replicas    No group starts more than one step behind a complete replica on workers that the head hears.
            Workers that hold the only unsaved state are not released, unless they hang or have been frozen
            for a minute. If a replica and min_workers survive, a vanished node is given up within 3 s.
branch      Once the head has heard a group step, no later one starts from an earlier attempt's state beyond
            the step that this group went back to.
one writer  Once a group has been started, an earlier one commits no step that it made afterwards, and cannot
            change the stores that the new one loads from. No worker is in two groups.
blame       A device has no more offences than it had faults of its own.
quarantine  A device that crashes in every group, or is slow, is left out if min_workers can do without it.
ending      A stop or a fatal end comes within the bound, and saves what is only in memory. If that fails,
            the run ends with an error.
"""

from collections import Counter

from forge_ray.checkpoint.snapshot_store import newest_complete
from forge_ray.elastic import messages as m
from forge_ray.elastic.controller import TooFewWorkers
from forge_ray.elastic.failures import KeepsFailing
from forge_ray.elastic.health import QUARANTINE_SECONDS
from forge_ray.errors import Interrupted
from tests.elastic.simulator.replicas import complete_versions

# The bound: a slow leaver or a failed join, a new worker and a save, and this many steps.
USUAL_SECONDS, USUAL_STEPS = 50, 4
# On top, after a node or link has gone silent or come back, and after a hang (or ten steps).
SILENCE_SECONDS, HANG_SECONDS = 60, 30
GROWTH_SECONDS = 150
WAIT_SECONDS = 200  # cluster.wait_seconds
SLOW_SECONDS = 1000
LONGEST_SECONDS = 5000
CRASHES_TO_QUARANTINE = 6
GIVE_UP_SECONDS = 3


class Violation(AssertionError):
    def __init__(self, invariant, detail):
        super().__init__(f"{invariant}: {detail}")
        self.invariant = invariant


def require(holds, invariant, detail):
    if not holds:
        raise Violation(invariant, detail)


class Checks:
    def __init__(self, world):
        self.world, self.schedule = world, world.schedule
        self.faults_to_come = self.furthest = self.told_step = self.ended_attempt = 0
        self.flawed = None
        self._usual = USUAL_SECONDS + USUAL_STEPS * self.schedule.step_seconds
        if self.schedule.function == "plain":  # it leaves only at a checkpoint
            self._usual += self.schedule.checkpoint_seconds
        self._excused_until = self._progressed = self._disturbed = world.now
        self._began = world.now
        self._own_faults, self._excluded = Counter(), 0
        self._reasons_to_end, self._has_failed_to_save = set(), False
        self._crashes_with_peers = self._capacity = 0
        self._is_capacity_stale = True
        self._branch = (0, 0)  # the last attempt that the head heard step, and the step that it began from
        self._given_up, self._settled, self._disturbances = set(), 0, 0

    def disturbed(self, extra_seconds=0):
        now = self._disturbed = self.world.now
        self._excused_until = max(self._excused_until, now + extra_seconds)
        self._disturbances += 1
        self._settled = max(self._settled, now + extra_seconds)
        self._is_capacity_stale = True

    def store_froze(self):
        """It is replaced a minute after its node has settled, which takes up to another after a silence."""
        self._usual += 2 * SILENCE_SECONDS
        self.disturbed(SILENCE_SECONDS)

    def excuse(self, seconds):
        """For time that is the job's own."""
        self._excused_until = max(self._excused_until, self.world.now) + seconds

    def device_failed(self, worker):
        self._own_faults[worker.device.name] += 1
        self._is_capacity_stale = True
        if worker.device.flaw == "crashes":
            self._excused_until = max(self._excused_until, self.world.now)
            has_peers = worker.run and any(not rank.device.flaw for rank in worker.run.ranks)
            self._crashes_with_peers += bool(
                has_peers and self._can_spare_flawed() and not self.faults_to_come
            )
            require(self._crashes_with_peers <= CRASHES_TO_QUARANTINE, "quarantine", "it is still used")

    def must_end(self, reason):
        self._reasons_to_end.add(reason)
        self.disturbed(60 if self.schedule.function == "plain" else 0)

    def capacity(self):
        """The most healthy devices that can talk to each other and to the head."""
        if self._is_capacity_stale:
            self._is_capacity_stale = False
            self._capacity = self.world.network.largest_set(
                {
                    host: sum(map(self._is_healthy, host.devices))
                    for host in self.world.hosts.values()
                    if host.dark_since is None and not (host.is_draining or host.is_avoided)
                }
            )
        return self._capacity

    def _is_healthy(self, device):
        """Three faults of its own, or faults of three on its host, may rightly be held against it."""
        faults = self._own_faults
        failed = {each.name for each in device.host.devices if faults[each.name]} if faults else ()
        return not device.flaw and faults[device.name] < 3 and len(failed) < 3

    def _can_spare_flawed(self):
        return self.capacity() >= self.schedule.min_workers

    def look(self):
        """At each heartbeat. Ends the schedule once all is well again, or nothing more can happen."""
        world, now = self.world, self.world.now
        require(now - self._began < LONGEST_SECONDS, "progress", "the schedule never settles")
        is_enough = self.capacity() >= self.schedule.min_workers
        if world.storage.outages or not (is_enough or self._reasons_to_end):
            self._excused_until = max(self._excused_until, now)
        if self._reasons_to_end:
            return require(now <= self._excused_until + self._usual, "ending", "it does not come")
        idle = now - max(self._progressed, self._excused_until)
        require(idle <= self._usual, "progress", f"no step for {now - self._progressed:.0f} s")
        if self.faults_to_come:
            return None
        if not is_enough:
            return self._wait_in_vain(now - max(self._disturbed, self._progressed))
        if world.bug_step < float("inf"):
            return require(now <= self._excused_until + 4 * self._usual, "ending", "a bug does not end it")
        run, slow = world.runs[-1] if world.runs else None, self.flawed and self.flawed.flaw == "slow"
        is_training = run and not run.closed and (run.last_step_ended or 0) > self._disturbed + 2
        is_flawed = is_training and any(rank.device.flaw for rank in run.ranks) and len(run.ranks) > 1
        best = min(self.capacity(), self.schedule.max_workers)
        if is_training and not is_flawed and len(run.ranks) >= best and run.attempt > self.ended_attempt:
            if self.schedule.seed % 3:
                return self._stop()
            world.last_step = min(world.last_step, run.step + 1)
        late = now - self._excused_until - 2 * self._usual - GROWTH_SECONDS - (SLOW_SECONDS if slow else 0)
        return require(
            late <= 0, "quarantine" if is_flawed else "size", f"{best} healthy workers could train"
        )

    def _wait_in_vain(self, seconds):
        """With too few workers. Some schedules bring new ones late, and some wait for the run to give up."""
        world, choice = self.world, self.schedule.seed % 7
        if choice == 0 and seconds > 100:
            for _ in range(0, self.schedule.min_workers, self.schedule.per_node):
                world.add_host(self.schedule.per_node)
            self.disturbed()
        elif choice == 1 and not (self._own_faults or self.flawed):
            require(
                seconds <= WAIT_SECONDS + 2 * SILENCE_SECONDS + self._usual, "ending", "it waits for ever"
            )
        elif self.world.now - self._disturbed > (20 if choice else 300):
            self._stop()

    def _stop(self):
        self.world.tell(m.Requested("stop"))
        self.must_end("stop")

    def joined(self, worker):
        require(not worker.run, "one writer", f"worker {worker.id} is in two groups")

    def stepped(self, run):
        if run.replaced_at_step is None:
            self._progressed, self.furthest = self.world.now, max(self.furthest, run.step)

    def committed(self, run, step):
        is_own = run.replaced_at_step is None or step <= run.replaced_at_step
        require(is_own, "one writer", f"attempt {run.attempt} was replaced, and committed step {step}")

    def head_hears(self, worker, status):
        worker.last_heard = self.world.now
        if status.last_save:
            self.told_step = max(self.told_step, status.last_save.step)
        if status.first_step_began and status.attempt > max(self._branch[0], self.ended_attempt):
            self._branch = (status.attempt, status.restored[0])

    def _is_on_branch(self, version):
        return version.attempt >= self._branch[0] or version.step <= self._branch[1]

    def _newest_snapshot(self, inventories):
        return newest_complete(
            {
                node: {key: receipt for key, receipt in inventory.items() if self._is_on_branch(key[0])}
                for node, inventory in inventories.items()
            }
        )

    def _newest(self, stores):
        snapshot = self._newest_snapshot({store.host.id: store.inventory for store in stores})
        return snapshot.generation.step if snapshot else 0

    def _newest_replica(self, workers):
        return max((each.step for each in complete_versions(workers) if self._is_on_branch(each)), default=0)

    def _living_workers(self):
        hosts = [host for host in self.world.hosts.values() if not host.is_given_up]
        return [each for host in hosts for each in host.workers if not each.is_released]

    def _heard_workers(self):
        now = self.world.now
        return [each for each in self._living_workers() if each.is_heard(now) and now - each.last_heard < 2]

    def worker_is_released(self, worker):
        world, now = self.world, self.world.now
        is_lost = worker.is_hung or (worker.is_frozen and now - worker.frozen_since > SILENCE_SECONDS - 1)
        is_out_of_reach = not worker.is_frozen and not worker.is_heard(now)
        if not worker.held or is_lost or is_out_of_reach:
            return
        elsewhere = [
            world.storage.step,
            *(run.step for run in world.runs[-1:] if not run.closed and worker.run is not run),
        ]
        if max(held.version.step for held in worker.held) <= max(elsewhere):
            return
        living = self._living_workers()
        if worker.version in complete_versions(each for each in living[:24] if each is not worker):
            return  # a short cut for large clusters
        stores = [host.store for host in world.hosts.values() if host.store and not host.is_given_up]
        others = self._newest_replica(each for each in living if each is not worker)
        without = max(*elsewhere, self._newest(stores), others and others + 1)
        with_it = self._newest_replica(each for each in living if each.is_frozen or each.is_heard(now))
        require(without >= with_it, "replicas", f"step {with_it} was destroyed with worker {worker.id}")

    def is_calm(self):
        """Whether a group trains, with no fault in the recent past."""
        world = self.world
        run = world.runs[-1] if world.runs else None
        is_training = run and run.last_step_ended and not (run.closed or run.leave or run.behind)
        is_well = not (world.network.cuts or self.flawed or self._reasons_to_end or self._own_faults)
        return (
            is_training and is_well and world.now > self._settled + 2 and all(each.runs for each in run.ranks)
        )

    def vanished(self, hosts):
        def check():
            is_given_up = run.attempt in self._given_up
            require(is_given_up or self._disturbances > known, "replicas", "a vanished node is waited for")

        run, known = self.world.runs[-1], self._disturbances
        left = [rank for rank in run.ranks if rank.host not in hosts and not rank.host.is_draining]
        can_go_on = run.replicas > 1 and complete_versions(left) and len(left) >= self.schedule.min_workers
        if can_go_on and not run.hosts.isdisjoint(hosts):
            self.world.after(GIVE_UP_SECONDS, check)

    def gave_up(self, attempt, lost):
        if lost:
            self._given_up.add(attempt)

    def _heard_stores(self):
        stores, now = (host.store for host in self.world.hosts.values()), self.world.now
        return [store for store in stores if store and store.is_heard(now) and now - store.last_heard < 2]

    def group_starts(self, run):
        world, schedule, snapshot = self.world, self.schedule, run.order.snapshot
        version = run.order.replica or (snapshot and snapshot.generation)
        step = version.step if version else world.storage.step
        require(not version or self._is_on_branch(version), "branch", f"{version} is beyond {self._branch}")
        newest = self._newest_replica(self._heard_workers())
        require(step >= newest - 1, "replicas", f"attempt {run.attempt} starts from {step}, not {newest}")
        heard = max(self._newest(self._heard_stores()), self.told_step)
        require(step >= heard, "state", f"attempt {run.attempt} starts from step {step}, not {heard}")
        if run.uses_steps and schedule.has_only("head_blip", "join"):
            is_excused = schedule.on_head and not all(each.replicas > 1 for each in world.runs)
            require(step >= self.furthest or is_excused or self._lost_a_node(), "state", "a blip cost steps")
        least = self._one_behind_the_silent()
        require(
            step >= least, "state", f"attempt {run.attempt} starts from {step}, and silent nodes have more"
        )
        for store in {
            world.hosts[node].store for nodes in (snapshot.holders if snapshot else ()) for node in nodes
        }:
            is_safe = not store or not store.inventory or store.fenced >= run.attempt - 1
            require(is_safe, "one writer", "the snapshot is on a store that is not fenced")
        for earlier in world.runs[-1:]:
            earlier.replaced_at_step = earlier.step
        require(schedule.min_workers <= len(run.ranks) <= schedule.max_workers, "size", "out of bounds")

    def _one_behind_the_silent(self):
        """The snapshot before the newest that was complete on living stores when they were last heard."""
        now, hosts = self.world.now, self.world.hosts.values()
        stores = [host.store for host in hosts if host.store and not host.is_given_up]
        told = {each.host.id: each.told for each in stores if now - each.last_heard < SILENCE_SECONDS - 1}
        if not (snapshot := self._newest_snapshot(told)):
            return 0
        run = self.world.runs[snapshot.generation.attempt - 1]
        return max(
            [run.restored[0], *(step for step in run.snapshot_steps if step < snapshot.generation.step)]
        )

    def _lost_a_node(self):
        """Overlapping blips may add up to more than Ray bears."""
        return any(host.is_given_up for host in self.world.hosts.values())

    def store_ends(self, host):
        if host.store and host.store.inventory and not (host.is_given_up or host.store.is_frozen):
            hosts = [each for each in self.world.hosts.values() if each.store and not each.is_given_up]
            with_it = self._newest(each.store for each in hosts)
            without = max(
                self._newest(each.store for each in hosts if each is not host),
                self.world.storage.step,
                self._newest_replica(self._living_workers()),
            )
            require(without >= with_it, "state", f"step {with_it} was destroyed with the store of {host.id}")

    def blamed(self, offences):
        for device, count in Counter(offence["device"] for offence in offences).items():
            is_slow = self.flawed and self.flawed.flaw == "slow" and self.flawed.name == device
            require(is_slow or count <= self._own_faults[device], "blame", f"{device} {offences[-1]['what']}")

    def logged(self, log):
        if log.kind == "fault" and self.schedule.has_only("join", "flicker"):
            raise Violation("progress", f"a healthy group was broken: {log.message}")
        if log.kind == "excluded" and self.schedule.has_only("slow_device"):
            require(self.world.now - self._excluded > QUARANTINE_SECONDS, "quarantine", "it is told again")
            self._excluded = self.world.now

    def save_ended(self, error):
        self._has_failed_to_save = bool(error)

    def finished(self, ending):
        world = self.world
        if ending == "finished":
            return require(world.storage.step >= world.last_step, "ending", "it has not finished")
        in_memory = max(self._newest(self._heard_stores()), self._newest_replica(self._heard_workers()))
        is_orderly = ending == "stopped" or isinstance(ending, Interrupted)
        is_saved = world.storage.step >= in_memory
        require(
            is_saved or (self._has_failed_to_save and not is_orderly), "ending", f"{in_memory} is not saved"
        )
        if isinstance(ending, KeepsFailing):
            is_hopeless = self.flawed and not self._can_spare_flawed()
            is_asked = world.bug_step < float("inf") or is_hopeless
        elif isinstance(ending, TooFewWorkers):
            is_asked = self.capacity() < self.schedule.min_workers
        else:
            is_asked = not self.furthest and self._own_faults.total() >= 3  # no worker has ever started
        return require(is_asked or self._reasons_to_end, "progress", f"the run ended unasked: {ending}")
