"""An attempt of our own trainer, whose workers keep replicas as elastic/worker/replicas.py has them."""

from collections import Counter
from dataclasses import replace

from forge_ray.elastic.status import HeldShard, Version
from tests.elastic.simulator.training import SLOW_LEAVE_SECONDS, Run

UPDATE_SHARE = 0.1  # of a step, during which a worker says that it holds nothing
PARTIAL_COMMITS = 0.3  # the share of faults that strike within a commit


def complete_versions(workers):
    counts = Counter((held.version, held.replica, held.shards) for worker in workers for held in worker.held)
    return {version for (version, _, shards), count in counts.items() if count == shards}


def layout(ranks, span):
    """Each replica has `span` hosts, and the last also those that are left over."""
    hosts = {host: at for at, host in enumerate(dict.fromkeys(rank.host for rank in ranks))}
    replicas = [[] for _ in range(max(1, len(hosts) // span))]
    for rank in ranks:
        replicas[min(hosts[rank.host] // span, len(replicas) - 1)].append(rank)
    return replicas


class ReplicatedRun(Run):
    def __init__(self, world, order):
        super().__init__(world, order)
        self.layout = layout(self.ranks, self.schedule.replica_nodes)
        self._own = {rank: replica for replica in self.layout for rank in replica}
        self.replicas = len(self.layout)
        if self.replicas > 1:
            self.holders = None
        self._updating_until, self._has_met_fault, self._with_held = 0, False, {}

    def status(self, rank):
        status = super().status(rank)
        held = () if self.replicas > 1 and self.world.now < self._updating_until else rank.held
        known = self._with_held.get(rank)
        if not known or known[0] is not status or known[1].held != held:
            self._with_held[rank] = known = (status, _holding(status, held))
        return known[1]

    def _last_status(self, rank, outcome):
        return _holding(super()._last_status(rank, outcome), rank.held)

    # Making them.

    def _restore(self):
        version, world = self.order.replica, self.world
        kept = [replica for replica in self.layout if _is_kept(replica)]
        current = [each for each in kept if version and all(rank.version == version for rank in each)]
        kept_ranks, current_ranks = ({rank for each in some for rank in each} for some in (kept, current))
        first = 0
        for replica in self.layout:
            for index, rank in enumerate(replica):
                if rank not in kept_ranks:
                    if version and not current and rank.version == version:
                        rank.earlier = HeldShard(version, *rank.place)
                    rank.place, rank.is_intact = ((self.attempt, first), index, len(replica)), True
                if rank not in current_ranks:
                    rank.hold(None)
            first += len(replica)
        if not version:
            return super()._restore()
        if version not in complete_versions(self.ranks):
            return self._exit_all(self._failure("No complete replica is left", from_peer=True))
        seconds = 0 if len(current) == self.replicas else world.rng.choice([1, 2, 5])
        return world.after(seconds, self._end_copy)

    def _end_copy(self):
        if self.closed:
            return None
        if self._is_held_up():
            return self.world.after(0.5, self._end_copy)
        return self._begin(self.order.replica.step, "replica")

    def _begin(self, step, source):
        if source == "replica" or self.replicas > 1:
            for rank in self.ranks:
                rank.hold(self.order.replica or Version(self.attempt, step))
        super()._begin(step, source)

    # Stepping.

    def _begin_steps(self, count, stretch=0):
        super()._begin_steps(count, stretch)
        if 1 < self.replicas < len(self.ranks) and self.schedule.step_seconds > 1:
            self.world.after(1, self._work_on_rows)

    def _work_on_rows(self):
        """A replica's own collectives go on, whatever has become of the others."""
        if self.world.now < self.rows_end - 1 and self.inside:
            self.collectives += 1
            self._changed()
            self.world.after(1, self._work_on_rows)

    def _update(self):
        world, version = self.world, Version(self.attempt, self.step) if self.replicas > 1 else None
        self._has_met_fault = False
        self._updating_until = world.now + UPDATE_SHARE * self.schedule.step_seconds
        for rank in self.ranks:
            rank.earlier = None
            rank.hold(version)
        if version and not self.last_step_ended:
            for host in self.hosts:
                if host.store and host.store.runs:
                    host.store.clear(self.attempt)

    def _meet_fault(self):
        """Some replicas may have heard the commit of the step in flight, and others not."""
        world, step = self.world, self.step + 1
        is_first, self._has_met_fault = not self._has_met_fault, True
        can_commit = self.restored and step < min(world.bug_step, world.last_step) and not world.checks.flawed
        if is_first and can_commit and self.replicas > 1 and world.rng.random() < PARTIAL_COMMITS:
            for replica in self.layout:
                if world.rng.random() < 0.5 and all(rank in self.inside for rank in replica):
                    for rank in replica:
                        rank.earlier = None
                        rank.hold(Version(self.attempt, step))

    def _is_held_up(self):
        if is_held_up := super()._is_held_up():
            self._meet_fault()
        return is_held_up

    # Leaving.

    def exit(self, rank, outcome):
        if outcome == "aborted" and not self.closed:
            self._meet_fault()
        super().exit(rank, outcome)

    def abort(self, rank, lost):
        own = self._own[rank]
        first, spans_hosts = self.ranks.index(own[0]), own[0].host is not own[-1].host
        is_named = not lost.isdisjoint(range(first, first + len(own)))
        if self.replicas == 1 or not self.restored or is_named or (spans_hosts and not lost):
            rank.is_intact = rank.is_intact and not self.restored and self.replicas > 1
            super().abort(rank, lost)
        else:
            seconds = max(0, self.rows_end - self.world.now) + SLOW_LEAVE_SECONDS * rank.is_slow
            self.world.after(seconds, self._end_rows, rank, "aborted")

    def _notice_loss(self, rank, failure):
        if self.replicas == 1:
            return super()._notice_loss(rank, failure)
        return self.world.after(self.rows_end - self.world.now, self._end_rows, rank, failure)

    def _end_rows(self, rank, outcome):
        """A replica's collectives need all its ranks. Only an Abort that names one frees the others."""
        own = self._own[rank]
        if rank not in self.inside or any(each.is_dead or each.is_hung for each in own):
            return None
        if not all(each.runs for each in own) or self.world.network.splits({own[0].host, own[-1].host}):
            return self.world.after(2, self._end_rows, rank, outcome)
        return self.exit(rank, outcome)


def _is_kept(replica):
    name = replica[0].place and replica[0].place[0]
    return all(
        rank.is_intact and rank.version and rank.place == (name, index, len(replica))
        for index, rank in enumerate(replica)
    )


def _holding(status, held):
    return replace(status, held=held) if held else status
