"""A process group that a living process can leave at any moment, and then join another."""

import contextlib
import os
import socket
import struct
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import ErrorType
from torch.distributed import distributed_c10d as c10d

from forge_ray.elastic.worker.control import Control

RENDEZVOUS = timedelta(seconds=11)
REPLICA_RENDEZVOUS = timedelta(seconds=12)  # differs, because that is how its sockets are told apart
# The controller finds hangs. This only has to outlast the slowest honest wait.
COLLECTIVE = timedelta(hours=2)
CONNECT_SECONDS = 120
POLL_SECONDS = 0.1

T = TypeVar("T")


class Aborted(Exception):
    """This rank was told to leave its group."""


def open_store(host: str) -> dist.TCPStore:
    """Rank 0's end of a rendezvous, on a free port. Torch alone would listen on every interface."""
    listener = socket.create_server(
        (host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET, backlog=4096
    )
    port = listener.getsockname()[1]
    return dist.TCPStore(
        host,
        port,
        is_master=True,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
        timeout=RENDEZVOUS,
    )


class LinkError(ConnectionAbortedError):
    """Between replicas. Each replica's own group is still sound."""


class ProcessGroup:
    def __init__(
        self,
        device: torch.device,
        store_address: tuple[str, int] | None,
        backend: str | None = None,
        name: str = "attempt",
    ) -> None:
        """A group of one needs no address. A replica's lives beside the attempt's, and is aborted apart."""
        self._device, self._store_address, self._name = device, store_address, name
        self._backend = backend or ("nccl" if device.type == "cuda" else "gloo")
        self._uses_nccl = device.type == "cuda" and "nccl" in self._backend
        self._timeout = REPLICA_RENDEZVOUS if name == "replica" else RENDEZVOUS
        self.aborted = threading.Event()
        self.has_network_error = False  # so this rank aborted by itself
        self.has_error_beside: Callable[[], bool] = lambda: False  # in a group whose results this one uses
        self._is_default = False
        self._place = (0, 1)
        self._links: Any = None
        self._lock = threading.Lock()
        self._left = threading.Event()

    @property
    def was_told_to_abort(self) -> bool:
        return self.aborted.is_set() and not self.has_network_error

    def meet(self, rank: int, world_size: int) -> Control:
        """Waits for everyone in the store. Gloo's own rendezvous could not be interrupted."""
        self._place = (rank, world_size)
        (control := Control(self.store("control"), world_size)).barrier()
        return control

    def join(self, rank: int, world_size: int) -> Control:
        """Makes torch's default group. `connect` it before its first collective."""
        store, control = self.store("torch"), self.meet(rank, world_size)
        c10d._world.group_count = 0  # a failed join leaves it raised, and the keys would then differ
        self._is_default = True
        dist.init_process_group(
            self._backend, store=store, rank=rank, world_size=world_size, timeout=self._timeout
        )
        self.check()
        return control

    def store(self, prefix: str) -> dist.Store:
        """A connection of its own, since a call that waits holds up all others on the same one."""
        if not (address := self._store_address):
            return dist.HashStore()
        store = self.abortably(lambda: dist.TCPStore(*address, timeout=self._timeout))
        store.set_timeout(COLLECTIVE)
        return dist.PrefixStore(prefix if self._name == "attempt" else f"{self._name}/{prefix}", store)

    def connect(self) -> None:
        """NCCL would otherwise connect inside the first step."""
        group: Any = dist.group.WORLD
        group.set_timeout(COLLECTIVE)
        if self._uses_nccl:
            self._connect_nccl(group._get_backend(self._device))

    def links(self) -> "Links":
        """Between all ranks that have met, apart from torch's default group."""
        store, (rank, world_size) = self.store("links"), self._place
        Control(store, world_size).barrier()
        if self._uses_nccl:
            options = dist.ProcessGroupNCCL.Options()
            options._timeout = COLLECTIVE
            self._links = dist.ProcessGroupNCCL(store, rank, world_size, options)
            self._connect_nccl(self._links)
        else:
            self._links = dist.ProcessGroupGloo(store, rank, world_size, self._timeout)
        self.check()
        return Links(self._links, self, self._device)

    def check(self) -> None:
        """An aborted collective may return garbage, so nothing computed since may be kept."""
        if self.aborted.is_set() or self.has_error_beside():
            raise Aborted

    def collectives_entered(self) -> int:
        """In a hang, the rank with the fewest is the one that the others wait for. Never waits itself."""
        if self._lock.acquire(blocking=False):
            try:
                with contextlib.suppress(RuntimeError):
                    groups: list[Any] = [] if self._left.is_set() else self._torch_groups()
                    return sum(group._get_sequence_number_for_group() for group in groups)
            finally:
                self._lock.release()
        return 0

    def abort(self) -> None:
        """From any thread: make the collectives and store calls of this rank fail now."""
        self.aborted.set()
        with self._lock:
            if not self._left.is_set():
                self._shut_sockets()
                self._abort_communicators()

    def leave(self) -> None:
        with self._lock:
            self._left.set()
            # Also after a clean end, because NCCL's orderly shutdown would wait for a peer that just died.
            self._abort_communicators()
        self._links = None
        if self._is_default and dist.is_initialized():
            c10d._abort_process_group() if self._uses_nccl else dist.destroy_process_group()

    def _abort_communicators(self) -> None:
        """Side by side, since each abort waits for the kernels that another communicator has stuck."""
        if self._uses_nccl and (groups := [*self._torch_groups(), *filter(None, [self._links])]):
            with ThreadPoolExecutor(len(groups)) as threads:
                list(threads.map(lambda group: group.abort(), groups))

    def _torch_groups(self) -> list[Any]:
        return [*c10d._world.pg_map] if self._is_default else []

    def _connect_nccl(self, nccl: Any) -> None:
        def make_communicator() -> None:
            torch.cuda.set_device(self._device)
            nccl.eager_connect_single_device(self._device)
            if self.aborted.is_set() or self._left.is_set():
                nccl.abort()

        self.abortably(make_communicator)
        threading.Thread(target=self._watch, args=(nccl,), name="nccl-errors", daemon=True).start()

    def abortably(self, connect: Callable[[], T], *, has_deadline: bool = True) -> T:
        """Nothing interrupts a connection attempt, so it gets a thread that an abort can leave behind."""
        self.check()
        result: Future[T] = Future()

        def run() -> None:
            try:
                result.set_result(connect())
            except Exception as error:
                result.set_exception(error)

        threading.Thread(target=run, name="connect", daemon=True).start()
        deadline = time.monotonic() + CONNECT_SECONDS
        while not wait([result], POLL_SECONDS).done:
            self.check()
            if has_deadline and time.monotonic() > deadline:
                raise ConnectionError(f"NCCL did not connect within {CONNECT_SECONDS} s")
        self.check()
        return result.result()

    def _watch(self, nccl: Any) -> None:
        """NCCL only records a broken link, and leaves its kernels waiting."""
        while not self._left.wait(POLL_SECONDS) and not self.aborted.is_set():
            if nccl.get_error() != ErrorType.SUCCESS and not self.aborted.is_set():
                self.has_network_error = True
                self.abort()

    def _shut_sockets(self) -> None:
        """Nothing else frees a thread that waits in gloo.

        Gloo's connections have their group's first timeout as their receive timeout, and Ray's have none.
        """
        marks = {self._timeout.total_seconds()}
        if self._is_default:  # a user's function may have made groups of its own
            marks.add(dist.default_pg_timeout.total_seconds())
        store = self._store_address and (self._store_address[0], self._store_address[1])
        for link in Path("/proc/self/fd").iterdir():
            with contextlib.suppress(OSError):
                if not str(link.readlink()).startswith("socket:"):
                    continue
                with socket.socket(fileno=os.dup(int(link.name))) as connection:
                    if connection.family not in (socket.AF_INET, socket.AF_INET6):
                        continue
                    host, port, *_ = connection.getpeername()  # raises for a listener, which must stay open
                    seconds, _ = struct.unpack(
                        "ll", connection.getsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, 16)
                    )
                    if (host.removeprefix("::ffff:"), port) == store:
                        connection.shutdown(socket.SHUT_RDWR)
                    elif seconds in marks:  # gloo then closes it, but would forget a send that failed first
                        connection.shutdown(socket.SHUT_RD)


