"""Eight trainers behind a relay, over a link that carries 1.5 streams. It needs Linux, user namespaces and iproute2.

The server and the trainers each have a network namespace, and one veth pair joins the two. The server's harvest is a
clock, slow enough that two cores can also run the link, the relay and the eight trainers.
"""

import contextlib
import dataclasses
import itertools
import multiprocessing
import os
import subprocess
import sys
import time
from collections.abc import Generator, Iterator
from functools import partial
from multiprocessing.synchronize import Barrier

import numpy as np
import torch

from activation_client import BufferClient
from activation_client.core.layout import BITS, LABELS
from activation_client.core.state import State
from activation_client.v1 import activations_pb2 as pb
from activation_server.rpc.messages import identity_of
from activation_server.rpc.server import serve
from activation_server.rpc.service import Served, StreamService
from activation_server.sharing.harvest_loop import PassLimit
from activation_server.sharing.passes import Policy
from activation_server.stream.interface import Step
from activation_server.stream.rows import Position, Rows
from activation_server.transport.access import Access
from benchmarks.isolation import is_isolated, isolated
from benchmarks.measure import line, take_turns, verdict
from benchmarks.processes import running
from benchmarks.ready_server import ReadyStream

_SERVER, _TRAINERS = "192.0.2.1", "192.0.2.2"  # Set aside for documentation, and here only inside the namespaces.
_ROWS_PER_SECOND = 5000
_BATCH_ROWS = 256
_ROW_BYTES = ReadyStream.description.layout.row_bytes
_LINK_BYTES_PER_SECOND = 1.5 * _ROWS_PER_SECOND * _ROW_BYTES
_SECONDS = 2.0
_WARM_BATCHES = 2
_PAGES_APART = 10_000  # Each turn starts this far from the last, so that no window has its rows.


class PacedStream(ReadyStream):
    """A page is one batch, and all passes share one clock."""

    description = dataclasses.replace(ReadyStream.description, batch_size=_BATCH_ROWS)
    _due = 0.0

    def read(self, start: Position) -> Generator[Step, None, None]:
        values = np.random.default_rng(0).integers(0, 0x4000, (_BATCH_ROWS, self.description.layout.width), BITS)
        seconds = _BATCH_ROWS / _ROWS_PER_SECOND
        for page in itertools.count(start.row // _BATCH_ROWS):
            self._due = max(self._due + seconds, time.monotonic())
            time.sleep(max(0.0, self._due - time.monotonic()))
            labels = np.zeros(_BATCH_ROWS, LABELS)
            labels["page"], labels["offset"] = page, np.arange(_BATCH_ROWS)
            yield Step("harvesting", Rows(0, page * _BATCH_ROWS, labels, values), _BATCH_ROWS)


@contextlib.contextmanager
def _server_host() -> Iterator[tuple[str, ...]]:
    """What to put before a command to run it at the link's far end."""
    with subprocess.Popen(
        ["unshare", "--net", "sh", "-c", "echo; exec cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as holder:
        assert holder.stdout and holder.stdout.readline(), "no namespace could be made"
        there = ("nsenter", "--net", "--target", str(holder.pid))
        for prefix, command in (
            ((), f"ip link add name near type veth peer name far netns {holder.pid}"),
            ((), f"ip address add {_TRAINERS}/24 dev near"),
            ((), "ip link set dev near up"),
            (there, f"ip address add {_SERVER}/24 dev far"),
            (there, "ip link set dev far up"),
            (there, f"tc qdisc add dev far root tbf rate {_LINK_BYTES_PER_SECOND:.0f}bps burst 256k latency 50ms"),
        ):
            subprocess.run([*prefix, *command.split()], check=True)
        yield there


def _train(address: str, page: int, together: Barrier, rates: "multiprocessing.Queue[float]") -> None:
    start = pb.Position(page=page, row=page * _BATCH_ROWS)
    with BufferClient(address, dtype=torch.bfloat16, device="cpu", timeout=30) as client:
        client.load_state_dict(State("train", start, identity_of(PacedStream.description)).to_dict())
        together.wait(30)
        for _ in range(_WARM_BATCHES):
            client.next()
        rows, began = 0, time.perf_counter()
        while (seconds := time.perf_counter() - began) < _SECONDS:
            rows += len(client.next())
    rates.put(rows / seconds)


def _rows_per_second(address: str, trainers: int, pages: Iterator[int]) -> float:
    """Of all together. They are forked, which is safe because this process never uses gRPC."""
    context = multiprocessing.get_context("fork")
    rates = context.Queue()
    arguments = (address, next(pages), context.Barrier(trainers), rates)
    processes = [context.Process(target=_train, args=arguments, daemon=True) for _ in range(trainers)]
    for process in processes:
        process.start()
    total = sum(rates.get(timeout=60) for _ in processes)
    for process in processes:
        process.join()
    return total


def run(rounds: int) -> list[str]:
    if not is_isolated():
        program = f"from {__name__} import run; print(*run({rounds}), sep='\\n')"
        path = os.pathsep.join([os.environ["PATH"], "/usr/sbin", "/sbin"])  # For ip and tc.
        command = isolated([sys.executable, "-c", program])
        return subprocess.check_output(command, text=True, env=os.environ | {"PATH": path}).splitlines()
    pages = itertools.count(_PAGES_APART, _PAGES_APART)
    with (
        _server_host() as there,
        running(__name__, prefix=there) as server,
        running("activation_server", "relay", server.address, "--port", 0, "--window-bytes", "128MiB") as relay,
    ):
        contestants = {
            "one trainer, with no relay": partial(_rows_per_second, server.address, 1, pages),
            "eight trainers in all, with no relay": partial(_rows_per_second, server.address, 8, pages),
            "eight trainers in all, behind a relay": partial(_rows_per_second, relay.address, 8, pages),
        }
        rates = take_turns(contestants, rounds)
    one, direct, relayed = rates.values()
    return [
        f"The stream is {_ROWS_PER_SECOND:,} rows/s, and the link carries {_LINK_BYTES_PER_SECOND / 1e6:.0f} MB/s.",
        *(line(name, rate, ",.0f", "rows/s") for name, rate in rates.items()),
        line("eight with no relay against one", direct / one, ".2f"),
        verdict("eight behind a relay against one", relayed / one, at_least=6.5),
    ]


if __name__ == "__main__":
    policy = Policy(16 * _BATCH_ROWS * _ROW_BYTES, min_trainers=1, stall_timeout=30, reach_rows=0)
    serve(
        StreamService(lambda report: Served(PacedStream(), policy, PassLimit(8, 8))),
        Access(_SERVER, 0, allows_no_token=True),
    )
