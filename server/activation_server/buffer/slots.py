"""The buffer's memory, which carries out the dealer's moves."""

import contextlib
import functools
from collections.abc import Callable, Iterator

import numpy as np
import torch

from activation_client.core.host_memory import HostMemory
from activation_client.core.layout import BITS, ELEMENT, to_bits
from activation_server.buffer.deal import Move
from activation_server.harvest.scaling import FIT
from activation_server.harvest.transfer import download, upload

SPARE_RUNS = 2
"""How many steps' worth of memory is kept for reuse, once the windows have let go of it."""

Leaving = Callable[[], tuple[np.ndarray, np.ndarray]]
"""Waits for the rows that leave. Returns the values of the fit ones, in host memory of their own, and all the marks."""


class Slots:
    """One shuffle buffer's rows, and their marks. The host copies a row that leaves once, into `memory`."""

    def __init__(self, n_slots: int, width: int, device: torch.device, memory: HostMemory) -> None:
        self.device = device
        self._memory = memory
        self._acts = torch.empty(n_slots, width, dtype=ELEMENT, device=device)
        self._marks = torch.empty(n_slots, dtype=torch.int32, device=device)

    def exchange(self, move: Move, fresh: tuple[torch.Tensor, torch.Tensor] | None) -> Leaving:
        """Takes a forward batch's activations and marks. It only launches kernels, and leaves the rest to its result.

        The results must be called in order, and may be called on another thread.
        """
        if self.device.type == "cpu":
            arrived = download(*fresh) if fresh else list
            return lambda: self._exchange_on_host(move, arrived())
        left = download(*self._exchange_on_device(move, [part.to(self.device) for part in fresh or ()]))
        return lambda: self._keep_fit(*left())

    def _keep_fit(self, acts: torch.Tensor, marks: torch.Tensor) -> tuple[np.ndarray, np.ndarray]:
        """Copies out of pinned memory, which is scarce, and which PyTorch rounds up to a power of two."""
        rows, own_marks = _as_items(acts, marks)
        return self._gather(rows, np.flatnonzero(own_marks == FIT))[0], own_marks

    def _exchange_on_host(self, move: Move, fresh: list[torch.Tensor]) -> tuple[np.ndarray, np.ndarray]:
        """NumPy copies a row at a time, where torch would copy an element at a time."""
        held_rows, held_marks = self._host_arrays
        fresh_rows, fresh_marks = _as_items(*fresh) if fresh else (held_rows[:0], held_marks[:0])
        marks = held_marks.take(move.from_slots)
        marks[move.direct_to] = fresh_marks[move.direct_from]
        is_fit = marks == FIT
        values, rows = self._gather(held_rows, move.from_slots[is_fit])
        direct = is_fit[move.direct_to]
        rows.put(is_fit.cumsum()[move.direct_to[direct]] - 1, fresh_rows.take(move.direct_from[direct]))
        held_rows.put(move.to_slots, fresh_rows)
        held_marks.put(move.to_slots, fresh_marks)
        return values, marks

    def _gather(self, rows: np.ndarray, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A copy of some rows, as BITS [rows, width] and with each row as one item."""
        data = self._memory.allocate(len(indices) * rows.itemsize).numpy() if len(indices) else np.zeros(0, np.uint8)
        rows.take(indices, out=data.view(rows.dtype), mode="clip")  # The default mode would copy them twice.
        return data.view(BITS).reshape(-1, self._acts.shape[1]), data.view(rows.dtype)

    @functools.cached_property
    def _host_arrays(self) -> tuple[np.ndarray, np.ndarray]:
        return _as_items(self._acts, self._marks)

    def _exchange_on_device(self, move: Move, fresh: list[torch.Tensor]) -> list[torch.Tensor]:
        indices = [move.from_slots, move.direct_to, move.direct_from, move.to_slots]
        uploaded = upload(np.concatenate(indices), self.device)
        from_slots, direct_to, direct_from, to_slots = uploaded.split([len(each) for each in indices])
        leaving = [self._acts.index_select(0, from_slots), self._marks.index_select(0, from_slots)]
        if fresh:
            for store, incoming, outgoing in zip((self._acts, self._marks), fresh, leaving, strict=True):
                outgoing.index_copy_(0, direct_to, incoming.index_select(0, direct_from))
                store.index_copy_(0, to_slots, incoming)
        return leaving


def _as_items(acts: torch.Tensor, marks: torch.Tensor) -> tuple[np.ndarray, np.ndarray]:
    """Views in which a row is one item."""
    return to_bits(acts).view(f"V{acts.shape[1] * BITS.itemsize}")[:, 0], marks.numpy()


class BufferPool:
    """The shuffle buffers, of which each pass borrows one.

    The planned buffers are all made at once: a pass that starts hours later must not be the one to find that the GPU
    is full. Any further buffer is in host memory, and lasts only as long as its pass.
    """

    def __init__(self, planned: int, n_slots: int, width: int, device: torch.device) -> None:
        self._make = functools.partial(Slots, n_slots, width, memory=HostMemory(SPARE_RUNS))
        self._spare = [self._make(device) for _ in range(planned)]

    @contextlib.contextmanager
    def lend(self) -> Iterator[Slots]:
        if not self._spare:
            yield self._make(torch.device("cpu"))
            return
        slots = self._spare.pop()
        try:
            yield slots
        finally:
            self._spare.append(slots)
