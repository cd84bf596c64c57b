"""Servers of ready `[4096, 2, 2304]` batches: `python -m benchmarks.ready_server KIND [HOST]`.

`product` is the real server, with the harvest replaced by rows that fit its window. `socket` is what it is
compared with.
"""

import contextlib
import socket
import sys
from collections.abc import Generator
from pathlib import Path

import numpy as np
import torch

from activation_client.core.layout import LABELS, RowLayout, to_bits
from activation_server.recording.destination import Destination
from activation_server.recording.recorder import record
from activation_server.recording.writer import Writer
from activation_server.rpc.server import serve
from activation_server.rpc.service import Served, StreamService
from activation_server.sharing.harvest_loop import PassLimit
from activation_server.sharing.passes import Policy
from activation_server.stream.interface import Description, Overview, Step, Trace
from activation_server.stream.rows import Position, Rows
from activation_server.transport.access import Access

SHAPE = (4096, 2, 2304)
BATCH_BYTES = 2 * int(np.prod(SHAPE))
N_BATCHES = 32
_STEP_ROWS = 4 * 1023  # As the harvest gives them, so that batches do not line up with the window's runs.


class ReadyStream:
    description = Description(
        sites=[("a", "hook"), ("b", "hook")],
        layout=RowLayout((SHAPE[2],) * SHAPE[1]),
        batch_size=SHAPE[0],
        factors=[1.0, 1.0],
        mean=np.zeros(SHAPE[1] * SHAPE[2], np.float32),
        std=np.ones(SHAPE[1] * SHAPE[2], np.float32),
        fingerprint={"rows": "random"},
        config={},
    )

    def check(self, start: Position) -> None:
        pass

    def read(self, start: Position) -> Generator[Step, None, None]:
        assert not start.row, "the window holds everything, so there is only the first pass"
        acts = to_bits(torch.randn(_STEP_ROWS, SHAPE[1] * SHAPE[2]).bfloat16())
        for page in range(N_BATCHES + 1):
            labels = np.zeros(_STEP_ROWS, LABELS)
            labels["page"], labels["offset"] = page, np.arange(_STEP_ROWS)
            yield Step("making rows", Rows(0, page * _STEP_ROWS, labels, acts.copy()))

    def validation(self) -> Generator[Rows, None, None]:
        yield from ()

    def trace(self, sequence: int) -> Trace:
        raise IndexError(sequence)

    def overview(self) -> Overview:
        return Overview(epochs=None)

    def dropped(self) -> dict[str, int]:
        return {}


def write_recording(folder: Path) -> None:
    stream = ReadyStream()
    with contextlib.closing(Destination(str(folder))) as destination:
        writer = Writer(destination, destination.claim(), stream, None)
        with contextlib.closing(writer):
            record(stream, writer, None)


def serve_product(host: str) -> None:
    policy = Policy(4 * N_BATCHES * BATCH_BYTES, min_trainers=1, stall_timeout=30, reach_rows=0)
    serve(
        StreamService(lambda report: Served(ReadyStream(), policy, PassLimit(1, 1))),
        Access(host, 0, data_port=0, allows_no_token=True),
    )


def serve_socket(host: str) -> None:
    """Sends as many different batches as the first byte says."""
    batches = [np.random.default_rng(0).bytes(BATCH_BYTES // 64) * 64 for _ in range(N_BATCHES)]
    with socket.create_server((host, 0)) as listener:
        print(f"listening on {host}:{listener.getsockname()[1]}", flush=True)
        while True:
            with listener.accept()[0] as link:
                for batch in batches[: link.recv(1)[0]]:
                    link.sendall(batch)


if __name__ == "__main__":
    {"product": serve_product, "socket": serve_socket}[sys.argv[1]](sys.argv[2] if len(sys.argv) > 2 else "127.0.0.1")
