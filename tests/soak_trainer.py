"""One trainer of the soak, which runs in a process of its own and leaves a record of all that it was given."""

import json
import math
import os
import random
import signal
import threading
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from activation_client import BufferClient
from activation_client.stream import call, carriers

STALL_TIMEOUT = 1.0
CARRIERS = [{"shared_memory": False}, {}, {"shared_memory": False, "direct": False}]
"""Options for the direct socket, the ring and gRPC."""
_LAST_BATCHES = 20  # More than a client prefetches, so that the server has to serve each trainer again at the end.


def digests(batch):
    """uint64 [rows]: each row's values and labels, mixed."""
    columns = [
        batch.acts.view(torch.int16).flatten(1),
        torch.stack([batch.token_ids, batch.sequence, batch.position], 1),
    ]
    words = torch.cat([column.long() for column in columns], 1).numpy().view(np.uint64)
    return words @ (np.random.default_rng(0).integers(0, 2**63, words.shape[1], np.uint64) * 2 + 1)


def evaluate(client):
    result = client.evaluate(lambda acts: acts / 2, 4, batch_size=2)
    return torch.cat([result.loss, result.spliced_loss]).tolist()


def break_out_of_sequences(client):
    for batch in client.sequences(64, batch_size=2):
        return batch.token_ids.flatten().tolist()


def die_in_an_evaluation(client):
    def reconstruct(acts):
        threading.Timer(random.uniform(0, 0.1), _die).start()
        return acts

    while True:
        client.evaluate(reconstruct, 64, split="train", batch_size=32)


def die_in_sequences(client):
    for _ in client.sequences(64, batch_size=8):
        _die()


def _die():
    os.kill(os.getpid(), signal.SIGKILL)


QUERIES = {"evaluate": evaluate, "break out of sequences()": break_out_of_sequences}
DEATHS = {"die in an evaluation": die_in_an_evaluation, "die in sequences()": die_in_sequences}


@dataclass(frozen=True)
class Trainer:
    """Reads the stream at a steady pace, saves checkpoints, and carries out the orders that appear in its folder."""

    folder: Path
    address: str
    batch_size: int
    rows_per_second: float
    carrier: int
    proxy_port: int | None
    """Where to reach the data port, if not directly."""

    def run(self):
        """Each life appends to two files: its rows' digests, and a line that says from which row they are."""
        self._use_the_proxy()
        options = {"name": self.folder.name, "batch_size": self.batch_size, **CARRIERS[self.carrier]}
        client = BufferClient(self.address, dtype=torch.bfloat16, device="cpu", timeout=20, **options)
        checkpoint, row, last_batches = self.folder / "checkpoint.json", 0, 0
        if checkpoint.exists():
            row, state = json.loads(checkpoint.read_text())
            client.load_state_dict(state)
        with open(self.folder / "rows", "ab", buffering=0) as record:
            record.truncate(8 * self.rows_read())  # The last life may have died within a write.
            self._append("lives", [self.rows_read(), row])
            while last_batches < _LAST_BATCHES:
                last_batches += (self.folder.parent / "over").exists()
                self._follow_orders(client)
                record.write(digests(client.next_batch()).tobytes())
                row += self.batch_size
                if row // self.batch_size % 5 == 0:
                    checkpoint.with_suffix(".new").write_text(json.dumps([row, client.state_dict()]))
                    checkpoint.with_suffix(".new").replace(checkpoint)
                time.sleep(0 if last_batches else self.batch_size / self.rows_per_second)

    def create_files(self):
        (self.folder / "orders").mkdir(parents=True)
        for name in ("rows", "lives", "answers"):
            (self.folder / name).touch()

    def order(self, query):
        (self.folder / "orders" / f"{time.monotonic_ns()} {query}").touch()

    def rows_read(self):
        return (self.folder / "rows").stat().st_size // 8

    def lives(self):
        """For each life, the row at which it began and the digests of its rows."""
        starts, rows = zip(*self.lines("lives"), strict=True)
        return list(zip(rows, np.split(np.fromfile(self.folder / "rows", np.uint64), starts[1:]), strict=True))

    def lines(self, name):
        return [json.loads(line) for line in (self.folder / name).read_text().splitlines()]

    def _append(self, name, value):
        with open(self.folder / name, "ab", buffering=0) as file:
            file.write(json.dumps(value).encode() + b"\n")

    def _follow_orders(self, client):
        for order in sorted((self.folder / "orders").iterdir()):
            if (query := order.name.partition(" ")[2]) in DEATHS:
                order.unlink()
                DEATHS[query](client)
            self._append("answers", [query, QUERIES[query](client)])
            order.unlink()

    def _use_the_proxy(self):
        """It never falls back to gRPC, which would leave the later faults no socket to hit."""
        attach = carriers.attach_direct

        def attach_through_the_proxy(offer, host):
            offer.port = self.proxy_port or offer.port
            if not (direct := attach(offer, host)):
                raise call.Disconnected("a fault hit the direct socket while it connected")
            return direct

        carriers.attach_direct, carriers.STALL_SECONDS = attach_through_the_proxy, 2 * STALL_TIMEOUT
        call._MOST_FAILED_SOCKETS = math.inf
