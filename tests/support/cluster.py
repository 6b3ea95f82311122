"""A real multi-node Ray cluster on this machine, and the things that go wrong with one."""

import contextlib
import os
import signal
import time

import psutil


class LocalCluster:
    """A head without CPUs, and nodes with room for one worker each."""

    def __init__(self, nodes=0, dashboard_port=None, head=None, **node_options):
        from ray.cluster_utils import Cluster

        self._options = {"num_cpus": 1, **node_options}
        dashboard = {"include_dashboard": bool(dashboard_port), "dashboard_port": dashboard_port}
        head = {"num_cpus": 0, **dashboard, **(head or {})}
        self._cluster = Cluster(initialize_head=True, head_node_args=head)
        self.head_id = self._cluster.head_node.node_id
        self.nodes, self._frozen = {}, set()
        with contextlib.ExitStack() as on_failure:  # a head that lived on would hold the next one's ports
            on_failure.push(self)
            self.resize(nodes)
            on_failure.pop_all()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for node_id in list(self.nodes):
            self.kill_node(node_id)
        processes = _family(self._cluster.head_node)
        self._cluster.shutdown()
        _send(processes, signal.SIGKILL)

    @property
    def env(self):
        """For a process that should use this cluster."""
        return {**os.environ, "RAY_ADDRESS": self._cluster.address}

    def add_node(self, **options):
        node = self._cluster.add_node(**self._options | options)
        self.nodes[node.node_id] = node
        return node.node_id

    def resize(self, count):
        self.kill_node(*self._frozen & self.nodes.keys())  # that a failed test has left behind
        while len(self.nodes) > count:
            self.kill_node(next(iter(self.nodes)))
        while len(self.nodes) < count:
            self.add_node()

    def kill_node(self, *node_ids):
        """Every process at once, with no notice."""
        nodes = [self.nodes.pop(node_id) for node_id in node_ids]
        _send([process for node in nodes for process in _family(node)], signal.SIGKILL)
        for node in nodes:
            self._cluster.remove_node(node, allow_graceful=False)

    def freeze_node(self, node_id):
        self._frozen.add(node_id)
        _send(_family(self.nodes[node_id]), signal.SIGSTOP)

    def drain_node(self, node_id, seconds=30):
        """The notice that a cloud gives before it takes a node. The caller kills it afterwards."""
        from ray._raylet import GcsClient
        from ray.core.generated.autoscaler_pb2 import DRAIN_NODE_REASON_PREEMPTION

        deadline_ms = int(1000 * (time.time() + seconds))
        client = GcsClient(address=self._cluster.address)
        accepted, reason = client.drain_node(node_id, DRAIN_NODE_REASON_PREEMPTION, "preempted", deadline_ms)
        assert accepted, reason

    def processes(self, title, node_id=None):
        """The living processes whose title begins so, such as ray::TrainWorker."""
        found = []
        for node in [self.nodes[node_id]] if node_id else self._cluster.list_all_nodes():
            for process in _family(node):
                with contextlib.suppress(psutil.Error):
                    if " ".join(process.cmdline()).startswith(title):
                        found.append(process)
        return found


def _family(node):
    processes = []
    for started in node.all_processes.values():
        for info in started:
            with contextlib.suppress(psutil.Error):
                parent = psutil.Process(info.process.pid)
                processes += [parent, *parent.children(recursive=True)]
    return processes


def _send(processes, number):
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.send_signal(number)
