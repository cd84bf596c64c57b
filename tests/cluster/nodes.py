"""A real Ray cluster on loopback, whose nodes each have an address and one CPU."""

import contextlib

import psutil


class Cluster:
    def __init__(self):
        from ray import cluster_utils

        self._ray, self._nodes = cluster_utils.Cluster(), {}
        self.environment = {"RAY_AUTH_MODE": "token"}

    @property
    def address(self):
        return self._ray.address

    def add(self, ip):
        self._nodes[ip] = self._ray.add_node(node_ip_address=ip, num_cpus=1, include_dashboard=False)

    def kill(self, ip):
        """As if its machine were lost."""
        self._ray.remove_node(self._nodes.pop(ip), allow_graceful=False)

    def close(self):
        self._ray.shutdown()


def descendants(pid=None):
    return psutil.Process(pid).children(recursive=True)


def listener(address):
    """The shard that listens there. The network namespace holds only the tests' own processes."""
    port = int(address.rpartition(":")[2])
    [pid] = {each.pid for each in psutil.net_connections() if each.status == "LISTEN" and each.laddr.port == port}
    return psutil.Process(pid)


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def kill_all(processes):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
