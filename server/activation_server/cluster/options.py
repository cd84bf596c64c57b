"""How shards are run and reached. None of it changes the stream."""

import argparse
import ipaddress
import re
import socket
from dataclasses import dataclass, replace

from activation_server.errors import InputError
from activation_server.transport.access import Access


@dataclass(frozen=True)
class ClusterOptions:
    """The flags that go with `--shards`."""

    ray_address: str | None = None
    shard_cpus: int | None = None
    shard_port: int | None = None
    advertise: str | None = None

    def check(self, shards: int) -> None:
        if self.ray_address is not None and (self.ray_address in ("", "local") or "://" in self.ray_address):
            raise InputError(
                f"--ray-address is {self.ray_address!r}. Run this command on one of the cluster's nodes, and give "
                "'auto' or the head's HOST:PORT."
            )
        if self.shard_port and self.shard_port + shards > 65536:
            raise InputError(f"--shard-port {self.shard_port} leaves no room for {shards} ports.")
        try:
            example = (self.advertise or ":1").format(ip="a", hostname="a", port=1, shard=0)
        except (AttributeError, LookupError, ValueError):
            example = ""
        if not re.fullmatch(r"[^\s/]*:\d+", example):
            raise InputError(
                f"--advertise is {self.advertise!r}. It must come out as HOST:PORT, and may use {{ip}}, {{hostname}}, "
                "{port} and {shard}, as in '{hostname}.example.org:{port}'."
            )

    def access_of(self, shard: int, front: Access, other_node: str | None) -> Access:
        """`other_node` is the shard's IP address, unless it is on the front's host."""
        host = front.host
        if other_node and host not in ("0.0.0.0", "::"):
            if front.is_loopback and not front.is_private and not ipaddress.ip_address(other_node).is_loopback:
                raise InputError(
                    f"Ray placed it on {other_node}, but --host {host} keeps the service to one machine. "
                    "Give --host 0.0.0.0, and set ACTIVATION_TOKEN."
                )
            host = other_node
        port, data_port = self.shard_port + shard if self.shard_port else 0, front.data_port and front.data_port + shard
        published_on = None if other_node else front.published_on
        return replace(front, host=host, port=port, metrics_port=None, data_port=data_port, published_on=published_on)

    def address_of(self, shard: int, port: int, node: str, is_with_front: bool) -> str:
        """On the front's host it has no host of its own: whichever name led to the front leads to it too."""
        template = self.advertise or (":{port}" if is_with_front else "{ip}:{port}")
        ip = f"[{node}]" if ":" in node else node
        return template.format(ip=ip, hostname=socket.gethostname(), port=port, shard=shard)


def cluster_options(arguments: argparse.Namespace, shards: int) -> ClusterOptions:
    """Refuses a flag that would have no effect."""
    options = ClusterOptions(**{key: getattr(arguments, key) for key in vars(ClusterOptions())})
    if shards == 1 and (given := [key for key, value in vars(options).items() if value is not None]):
        flag = "--" + given[0].replace("_", "-")
        raise InputError(f"{flag} goes with --shards 2 or more. One shard runs in this process, without Ray.")
    options.check(shards)
    return options