class Links:
    """Carries tensors between replicas. On a GPU its calls only queue the work."""

    def __init__(self, backend: Any, group: ProcessGroup, device: torch.device) -> None:
        self._backend, self._group, self._device = backend, group, device
        self.rank, self.world_size = backend.rank(), backend.size()
        self.sent_bytes = 0
        self._connected: set[tuple[bool, int]] = set()

    def all_reduce(self, tensor: torch.Tensor) -> None:
        options = dist.AllreduceOptions()
        options.timeout = COLLECTIVE
        self._call(lambda: self._wait(self._backend.allreduce([tensor], options)))

    def transfer(
        self, sends: Sequence[tuple[int, torch.Tensor]], receives: Sequence[tuple[int, torch.Tensor]]
    ) -> None:
        """Each with the other rank. Two ranks must list what they have for each other in the same order."""
        if not (sends or receives):
            return
        self.sent_bytes += sum(tensor.nbytes for _, tensor in sends)
        routes = {(True, rank) for rank, _ in sends} | {(False, rank) for rank, _ in receives}
        self._call(partial(self._transfer, sends, receives), connects=not routes <= self._connected)
        self._connected |= routes

    def _transfer(
        self, sends: Sequence[tuple[int, torch.Tensor]], receives: Sequence[tuple[int, torch.Tensor]]
    ) -> None:
        backend, is_nccl = self._backend, self._device.type == "cuda"
        if is_nccl:
            torch.cuda.set_device(self._device)
            backend._start_coalescing()
        try:
            works = [backend.recv([tensor], rank, 0) for rank, tensor in receives]
            works += [backend.send([tensor], rank, 0) for rank, tensor in sends]
        finally:
            coalesced = [backend._end_coalescing()] if is_nccl else []
        for work in coalesced or works:
            self._wait(work)

    def _wait(self, work: Any) -> None:
        # Given a timeout, NCCL would hold up the host. Without one, gloo would keep the rendezvous' own.
        work.wait() if self._device.type == "cuda" else work.wait(COLLECTIVE)

    def _call(self, communicate: Callable[[], None], *, connects: bool = False) -> None:
        """Two kinds of call may outlast an abort.

        NCCL connects a route at its first use, once the peer is there. And gloo can forget an operation
        whose socket closes at the wrong moment.
        """
        try:
            self._group.check()
            if connects or self._device.type != "cuda":
                self._group.abortably(communicate, has_deadline=False)
            else:
                communicate()
        except (RuntimeError, ConnectionError, Aborted) as error:
            if isinstance(error, torch.OutOfMemoryError):
                raise
            raise LinkError(f"the link to another replica broke: {error}") from error
