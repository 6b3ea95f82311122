"""One attempt as it really goes, whatever the head believes."""

from collections import defaultdict
from dataclasses import replace

from forge_ray.checkpoint.catalog import LastSave, Receipt
from forge_ray.checkpoint.snapshot_store import Generation, placement
from forge_ray.elastic.status import Failure, Phase, Status
from tests.elastic.simulator.machines import NEVER

RECEIPT = Receipt(1, 1, "")
JOIN_TIMEOUT = 11
HEADLESS_SECONDS = 10
SLOW_LEAVE_SECONDS = 20


class Run:
    def __init__(self, world, order):
        self.world, self.schedule, self.order, self.attempt = world, world.schedule, order, order.attempt
        self.ranks = [world.workers[number] for number in order.workers]
        self.hosts = {rank.host for rank in self.ranks}
        self.uses_steps = self.schedule.function != "plain"
        self.inside, self.joined, self.closed = {}, 0, set()  # `closed`: hosts of the ranks that are out
        self.behind = set()  # the ranks that the others wait for
        self.step = self.changes = self.collectives = 0
        self.phase, self.restored, self.first_step_began, self.last_step_ended = (
            Phase.STARTING,
            None,
            None,
            None,
        )
        self.complete = order.snapshot.generation if order.snapshot else None
        self.snapshot_steps, self.replicas, self.rows_end = [], 0, 0
        self.last_save = self.leave = self.replaced_at_step = None
        self.is_saving = self.is_replicating = self.has_saved_headless = self.is_noticing = False
        self.formed = self.snapshot_at = self.checkpoint_at = world.now
        self.awake_at = 0  # its connections, after a cut
        self.start_seconds = world.rng.choice([0.1, 0.1, 1, 3])
        nodes = [rank.host.id for rank in self.ranks]
        self.holders = placement(nodes, dict.fromkeys(nodes, NEVER), 1) if self.uses_steps else None
        self._statuses, self.is_saving_last = {}, False

    def status(self, rank):
        key = (rank is self.ranks[0], rank in self.behind)
        if key not in self._statuses:
            self._statuses[key] = Status(
                is_warm=True,
                attempt=self.attempt,
                step=self.step,
                phase=self.phase,
                changes=self.changes,
                collectives=self.collectives - key[1],
                step_seconds=self.schedule.step_seconds if self.last_step_ended else 0,
                restored=self.restored,
                first_step_began=self.first_step_began if self.last_step_ended else None,
                last_step_ended=self.last_step_ended,
                start_seconds=self.start_seconds,
                uses_steps=self.uses_steps and self.restored is not None,
                reports_checkpoints=not self.uses_steps and self.last_save is not None,
                has_own_snapshot=bool(self.last_step_ended if self.replicas > 1 else self.snapshot_steps),
                replicas=self.replicas if self.joined == len(self.ranks) else 0,
                is_saving=self.is_saving,
                last_save=self.last_save if key[0] else None,
                holders=self.holders if self.restored else None,
            )
        return self._statuses[key]

    def _changed(self, *, is_news=False):
        self._statuses = {}
        for rank in self.inside if is_news else ():
            self.world.report(rank)

    # Coming and going.

    def join(self, rank):
        if rank.status.attempt >= self.attempt:
            return
        self.world.checks.joined(rank)
        rank.run, self.inside[rank] = self, None
        rank.is_slow = self.world.rng.random() < self.schedule.slow_leavers
        self.world.report(rank)
        self.joined += 1
        if self.joined == len(self.ranks):
            self.world.after(self.start_seconds, self._load, self.world.now)

    def abort(self, rank, lost):
        if not rank.is_hung:
            self.world.after(SLOW_LEAVE_SECONDS if rank.is_slow else 0.05, self.exit, rank, "aborted")

    def exit(self, rank, outcome):
        if rank not in self.inside or (rank.is_hung and not rank.is_dead):
            return
        if not rank.runs and not rank.is_dead:
            self.world.after(0.5, self.exit, rank, outcome)
            return
        rank.status, rank.run = self._last_status(rank, outcome), None
        del self.inside[rank]
        self.closed.add(rank.host)
        self.world.report(rank)
        if self.schedule.peers_notice and not self.is_noticing and outcome not in ("left", "finished"):
            self.is_noticing = True
            self.world.after(0.2, self._notice)

    def _last_status(self, rank, outcome):
        key = (rank is self.ranks[0], rank in self.behind, outcome)
        if key not in self._statuses:
            self._statuses[key] = replace(Run.status(self, rank), outcome=outcome, is_saving=False)
        return self._statuses[key]

    def _exit_all(self, outcome):
        for rank in list(self.inside):
            self.exit(rank, outcome)

    def _failure(self, summary, **kind):
        return Failure(summary, summary, self.world.now, **kind)

    def _notice(self):
        self.is_noticing = False
        closed = [host for host in self.closed if host.refuses or not host.is_off]
        failure = self._failure("Connection closed by peer", from_peer=True)
        for rank in [each for each in self.inside if self.restored and not (each.is_slow or each.is_hung)]:
            if any(self.world.network.can_talk(rank.host, host) for host in closed):
                self._notice_loss(rank, failure)

    def _notice_loss(self, rank, failure):
        self.exit(rank, failure)

    def _is_held_up(self):
        world = self.world
        absent = {rank for rank in self.ranks if rank.is_hung or not rank.runs}
        if not absent and (world.network.splits(self.hosts) or world.now < self.awake_at):
            absent = {self.ranks[-1]}
        self._wait_for(absent)
        return bool(absent)

    def _wait_for(self, ranks):
        if ranks != self.behind:
            self.behind, self.collectives = ranks, self.collectives + 1
            self._changed()

    def _load(self, since):
        world, snapshot = self.world, self.order.snapshot
        if self.closed:
            return None
        is_readable = not snapshot or all(
            any(world.can_read(snapshot.generation, index, node, self.hosts) for node in nodes)
            for index, nodes in enumerate(snapshot.holders)
        )
        if (world.network.splits(self.hosts) or not is_readable) and world.now - since >= JOIN_TIMEOUT:
            return self._exit_all(self._failure("Timed out", from_peer=True))
        if not is_readable or world.network.splits(self.hosts) or not all(rank.runs for rank in self.ranks):
            return world.after(0.5, self._load, since)
        return self._restore()

    def _restore(self):
        world, snapshot = self.world, self.order.snapshot
        if not snapshot and world.storage.outages:
            return world.after(3, self._exit_all, self._failure("Storage is down", from_storage=True))
        step = snapshot.generation.step if snapshot else world.storage.step
        return self._begin(step, "snapshot" if snapshot else "checkpoint" if step else "start")

    def _begin(self, step, source):
        self.step, self.restored = step, (step, source)
        self.phase = Phase.STEPPING if self.schedule.function == "trainer" else Phase.USER_CODE
        self.first_step_began, self.changes = self.world.now, 1
        self._changed()
        self._begin_steps(1)

    # Steps. Quick ones are made several at a time.

    def _begin_steps(self, count, stretch=0):
        self.rows_end = self.world.now + self.schedule.step_seconds
        self.world.after(stretch + count * self.schedule.step_seconds, self._end_steps, count)

    def _update(self):
        """Only replicas have something to do."""

    def _end_steps(self, count):
        world, schedule = self.world, self.schedule
        if self.closed:
            return None
        if self._is_held_up():
            return world.after(0.5, self._end_steps, 1)
        flawed = next((rank for rank in self.ranks if rank.device.flaw == "crashes"), None)
        if flawed and (self.last_step_ended or schedule.seed % 2):
            return world.crash(flawed)
        if self.step + count >= world.bug_step:
            if self.step < world.bug_step - 1:
                self.step = world.bug_step - 1
                self._update()
            self._changed()
            return self._exit_all(self._failure("ValueError: a bug"))
        self.step, self.changes, self.collectives = self.step + count, self.changes + 1, self.collectives + 1
        self._update()
        is_first, self.last_step_ended = not self.last_step_ended, world.now
        self._changed(is_news=is_first)
        world.checks.stepped(self)
        if self.step >= world.last_step:
            return self._save_and_exit("finished")
        is_checkpoint_due = world.now - self.checkpoint_at >= schedule.checkpoint_seconds
        if self.leave and self.uses_steps:
            is_safe = self.leave != "durably" and (
                self.replicas > 1 or self._replicate(range(len(self.ranks)), self.step, last=True)
            )
            return self._exit_all("left") if is_safe else self._save_and_exit("left")
        if self.leave and is_checkpoint_due:
            return self._save_and_exit("left")
        dark_since = self.ranks[0].host.dark_since
        is_headless = dark_since is not None and world.now - dark_since >= HEADLESS_SECONDS
        if not self.is_saving and (is_checkpoint_due or (is_headless and not self.has_saved_headless)):
            self.is_saving, self.checkpoint_at, self.has_saved_headless = True, world.now, is_headless
            world.after(world.rng.choice([0.3, 2]), self._commit, self.step)
        is_snapshot_due = is_first or world.now - self.snapshot_at >= schedule.snapshot_seconds
        if self.holders and is_snapshot_due and not self.is_replicating:
            self.is_replicating, self.snapshot_at = True, world.now
            is_whole = self._replicate(range(0, len(self.ranks), 2), self.step)
            world.after(0.4, self._end_replicating, self.step, is_whole)
        stretch = world.take_stretch()
        if stretch:
            self._wait_for({self.ranks[0]})
        count = 1 if self.leave else max(1, round(0.9 / schedule.step_seconds))
        return self._begin_steps(count, stretch)

    def _end_replicating(self, step, is_whole):
        self.is_replicating = False
        if not self.snapshot_steps or self.snapshot_steps[-1] < step:
            self._replicate(range(1, len(self.ranks), 2), step, last=is_whole)

    def _replicate(self, indices, step, *, last=False):
        """True if every copy was made. With `last`, the generation is then complete."""
        world, generation = self.world, Generation(self.attempt, step, len(self.ranks))
        copies, is_whole = defaultdict(list), True
        for index in indices:
            rank = self.ranks[index]
            for node in self.holders[index]:
                host = world.hosts[node]
                is_open = rank.run is self and rank.runs and host.store and host.store.runs
                if is_open and (not world.network.cuts or world.network.can_talk(rank.host, host)):
                    copies[host.store].append(index)
                else:
                    is_whole = False
        for store, held in copies.items():
            is_whole &= store.take(generation, self.complete, held, RECEIPT)
        if last and is_whole:
            self.complete = generation
            self.snapshot_steps.append(step)
            self._changed()
        return is_whole

    def _commit(self, step):
        """Rank 0's part, which needs no peer any more."""
        first, storage = self.ranks[0], self.world.storage
        self.is_saving = self.is_saving_last
        is_done = first.run is self and first.runs and not storage.outages and storage.fence < self.attempt
        if is_done:
            self.world.checks.committed(self, step)
            storage.step = max(storage.step, step)
            self.last_save = LastSave(step, self.world.now)
        self._changed()
        self.world.report(first)
        return is_done

    def _save_and_exit(self, outcome):
        """Rank 0 has more to do than the others, sometimes much more."""
        for rank in self.ranks[1:]:
            self.exit(rank, outcome)
        seconds = self.world.rng.choice([0, 0, 0, 20])
        self.world.checks.excuse(seconds)
        self.is_saving = self.is_saving_last = True
        self._changed(is_news=True)
        self.world.after(seconds, self._end_last_save, outcome)

    def _end_last_save(self, outcome):
        if self.ranks[0] in self.inside and not self.ranks[0].runs:
            return self.world.after(0.5, self._end_last_save, outcome)
        is_saved = self._commit(self.step)
        return self._exit_all(outcome if is_saved else self._failure("Could not save", from_storage=True))
