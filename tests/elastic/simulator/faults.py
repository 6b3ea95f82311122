"""The faults. Each chooses its victim when it strikes, and says how much longer than usual it may cost."""

from functools import partial

from forge_ray.elastic import messages as m
from tests.elastic.simulator.invariants import HANG_SECONDS, SILENCE_SECONDS
from tests.elastic.simulator.machines import NEVER, Cut

LONGEST_BLIP = 25  # Ray gives no node up so soon

NOTICE_SECONDS = 15


def _hosts(world):
    return [host for host in world.hosts.values() if host is not world.head and not host.is_off]


def _some(world, items, most=1):
    return world.rng.sample(items, min(len(items), world.rng.randint(1, max(1, most))))


def _workers(world):
    return [each for host in world.hosts.values() for each in host.workers if each.has_arrived and each.runs]


def _lasting(world, what, seconds, mend, cost=SILENCE_SECONDS):
    def end():
        world.note(f"OVER: {what}")
        world.checks.faults_to_come -= 1
        mend()
        world.checks.disturbed(cost and cost + min(seconds, 60))

    world.note(f"FAULT: {what}, for {seconds:.1f} s")
    world.checks.disturbed(cost)
    if seconds < NEVER:
        world.checks.faults_to_come += 1
        world.after(seconds, end)


def _names(hosts):
    return ",".join(sorted(host.id for host in hosts)[:8])


def _replace(world, host):
    if world.rng.random() < 0.6:
        _lasting(world, f"{host.id} is replaced", world.rng.uniform(1, 20), lambda: join(world), cost=0)


def crash(world):
    for worker in _some(world, _workers(world)):
        world.crash(worker)
        world.checks.disturbed()


def crash_together(world):
    for host in _some(world, _hosts(world)):
        world.note(f"FAULT: every worker on {host.id} is killed")
        workers = host.workers
        if workers and (not world.schedule.has_gpus or sum(each.run is not None for each in workers) <= 1):
            for worker in workers:
                world.checks.device_failed(worker)
        for worker in workers:
            world.kill(worker)
        world.checks.disturbed()


def _freeze(world, workers, seconds):
    def thaw():
        for worker in workers:
            worker.is_frozen = False

    for worker in workers:
        worker.frozen_since = worker.frozen_since if worker.is_frozen else world.now
        worker.is_frozen = True
    _lasting(world, f"workers {[each.id for each in workers][:8]} are frozen", seconds, thaw, cost=15)


def freeze(world, seconds=None):
    for worker in _some(world, _workers(world)):
        world.checks.device_failed(worker)
        _freeze(world, [worker], seconds or world.rng.choice([2, 4, 10, NEVER]))


def freeze_all(world, seconds=None):
    workers = _workers(world)
    if sum(each.run is not None for each in workers) == 1:
        for worker in workers:
            world.checks.device_failed(worker)
    _freeze(world, workers, seconds or world.rng.choice([3, 10, 10, 25]))


def hang(world):
    """Only in our trainer: a user's function may do anything for half an hour."""
    stepping = [each for each in _workers(world) if each.run and each.run.last_step_ended]
    stepping = [each for each in stepping if not each.run.is_saving_last]
    for worker in _some(world, stepping if world.schedule.function == "trainer" else []):
        world.note(f"FAULT: worker {worker.id} hangs")
        worker.is_hung = True
        world.checks.device_failed(worker)
        world.checks.disturbed(max(HANG_SECONDS, 10 * world.schedule.step_seconds))


def kill_node(world):
    for host in _some(world, _hosts(world), 2):
        world.note(f"FAULT: {host.id} is killed")
        world.switch_off(host, refuses=True)
        world.checks.disturbed()
        _replace(world, host)


def vanish(world):
    hosts, was_calm = _some(world, _hosts(world), 2), world.checks.is_calm()
    for host in hosts:
        world.note(f"FAULT: {host.id} vanishes")
        world.switch_off(host)
        world.checks.disturbed(SILENCE_SECONDS)
        _replace(world, host)
    if was_calm:
        world.checks.vanished(hosts)


def pause(world, seconds=None):
    def resume():
        for host in hosts:
            host.pauses -= 1
        world.update_hosts()
        for host in hosts:
            if host.store:
                world.report_store(host.store, frozenset(worker.id for worker in host.workers))

    hosts = _some(world, _hosts(world), world.rng.choice([1, 1, len(world.hosts)]))
    for host in hosts:
        host.pauses += 1
    world.update_hosts()
    _lasting(world, f"{_names(hosts)} paused", seconds or world.rng.choice([3, 10, 10, LONGEST_BLIP]), resume)


