"""The wire between two network namespaces, with and without 10 ms of round trip. It needs root and iproute2.

Each namespace has one TUN device, and this process carries the packets between them, late.
"""

import collections
import contextlib
import fcntl
import os
import select
import struct
import subprocess
import sys
import threading
import time
from collections.abc import Iterator

from benchmarks.measure import line, take_turns
from benchmarks.processes import running
from benchmarks.receivers import from_product, from_socket

_SERVER, _TRAINER = "192.0.2.1", "192.0.2.2"  # Set aside for documentation, and here only inside the namespaces.
_TUNSETIFF, _TUN_WITHOUT_HEADER = 0x400454CA, 0x1001
_SOCKET_BUFFERS = "4096 131072 67108864"  # Linux's usual limits would cap any TCP connection on this link.


class Link:
    def __init__(self, ends: list[int]) -> None:
        self.one_way_seconds = 0.0
        self._ends = ends
        self._open = True
        self._thread = threading.Thread(target=self._carry)
        self._thread.start()

    def close(self) -> None:
        self._open = False
        self._thread.join()

    def _carry(self) -> None:
        in_flight: collections.deque[tuple[float, int, bytes]] = collections.deque()
        while self._open:
            wait = max(0.0, in_flight[0][0] - time.perf_counter()) if in_flight else 0.1
            for end in select.select(self._ends, [], [], wait)[0]:
                other = self._ends[end == self._ends[0]]
                in_flight.append((time.perf_counter() + self.one_way_seconds, other, os.read(end, 1 << 16)))
            while in_flight and in_flight[0][0] <= time.perf_counter():
                os.write(*in_flight.popleft()[1:])


@contextlib.contextmanager
def _host(address: str) -> Iterator[tuple[int, tuple[str, ...]]]:
    """The device's descriptor, and what to put before a command to run it there."""
    name = f"act{os.getpid()}-{address[-1]}"
    inside = ("ip", "netns", "exec", name)
    subprocess.run(["ip", "netns", "add", name], check=True)
    try:
        with open("/dev/net/tun", "r+b", buffering=0) as device:
            fcntl.ioctl(device, _TUNSETIFF, struct.pack("16sH", name.encode(), _TUN_WITHOUT_HEADER))
            for command in (
                ["ip", "link", "set", name, "netns", name],
                [*inside, "ip", "address", "add", f"{address}/24", "dev", name],
                [*inside, "ip", "link", "set", name, "mtu", "65000", "txqueuelen", "4000", "up"],
                [
                    *inside,
                    "sysctl",
                    "-q",
                    f"net.ipv4.tcp_rmem={_SOCKET_BUFFERS}",
                    f"net.ipv4.tcp_wmem={_SOCKET_BUFFERS}",
                ],
            ):
                subprocess.run(command, check=True)
            yield device.fileno(), inside
    finally:
        subprocess.run(["ip", "netns", "delete", name], check=True)


def run(rounds: int) -> list[str]:
    with contextlib.ExitStack() as stack:
        (server_end, on_server), (trainer_end, on_trainer) = (
            stack.enter_context(_host(a)) for a in (_SERVER, _TRAINER)
        )
        link = stack.enter_context(contextlib.closing(Link([server_end, trainer_end])))
        servers = {
            kind: stack.enter_context(running("benchmarks.ready_server", kind, _SERVER, prefix=on_server))
            for kind in ("product", "socket")
        }

        def rate(kind: str, milliseconds: int) -> float:
            link.one_way_seconds = milliseconds / 2000
            address = servers["socket" if kind == "socket" else "product"].address
            command = [*on_trainer, sys.executable, "-m", __name__, kind, address]
            return float(subprocess.check_output(command))

        rates = take_turns(
            {
                f"{name}, {milliseconds} ms added": lambda kind=kind, ms=milliseconds: rate(kind, ms)
                for name, kind in (("gRPC", "gRPC"), ("direct", "direct"), ("plain TCP socket", "socket"))
                for milliseconds in (0, 10)
            },
            rounds,
        )
    near, far, _, direct_far, _, socket_far = rates.values()
    return [
        *(line(name, rate, ".2f", "GB/s") for name, rate in rates.items()),
        line("gRPC at 10 ms against gRPC at 0 ms", far / near, ".2f"),
        line("gRPC against the socket, at 10 ms", far / socket_far, ".2f"),
        line("direct against the socket, at 10 ms", direct_far / socket_far, ".2f"),
    ]


if __name__ == "__main__":
    print(from_socket(sys.argv[2]) if sys.argv[1] == "socket" else from_product(sys.argv[2], sys.argv[1]))
