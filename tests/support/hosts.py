"""Ray nodes on hosts of their own, which can be paused, cut off or lost without closing a connection.

A host is a set of Linux namespaces, plugged into a bridge. The bridge has network and mount namespaces too,
so the rest of the machine sees no change, and no host has a route to it. Only the files are shared.
"""

import contextlib
import ctypes
import os
import shlex
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from tests.support.ray_head import is_alive
from tests.support.servers import CHECKOUT, missing, program, wait_for

SUBNET = "10.77.0"
HEAD, BRIDGE = f"{SUBNET}.1", f"{SUBNET}.254"
GCS_PORT = 6379
NOBODYS_MAC = "02:00:00:00:00:99"
# The network's folder is mounted here too, because the path of a Unix socket must be short.
RAY_FOLDER = "/dev/shm/network"
ENVIRONMENT = {
    "RAY_ADDRESS": f"{HEAD}:{GCS_PORT}",
    "RAY_TMPDIR": RAY_FOLDER,
    "RAY_AUTH_MODE": "token",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # or Ray looks for a route to a public address
    "RAY_worker_niceness": "0",  # at Ray's 15, any busy process starves the workers
    # Ray declares a silent node dead after about 30 s, half of its default.
    "RAY_health_check_period_ms": "1000",
    "RAY_health_check_timeout_ms": "5000",
    "RAY_health_check_failure_threshold": "5",
    "GLOO_SOCKET_IFNAME": "eth0",
    "no_proxy": "*",
}
# Unlike `ray start`, Ray's Node class can be told its address and kept from starting the dashboard.
START_NODE = f"""
import os, sys
from ray._private.node import Node
from ray._private.parameter import RayParams

class NodeWithoutDashboard(Node):
    def start_api_server(self, **_):
        self._webui_url = ""

address, cpus, object_store_bytes = sys.argv[1], *map(int, sys.argv[2:])
is_head = address == "{HEAD}"
gcs = dict(gcs_server_port={GCS_PORT}) if is_head else dict(gcs_address=os.environ["RAY_ADDRESS"])
settings = RayParams(
    node_ip_address=address, num_cpus=cpus, memory=8 << 30, object_store_memory=object_store_bytes,
    include_dashboard=False, min_worker_port=0, max_worker_port=0, dashboard_agent_listen_port=0, **gcs,
)
node = NodeWithoutDashboard(settings, head=is_head, shutdown_at_exit=False, spawn_reaper=False)
print(node.node_id, flush=True)
os._exit(0)  # the node's processes pass to the host's init
"""
DRAIN = """
import os, sys, time
from ray._raylet import GcsClient
from ray.core.generated.autoscaler_pb2 import DRAIN_NODE_REASON_PREEMPTION

deadline_ms = int(1000 * (time.time() + float(sys.argv[2])))
client = GcsClient(address=os.environ["RAY_ADDRESS"])
assert client.drain_node(sys.argv[1], DRAIN_NODE_REASON_PREEMPTION, "preempted", deadline_ms)[0]
"""


class Namespaces:
    """New namespaces, held by a shell. It ends with its input, so they cannot outlive this process."""

    def __init__(self, *options, inside=()):
        command = [*inside, program("unshare"), *options, "bash", "-c", "echo ready; read"]
        self._process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True
        )
        assert self._process.stdout.readline(), f"could not run {shlex.join(command)}"
        shell = psutil.Process(self._process.pid)
        self.pid = (shell.children() or [shell])[0].pid
        kinds = [option for option in options if option in ("--net", "--mount", "--uts", "--pid")]
        self.enter = [program("nsenter"), f"--target={self.pid}", *kinds, "env", f"--chdir={CHECKOUT}"]

    def run(self, *lines):
        subprocess.run([*self.enter, "sh", "-ec", "\n".join(lines)], check=True)

    def close(self):
        with self._process:  # closes the shell's input, and waits
            pass