def kill_store(world):
    for host in _some(world, _hosts(world)):
        host.store = None
        _lasting(world, f"{host.id} has no store", 2, lambda host=host: world.start_store(host), cost=0)


def freeze_store(world):
    for host in _some(world, [host for host in _hosts(world) if host.store]):
        world.note(f"FAULT: the store of {host.id} is frozen")
        host.store.is_frozen = True
        world.checks.store_froze()


def _drain(world, host):
    host.is_draining, host.deadline = True, world.now + NOTICE_SECONDS
    world.tell(m.Draining({each.id: each.deadline for each in world.hosts.values() if each.is_draining}))


def drain(world):
    for host in _some(world, _hosts(world)):
        _drain(world, host)
        _lasting(
            world,
            f"{host.id} is drained",
            NOTICE_SECONDS,
            partial(world.switch_off, host, refuses=True),
            cost=0,
        )
        _replace(world, host)


def join(world):
    world.note(f"{world.add_host(world.schedule.per_node).id} joins")
    world.checks.disturbed()


def better_nodes(world):
    """As many again, of a higher tier."""
    for _ in range(world.schedule.nodes):
        world.add_host(world.schedule.per_node).tier = 1
    world.checks.disturbed()


def _cut(world, one, other, seconds, *, is_one_way=False):
    def mend():
        split = [run for run in world.runs if run.inside and world.network.splits(run.hosts)]
        world.network.cuts.remove(cut)
        for run in split:
            run.awake_at = max(run.awake_at, world.now + world.rng.uniform(0, seconds))
        world.update_hosts(backoff=seconds)

    if one and other:
        world.network.cuts.append(cut := Cut(frozenset(one), frozenset(other), is_one_way))
        world.update_hosts()
        _lasting(world, f"{_names(one)} cannot reach {_names(other)}", seconds, mend)


def partition(world, seconds=None):
    """The head is on one side, or reaches both."""
    hosts = _hosts(world)
    one = set(_some(world, hosts, len(hosts) - 1))
    other = {*hosts, *world.rng.choice([[], [world.head]])} - one
    _cut(world, one, other, seconds or world.rng.choice([2, 8, 20, 45, NEVER]))


def one_way_link(world, seconds=None):
    if len(hosts := _hosts(world)) > 1:
        one, other = world.rng.sample(hosts, 2)
        _cut(world, {one}, {other}, seconds or world.rng.choice([3, 20, NEVER, NEVER]), is_one_way=True)


def cut_from_head(world, seconds=None):
    hosts = _hosts(world)
    _cut(
        world, {world.head}, _some(world, hosts, len(hosts)), seconds or world.rng.choice([5, 12, 25, 50, 50])
    )


def head_blip(world, seconds=None):
    lengths = [2, 5, 12, 12, LONGEST_BLIP, world.schedule.ray_bears - 1]
    _cut(world, {world.head}, _hosts(world), seconds or world.rng.choice(lengths))


def flicker(world):
    """Some hosts, or the head, lose every link for a second. Two in a row would be more than that."""
    if world.now - world.flickered > 5:
        world.flickered, hosts = world.now, _hosts(world)
        one = set(world.rng.choice([[world.head], _some(world, hosts, len(hosts))]))
        _cut(world, one, {world.head, *hosts} - one, 1)


def storage_outage(world, seconds=None):
    def end():
        world.storage.outages -= 1

    world.storage.outages += 1
    _lasting(world, "storage is out", seconds or world.rng.choice([5, 20, 45]), end, cost=0)
    if world.rng.random() < 0.5:
        join(world)


def kill_train_controller(world):
    world.tell(m.Requested("regroup"))
    world.checks.disturbed()


def _spoil(world, flaw):
    devices = [each.device for each in _workers(world) if each.host is not world.head]
    for device in _some(world, [] if world.checks.flawed else devices):
        world.note(f"FAULT: {device.name} {flaw} from now on")
        for each in device.host.devices:
            each.flaw = flaw if each.name == device.name else None
        world.checks.flawed = device
        world.checks.disturbed()


def bad_device(world):
    _spoil(world, "crashes")


def slow_device(world):
    _spoil(world, "slow")


def stop(world):
    world.tell(m.Requested("stop"))
    world.checks.must_end("stop")


def bug(world):
    world.note("FAULT: the next new step raises on every rank")
    world.bug_step = min(world.bug_step, world.checks.furthest + 1)


def drain_head(world):
    _drain(world, world.head)
    world.checks.must_end("drain")
