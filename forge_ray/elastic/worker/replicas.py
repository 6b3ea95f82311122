"""Copies of the state on several nodes, which outlive a regroup.

A replica is a few neighbouring ranks that share one copy. They have a process group of their own, which a
fault elsewhere leaves alone. Only the links between replicas belong to the attempt.
"""

from __future__ import annotations

import contextlib
import threading
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch
import torch.distributed as dist

from forge_ray.elastic.status import HeldShard, Version
from forge_ray.elastic.worker.control import Control
from forge_ray.elastic.worker.gpu_check import check_gpus
from forge_ray.elastic.worker.kept_replica import Model, Name, Place
from forge_ray.elastic.worker.peer_copy import copy_state
from forge_ray.elastic.worker.process_group import LinkError, Links, ProcessGroup, open_store

if TYPE_CHECKING:
    from forge_ray.elastic.worker.attempt import Attempt

# For a replica on several nodes to get out by itself. An update that is cut short leaves no state.
GRACE_SECONDS = 5.0

Source = dict[int, HeldShard]  # a complete replica: by rank, in the order of its shards


class _Offer(NamedTuple):
    held: list[HeldShard]
    working: Place | None


class Replicas:
    """The replicas of one attempt, as one rank sees them. Making it brings all to the newest state."""

    def __init__(
        self, attempt: Attempt, layout: Sequence[range], build: Callable[[], Model], kind: object
    ) -> None:
        """A model that was built for another `kind` is not kept."""
        self._attempt, self._given, self._kept = attempt, attempt.assignment, attempt.context.replica
        self.layout, self.is_lone = layout, len(layout) == 1
        self.own = next(ranks for ranks in layout if self._given.rank in ranks)
        self._is_fragile = False  # if so, any abort takes the replica's own group with it
        self._is_broken = False
        self._closed = threading.Event()
        self._gate: Control | None = None
        self._sections = self._collectives_before = 0
        attempt.use_replicas(self)
        attempt.cleanup.callback(self._close)

        version, offers = self._given.replica, self._gather_offers(kind)
        kept = [ranks for ranks in layout if _is_kept(ranks, offers) and not self._given.check_gpus]
        current, sources = _sources(version, kept, offers)
        given = next((each[self._given.rank] for each in sources if self._given.rank in each), None)
        self.is_current = self.own in current  # so this rank's model is as the last attempt left it
        self._is_fragile = self.is_lone or self.own not in kept
        if self.own not in kept:
            self._kept.take_apart(keep=given)
        if self._given.check_gpus:
            self._check_gpus()
        if len(kept) < len(layout):
            self._make_group(is_needed=self.own not in kept)
        if self.own not in kept:
            with self._breaking_on_error():
                self._kept.keep_model(build(), kind, (self._given.attempt, self.own.start))
        if not self.is_lone and len(self.own) > 1:
            store = dist.PrefixStore(f"gate/{self._given.attempt}", self._kept.store())
            self._gate = Control(store, len(self.own))
        self._is_fragile = self.is_lone
        if not version:
            self._kept.set_version(None)
        behind = [ranks for ranks in layout if version and ranks not in current]
        self.links: Links | None = attempt.group.links() if behind or not self.is_lone else None
        if behind:
            self._catch_up(behind, sources, given)
        self.restored_step = version and version.step

    @property
    def model(self) -> Model:
        return self._kept.model

    def hold(self, step: int) -> None:
        """Every replica has loaded this step by itself."""
        if not self.is_lone and self.restored_step is None:
            self._kept.set_version(Version(self._given.attempt, step))

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """For work with the replica's collectives. All its ranks enter, or none, so none waits for ever."""
        self._next_section()
        if not all(self._meet(not self._attempt.group.aborted.is_set())):
            raise ConnectionAbortedError("a rank of this replica has left the group")
        with self._breaking_on_error():
            yield
        self._next_section()

    def commit(self, confirm: Callable[[], None]) -> None:
        """Returns if every rank of every replica has the step's true sums. Call once this one has them.

        An aborted collective can leave finite garbage, which only the rank that aborted knows of.
        """
        self._attempt.group.check()
        self._next_section()
        try:
            confirm()
        except Exception:
            if not any(self._meet(False)):  # another rank may have heard the answer before the abort
                raise
        else:
            self._meet(True)

    @contextlib.contextmanager
    def updating(self, step: int) -> Iterator[None]:
        """A lone replica commits nothing, so from its first update only snapshots can be trusted."""
        self._kept.set_version(None)
        with self._breaking_on_error():
            yield
        if not self.is_lone:
            self._kept.set_version(Version(self._given.attempt, step))
        self._kept.forget_earlier()

    def position(self) -> int:
        """In a hang, the others wait for the rank with the lowest. From any thread."""
        return (self._sections << 32) + max(0, self._kept.collectives_entered() - self._collectives_before)

    def abort(self, lost: Collection[int]) -> None:
        """From any thread. The replica goes on to the end of its step, unless one of its ranks is lost."""
        if self._is_fragile or any(rank in self.own for rank in lost):
            self._break()
        elif not lost and len({self._given.node_by_rank[rank] for rank in self.own}) > 1:
            # The cause may be a broken link, and that may lie within this replica.
            threading.Thread(target=self._break, args=(GRACE_SECONDS,), name="grace", daemon=True).start()

    # Making them.

    def _gather_offers(self, kind: object) -> dict[int, _Offer]:
        working = self._kept.working_place(kind)
        held = [(tuple(each.version), *each[1:]) for each in self._kept.held()]
        offers = {}
        for rank, shards, place in self._attempt.control.gather(
            (self._given.rank, held, working and tuple(working))
        ):
            described = [HeldShard(Version(*version), tuple(name), *rest) for version, name, *rest in shards]
            offers[rank] = _Offer(described, place and Place(tuple(place[0]), *place[1:]))
        return offers

    def _check_gpus(self) -> None:
        attempt, given = self._attempt, self._given
        group = ProcessGroup(attempt.context.device, given.store_address, name="check")
        self._kept.keep_group(group)
        attempt.group.check()
        attempt.event(
            "notice", check_gpus(group, group.join(given.rank, given.world_size), attempt.context.device)
        )
        attempt.control.barrier()
        self._kept.leave_group()

    def _make_group(self, *, is_needed: bool) -> None:
        """Called on all ranks, of which those in a new replica then join its group."""
        attempt, own = self._attempt, self.own
        index, host = self._given.rank - own.start, attempt.context.address
        server = open_store(host) if is_needed and index == 0 and len(own) > 1 else None
        servers = attempt.control.gather(server and (own.start, host, server.port))
        addresses = {each[0]: (each[1], each[2]) for each in servers if each}
        if is_needed:
            group = ProcessGroup(attempt.context.device, addresses.get(own.start), name="replica")
            self._kept.keep_group(group, server)
            attempt.group.check()  # an abort may have come before there was a group to abort
            group.join(index, len(own))
            group.connect()

    def _catch_up(self, behind: list[range], sources: list[Source], given: HeldShard | None) -> None:
        assert self.links
        if not self.is_current:
            self._kept.set_version(None)
        ranks = [list(each) for each in sources]
        copy_state(self.links, ranks, given and self._kept.find(given), behind, self._kept.state)
        self._attempt.group.check()
        self._attempt.control.barrier()  # a rank that aborted may have sent garbage, and never comes here
        self._kept.set_version(self._given.replica)

    # Stepping and leaving.

    def _meet(self, value: bool) -> list[bool]:
        if not self._gate:
            return [value]
        with self._breaking_on_error():
            return self._gate.gather(value)

    @contextlib.contextmanager
    def _breaking_on_error(self) -> Iterator[None]:
        try:
            yield
            if not self._kept.has_sound_group:
                raise ConnectionAbortedError("the replica's own group was left")
        except LinkError:
            raise
        except BaseException:
            self._is_broken = True
            raise

    def _break(self, unless_closed_within: float = 0) -> None:
        if not self._closed.wait(unless_closed_within):
            self._is_broken = True
            self._kept.abort()

    def _next_section(self) -> None:
        self._collectives_before = self._kept.collectives_entered()
        self._sections += 1

    def _close(self) -> None:
        if self._gate:
            with contextlib.suppress(Exception):
                self._gate.post(False)  # for a rank that is on its way to the next section
        self._closed.set()
        self.links = self._gate = None
        if self._is_broken:
            self._kept.abort()
            self._kept.leave_group()
        if not self._kept.has_version:
            self._kept.take_apart()
        if self._attempt.context.device.type == "cuda":
            torch.cuda.empty_cache()


