"""A stream whose rows carry their own numbers, for shapes and timings that tiny models cannot give."""

import gc
import logging
import math
import os
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from activation_client.core.layout import LABELS, RowLayout, to_bits
from activation_server.host_memory import Budget
from activation_server.rpc import methods
from activation_server.rpc.server import serve
from activation_server.rpc.service import Served, StreamService
from activation_server.sharing.harvest_loop import PassLimit
from activation_server.sharing.passes import Policy
from activation_server.stream.interface import Description, Overview, Step, Trace
from activation_server.stream.rows import PositionError, Rows
from activation_server.transport.access import Access

PAGE_ROWS = 10
VOCABULARY = 256_000


def values(rows, sites=(0, 1), d_model=4):
    """bfloat16 [rows, sites, d_model]: finite, and different between neighbours along every axis."""
    bits = (np.asarray(rows)[:, None, None] * 7 + np.asarray(sites)[:, None] * 131) % 0x3000
    return torch.from_numpy(bits.astype(np.int16) + np.arange(0x1000, 0x1000 + d_model, dtype=np.int16)).view(
        torch.bfloat16
    )


def labels_of(rows):
    labels = np.zeros(len(rows), LABELS)
    labels["page"], labels["offset"] = np.divmod(rows, PAGE_ROWS)
    labels["sequence"], labels["token_id"] = rows, VOCABULARY - 1 - rows % VOCABULARY
    labels["source_index"], labels["role"] = rows % 3, rows % 7
    return labels


def numbers(found):
    """The row numbers of some batches, once their values have been checked against them."""
    for batch in found:
        assert torch.equal(batch.acts.bfloat16().cpu(), values(batch.sequence.cpu(), d_model=batch.acts.shape[-1]))
    return [row for batch in found for row in batch.sequence.tolist()]


@dataclass(frozen=True)
class Numbered:
    n_rows: int = 10**9
    estimated_rows: int | None = None
    n_sites: int = 2
    d_model: int = 4
    widths: tuple[int, ...] = ()
    """If given, each site is the first so many of its `d_model` values."""
    batch_size: int = 8
    factor: float = 1.0
    step_rows: int = 20
    step_seconds: float = 0.0
    fill_steps: int = 0
    gate: Path | None = None
    """Until this file exists, the server waits at `gate_at`: "loading", "filling", or hung at a row number."""
    gate_at: int | str = "loading"
    exits_while_loading: bool = False
    counts_pieces: bool = False
    """The status's `dropped` says how many pieces of batches are alive."""

    window_rows: int = 400
    max_passes: int = 2
    min_trainers: int = 1
    stall_timeout: float = 600.0
    spare_bytes: float = math.inf
    port: int = 0
    data_port: int | None = None

    @property
    def description(self):
        layout = RowLayout(self.widths or (self.d_model,) * self.n_sites)
        statistic = np.ones(layout.width, np.float32)
        sites = [(f"model {site}", "hook") for site in range(self.n_sites)]
        factors = [self.factor] * self.n_sites
        return Description(
            sites,
            layout,
            self.batch_size,
            factors,
            statistic,
            statistic,
            {"seed": 49},
            {"data": [{"path": f"source {number}"} for number in range(3)]},
        )

    def check(self, start):
        pass

    def read(self, start):
        origin = start.page * PAGE_ROWS + start.offset
        if origin > self.n_rows:
            raise PositionError(f"There is no page {start.page}.")
        while self._is_shut("filling"):
            time.sleep(0.02)
            yield Step("filling the buffer, 50%", buffer_fill=0.5)
        for _ in range(self.fill_steps):
            time.sleep(self.step_seconds)
            yield Step("filling the buffer")
        for first in range(origin, self.n_rows, self.step_rows):
            while self._is_shut(first):
                time.sleep(0.02)
            time.sleep(self.step_seconds)
            rows = np.arange(first, min(first + self.step_rows, self.n_rows))
            acts = values(rows, range(self.n_sites), self.d_model)
            yield Step(
                "harvesting",
                Rows(0, start.row + first - origin, labels_of(rows), self.flat(acts)),
                len(rows),
                1.0,
            )

    def flat(self, acts):
        return to_bits(
            torch.cat([acts[:, site, :width] for site, width in enumerate(self.description.layout.widths)], 1)
        )

    def validation(self):
        yield from ()

    def trace(self, sequence):
        while self._is_shut("tracing"):
            print("tracing", flush=True)
            time.sleep(0.1)
        if sequence >= self.n_rows:
            raise IndexError(sequence)
        return Trace([sequence], ["row"], "row", "numbered")

    def overview(self):
        return Overview(epochs=1, epoch_rows=self.estimated_rows, outliers=[("\n", 1, 2)])

    def dropped(self):
        if self.counts_pieces:
            return {"pieces": sum(type(thing) is Rows and thing.labels.base is not None for thing in gc.get_objects())}
        return {"outlier rows": 3}

    def open(self, report):
        report("loading the weights")
        while self._is_shut("loading"):
            time.sleep(0.02)
        if self.exits_while_loading:
            sys.exit("a library gave up")
        window_bytes = self.window_rows * (self.description.layout.row_bytes + LABELS.itemsize)
        policy = Policy(window_bytes, self.min_trainers, self.stall_timeout, 2 * self.window_rows)
        return Served(self, policy, PassLimit(self.max_passes, self.max_passes), Budget({}, self.spare_bytes))

    def _is_shut(self, place):
        return self.gate is not None and self.gate_at == place and not self.gate.exists()


def serve_numbered(stream):
    logging.basicConfig(level=logging.INFO)
    # Beside transformers' millions of objects a full collection is rare, so nothing large may depend on one.
    gc.freeze()
    gc.disable()
    serve(StreamService(stream.open), Access(port=stream.port, data_port=stream.data_port))
    os._exit(0)


def serve_impatiently(stream):
    methods.SUBSCRIBE_SECONDS = 0.2
    serve_numbered(stream)
