"""The shuffle buffer's memory, at the Gemma config's proportions and a quarter of its size."""

import gc

import numpy as np
import psutil
import torch

from activation_client.core.host_memory import HostMemory
from activation_server.buffer.deal import Dealer, Geometry
from activation_server.buffer.slots import Slots
from activation_server.tokens.packing import Group
from activation_server.tokens.sequences import TokenSequence
from benchmarks.measure import Samples, verdict

CAPACITY, SEQ_LEN, AT_ONCE, SITES, D_MODEL = 32 * 4096, 1024, 4, 2, 2304


def run(rounds: int) -> list[str]:
    """The growth of resident memory, taken at each step while the rows that leave are still held."""
    geometry, row_bytes = Geometry(CAPACITY, SEQ_LEN - 1), SITES * D_MODEL * 2
    sequence = TokenSequence(np.zeros(SEQ_LEN, np.int32), np.arange(SEQ_LEN) > 0, "")
    fresh = torch.ones(AT_ONCE * SEQ_LEN, SITES * D_MODEL).bfloat16(), torch.zeros(AT_ONCE * SEQ_LEN, dtype=torch.int32)

    def peak_bytes(geometry: Geometry) -> int:
        gc.collect()
        before = peak = psutil.Process().memory_info().rss
        dealer, slots = (
            Dealer(geometry, 0, 0, 0),
            Slots(geometry.slots, SITES * D_MODEL, torch.device("cpu"), HostMemory(0)),
        )
        for first in range(0, 3 * geometry.span, AT_ONCE):
            groups = [Group([first + number], [sequence]) for number in range(AT_ONCE)]
            leaving = slots.exchange(dealer.deal(first, groups, SEQ_LEN, AT_ONCE)[0], fresh)()
            peak = max(peak, psutil.Process().memory_info().rss)
            del leaving
        return peak - before

    peak_bytes(Geometry(CAPACITY // 8, SEQ_LEN - 1))  # Pages in the code, and starts the threads.
    nominal = CAPACITY * row_bytes
    peaks = Samples([peak_bytes(geometry) / nominal for _ in range(rounds)])
    return [verdict("peak memory over nominal size", peaks, at_most=1 + AT_ONCE * SEQ_LEN / CAPACITY, spec=".4f")]