class Host:
    """The faults that end are context managers."""

    def __init__(self, bridge, number):
        self.name, self.address, self.node_id = f"host{number}", f"{SUBNET}.{number}", None
        self._bridge = bridge
        self._namespaces = Namespaces(
            "--net", "--mount", "--uts", "--pid", "--fork", "--mount-proc", inside=bridge.enter
        )
        self.enter = self._namespaces.enter
        self._pid_namespace = _pid_namespace(self._namespaces.pid)

    def boot(self, cpus, object_store_bytes, env, log):
        self._bridge.run(
            f"ip link add {self.name} type veth peer name eth0 netns {self._namespaces.pid}",
            f"ip link set {self.name} master bridge0 up",
        )
        self._namespaces.run(
            f"hostname {self.name}",
            f"ip address add {self.address}/24 dev eth0",
            "ip link set lo up",
            "ip link set eth0 up",
        )
        command = [
            *self.enter,
            sys.executable,
            "-c",
            START_NODE,
            self.address,
            str(cpus),
            str(object_store_bytes),
        ]
        with log.open("w") as output:
            started = subprocess.run(command, env=env, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
        assert started.returncode == 0, log.read_text()
        self.node_id = log.read_text().split()[-1]

    def limit(self, gbit):
        """In both directions."""
        rule = f"root tbf rate {gbit * 1000:.0f}mbit burst 2mb latency 50ms"
        self._bridge.run(f"tc qdisc replace dev {self.name} {rule}")
        self._namespaces.run(f"tc qdisc replace dev eth0 {rule}")

    def lose_packets(self, percent):
        """Of those that reach this host, at random. Needs nftables."""
        rule = f"type filter hook input priority 0; iif eth0 numgen random mod 100 < {percent} drop;"
        self._namespaces.run(f"{program('nft')} 'table inet loss {{ chain input {{ {rule} }}; }}'")

    def sent_bytes(self):
        lines = Path(f"/proc/{self._namespaces.pid}/net/dev").read_text().splitlines()
        return next(
            int(line.split(":")[1].split()[8]) for line in lines if line.split(":")[0].strip() == "eth0"
        )

    def processes(self, title=""):
        """The living processes whose title begins so, with the pids that they have outside the host."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(OSError, psutil.Error):
                is_here = _pid_namespace(process.pid) == self._pid_namespace and is_alive(process)
                if is_here and " ".join(process.cmdline()).startswith(title):
                    found.append(process)
        return [process for process in found if process.pid != self._namespaces.pid]

    def worker_pids(self):
        """As seen from outside. A run's status has those inside, which two hosts may share."""
        return {process.pid for process in self.processes("ray::TrainWorker")}

    def paused(self):
        """Every process stops. The kernel still takes connections for them."""
        return _paused(self.processes())

    def workers_paused(self):
        return _paused(self.processes("ray::TrainWorker"))

    @contextlib.contextmanager
    def cut_off(self):
        """Packets to and from this host go nowhere, and nobody is told."""
        self._unplug()
        try:
            yield
        finally:
            self._bridge.run(f"ip link set {self.name} master bridge0")

    @contextlib.contextmanager
    def cut_from(self, *others):
        """What this host sends to the others goes nowhere, so no connection between them works."""
        entries = [f"{other.address} dev eth0" for other in others]
        self._namespaces.run(
            *(f"ip neighbour replace {entry} lladdr {NOBODYS_MAC} nud permanent" for entry in entries)
        )
        try:
            yield
        finally:
            if self.is_up:
                self._namespaces.run(*(f"ip neighbour delete {entry}" for entry in entries))

    def vanish(self):
        """As a preempted machine does."""
        self._unplug()
        self.shut_down()

    @property
    def is_up(self):
        return self._pid_namespace is not None

    def shut_down(self):
        """The kernel kills every process of a pid namespace when its first one ends."""
        processes = self.processes()
        self._namespaces.close()
        wait_for(lambda: not any(map(is_alive, processes)), f"the processes of {self.name} to end")
        self._pid_namespace = None  # a later host may be given the same number

    def _unplug(self):
        self._bridge.run(f"ip link set {self.name} nomaster")


class Network:
    """A head without CPUs. Start a job with `command=[*network.head.enter, ...]` and `env=network.env`."""

    def __init__(self, folder, **variables):
        """Ray's logs stay in `folder`. Every host has `variables` in its environment."""
        self._folder, self._hosts = Path(folder), []
        self.env = os.environ | ENVIRONMENT | {"RAY_AUTH_TOKEN": os.urandom(16).hex()} | variables

    def __enter__(self):
        _require_namespaces()
        names = self._folder / "hosts"
        names.write_text("127.0.0.1 localhost\n" + "".join(f"{SUBNET}.{n} host{n}\n" for n in range(1, 254)))
        with contextlib.ExitStack() as self._cleanup:
            self._bridge = self._cleanup.enter_context(contextlib.closing(Namespaces("--net", "--mount")))
            self._bridge.run(
                f"mount --bind {shlex.quote(str(names))} /etc/hosts",
                "if [ -e /etc/resolv.conf ]; then mount --bind /dev/null /etc/resolv.conf; fi",
                f"mount -t tmpfs tmpfs /dev/shm && mkdir {RAY_FOLDER}",
                f"mount --bind {shlex.quote(str(self._folder))} {RAY_FOLDER}",
                # Without an address of its own, a bridge takes another whenever a host comes or goes.
                "ip link add bridge0 address 02:00:00:00:00:01 type bridge",
                f"ip address add {BRIDGE}/24 dev bridge0",
                "ip link set lo up",
                "ip link set bridge0 up",
            )
            self.head = self.add_host(cpus=0)
            self._cleanup = self._cleanup.pop_all()
        return self

    def __exit__(self, *_):
        self._cleanup.close()

    @property
    def hosts(self):
        """Those that are up, without the head, oldest first."""
        return [host for host in self._hosts[1:] if host.is_up]

    def add_host(self, cpus=2, object_store_bytes=300 << 20):
        host = Host(self._bridge, len(self._hosts) + 1)
        self._hosts.append(host)
        self._cleanup.callback(host.shut_down)
        host.boot(cpus, object_store_bytes, self.env, self._folder / f"{host.name}.log")
        return host

    def drain(self, host, seconds):
        """The notice that a cloud gives before it takes a host. The caller ends the host afterwards."""
        command = [*self.head.enter, sys.executable, "-c", DRAIN, host.node_id, str(seconds)]
        subprocess.run(command, env=self.env, check=True)

    def is_declared_dead(self, host):
        log = (self._folder / "ray").glob("session_2*/logs/gcs_server.out")
        return any(
            "Node is dead" in line and host.node_id in line for line in next(log).read_text().split("\n")
        )

    def listen(self, port):
        """A server socket for this process, which every host reaches at BRIDGE."""

        def listen_inside():
            with Path(f"/proc/{self._bridge.pid}/ns/net").open() as namespace:
                assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0
            return socket.create_server((BRIDGE, port))

        with ThreadPoolExecutor(1) as thread:  # only this thread changes its network, and it ends here
            return thread.submit(listen_inside).result()


def _require_namespaces():
    if sys.platform != "linux" or os.geteuid() != 0:
        missing("test hosts need root on Linux")
    probe = [program("unshare"), "--net", "--mount", "--uts", "--pid", "--fork", "--mount-proc"]
    links = f"{program('ip')} link add type bridge && {program('ip')} link add type veth"
    if (tried := subprocess.run([*probe, "sh", "-c", links], capture_output=True, text=True)).returncode:
        missing(f"test hosts need namespaces, a bridge and veth links: {tried.stderr.strip()}")


def _pid_namespace(pid):
    return Path(f"/proc/{pid}/ns/pid").readlink()


@contextlib.contextmanager
def _paused(processes):
    def send(number):
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)

    assert processes, "there is nothing to pause"
    send(signal.SIGSTOP)
    try:
        yield
    finally:
        send(signal.SIGCONT)