def _is_kept(ranks: range, offers: dict[int, _Offer]) -> bool:
    first = offers[ranks.start].working
    return first is not None and all(
        offers[rank].working == (first.replica, index, len(ranks)) for index, rank in enumerate(ranks)
    )


def _sources(
    version: Version | None, kept: list[range], offers: dict[int, _Offer]
) -> tuple[list[range], list[Source]]:
    """The kept replicas that are up to date, and what the others copy from: those, or else old pieces."""
    pieces: defaultdict[Name, Source] = defaultdict(dict)
    for rank, offer in sorted(offers.items()):
        for held in offer.held:
            if held.version == version:
                pieces[held.replica][rank] = held
    complete = {
        name: dict(sorted(found.items(), key=lambda item: item[1].shard))
        for name, found in pieces.items()
        if all(held.shards == len(found) for held in found.values())
    }
    if version and not complete:
        raise ConnectionAbortedError("no complete replica is left")
    current = {
        ranks: complete[place.replica]
        for ranks in kept
        if (place := offers[ranks.start].working) and place.replica in complete
    }
    if current:
        return list(current), list(current.values())
    sources: list[Source] = []
    for source in complete.values():  # a rank may have a piece of two, and keeps only one
        if all(source.keys().isdisjoint(other) for other in sources):
            sources.append(source)
    return [], sources
