"""A process group that a living process can leave at any moment, and then join another."""

import contextlib
import os
import socket
import struct
import threading
import time
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

RENDEZVOUS = timedelta(seconds=11)
# The supervisor finds hangs. This only has to outlast the slowest honest wait.
COLLECTIVE = timedelta(hours=2)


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
    def __init__(self, device: torch.device, store_address: tuple[str, int]) -> None:
        self._device, self._store_address = device, store_address
        self.aborted = threading.Event()
        self._lock = threading.Lock()
        self._left = False

    def join(self, rank: int, world_size: int) -> dist.Store:
        store = dist.TCPStore(*self._store_address, timeout=RENDEZVOUS)
        # Torch's own rendezvous cannot be interrupted, so first wait here until everyone has come.
        self.meet(store, "arrived", world_size)
        c10d._world.group_count = 0  # a failed join leaves it raised, and the keys would then differ
        if self._device.type == "cuda":
            dist.init_process_group("nccl", store=store, rank=rank, world_size=world_size, timeout=COLLECTIVE)
        else:
            dist.init_process_group("gloo", store=store, rank=rank, world_size=world_size, timeout=RENDEZVOUS)
            c10d._set_pg_timeout(COLLECTIVE)
        self.check()
        return dist.PrefixStore("forge", store)

    def meet(self, store: dist.Store, occasion: str, world_size: int) -> None:
        """A barrier that an abort can break."""
        store.add(occasion, 1)
        while store.add(occasion, 0) < world_size:
            self.check()
            time.sleep(0.002 * min(world_size, 50))

    def check(self) -> None:
        """An aborted collective may return garbage, so nothing computed since may be kept."""
        if self.aborted.is_set():
            raise Aborted

    def collectives_entered(self) -> int:
        """In a hang, the rank with the fewest is the one that the others wait for."""
        with self._lock, contextlib.suppress(RuntimeError):
            groups: list[Any] = [] if self._left else [*c10d._world.pg_map]
            return sum(group._get_sequence_number_for_group() for group in groups)
        return 0

    def abort(self) -> None:
        """From any thread: make the collectives and store calls of this rank fail now."""
        with self._lock:
            self.aborted.set()
            if self._left:
                return
            _shut_sockets(self._store_address[1])
            if self._device.type == "cuda" and dist.is_initialized():
                c10d._abort_process_group()

    def leave(self) -> None:
        with self._lock:
            self._left = True
        if dist.is_initialized():
            dist.destroy_process_group()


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
