"""A process group that a living process can leave at any moment, and then join another."""

import contextlib
import os
import socket
import struct
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import ErrorType
from torch.distributed import distributed_c10d as c10d

from forge_ray.elastic.worker.control import Control

RENDEZVOUS = timedelta(seconds=11)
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


class ProcessGroup:
    def __init__(
        self, device: torch.device, store_address: tuple[str, int], backend: str | None = None
    ) -> None:
        self._device, self._store_address = device, store_address
        self._backend = backend or ("nccl" if device.type == "cuda" else "gloo")
        self._uses_nccl = device.type == "cuda" and "nccl" in self._backend
        self.aborted = threading.Event()
        self.has_network_error = False  # so this rank aborted by itself
        self._lock = threading.Lock()
        self._left = threading.Event()

    @property
    def was_told_to_abort(self) -> bool:
        return self.aborted.is_set() and not self.has_network_error

    def join(self, rank: int, world_size: int) -> Control:
        """Makes the default group. `connect` it before its first collective."""
        control = Control(self.store("control"), world_size)
        store = self.store("torch")
        # Gloo's own rendezvous cannot be interrupted, so first wait here until everyone has come.
        control.barrier()
        c10d._world.group_count = 0  # a failed join leaves it raised, and the keys would then differ
        dist.init_process_group(
            self._backend, store=store, rank=rank, world_size=world_size, timeout=RENDEZVOUS
        )
        self.check()
        return control

    def store(self, prefix: str) -> dist.Store:
        """A connection of its own, since a call that waits holds up all others on the same one."""
        store = self._abortably(lambda: dist.TCPStore(*self._store_address, timeout=RENDEZVOUS))
        store.set_timeout(COLLECTIVE)
        return dist.PrefixStore(prefix, store)

    def connect(self, group: Any = None) -> None:
        """A subgroup, or the default group. NCCL would otherwise connect inside the first step."""
        group = group or dist.group.WORLD
        c10d._set_pg_timeout(COLLECTIVE, group)
        if not self._uses_nccl:
            return
        nccl = group._get_backend(self._device)

        def make_communicator() -> None:
            torch.cuda.set_device(self._device)
            nccl.eager_connect_single_device(self._device)
            if self.aborted.is_set() or self._left.is_set():
                nccl.abort()

        self._abortably(make_communicator)
        threading.Thread(target=self._watch, args=(nccl,), name="nccl-errors", daemon=True).start()

    def check(self) -> None:
        """An aborted collective may return garbage, so nothing computed since may be kept."""
        if self.aborted.is_set():
            raise Aborted

    def collectives_entered(self) -> int:
        """In a hang, the rank with the fewest is the one that the others wait for. Never waits itself."""
        if self._lock.acquire(blocking=False):
            try:
                with contextlib.suppress(RuntimeError):
                    groups: list[Any] = [] if self._left.is_set() else [*c10d._world.pg_map]
                    return sum(group._get_sequence_number_for_group() for group in groups)
            finally:
                self._lock.release()
        return 0

    def abort(self) -> None:
        """From any thread: make the collectives and store calls of this rank fail now."""
        self.aborted.set()
        with self._lock:
            if not self._left.is_set():
                _shut_sockets(self._store_address[1])
                self._abort_communicators()

    def leave(self) -> None:
        with self._lock:
            self._left.set()
            # Also after a clean end, because NCCL's orderly shutdown would wait for a peer that just died.
            self._abort_communicators()
        if dist.is_initialized():
            c10d._abort_process_group() if self._uses_nccl else dist.destroy_process_group()

    def _abort_communicators(self) -> None:
        """Side by side, since each abort waits for the kernels that another communicator has stuck."""
        if self._uses_nccl and (groups := [*c10d._world.pg_map]):
            with ThreadPoolExecutor(len(groups)) as threads:
                list(threads.map(dist.ProcessGroup.abort, groups))

    def _abortably(self, connect: Callable[[], T]) -> T:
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
            if time.monotonic() > deadline:
                raise ConnectionError(f"NCCL did not connect within {CONNECT_SECONDS} s")
        self.check()
        return result.result()

    def _watch(self, nccl: Any) -> None:
        """NCCL only records a broken link, and leaves its kernels waiting."""
        while not self._left.wait(POLL_SECONDS) and not self.aborted.is_set():
            if nccl.get_error() != ErrorType.SUCCESS and not self.aborted.is_set():
                self.has_network_error = True
                self.abort()


def _shut_sockets(store_port: int) -> None:
    """Nothing else frees a thread that waits in gloo.

    Gloo's connections have the group's first timeout as their receive timeout, and Ray's have none.
    """
    marks = {RENDEZVOUS.total_seconds(), dist.default_pg_timeout.total_seconds()}
    for link in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError):
            if not str(link.readlink()).startswith("socket:"):
                continue
            with socket.socket(fileno=os.dup(int(link.name))) as connection:
                if connection.family not in (socket.AF_INET, socket.AF_INET6):
                    continue
                peer_port = connection.getpeername()[1]  # raises for a listener, which must stay open
                seconds, _ = struct.unpack(
                    "ll", connection.getsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, 16)
                )
                if seconds in marks or peer_port == store_port:
                    connection.shutdown(socket.SHUT_RDWR)
