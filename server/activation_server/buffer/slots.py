"""The buffer's memory, which carries out the dealer's moves."""

import contextlib
import functools
from collections.abc import Callable, Iterator

import numpy as np
import torch

from activation_client.core.layout import BITS, ELEMENT, from_bits, to_bits
from activation_server.buffer.deal import Move
from activation_server.harvest.transfer import download, upload


class Slots:
    def __init__(self, n_slots: int, width: int, device: torch.device) -> None:
        self.device = device
        self._acts = torch.empty(n_slots, width, dtype=ELEMENT, device=device)
        self._marks = torch.empty(n_slots, dtype=torch.int32, device=device)

    def exchange(self, move: Move, fresh: tuple[torch.Tensor, torch.Tensor] | None) -> Callable[[], list[torch.Tensor]]:
        """Takes a forward batch's activations and marks. The result gives those that leave, on the host.

        Nothing waits for a GPU until the result is called. Results must be called in order.
        """
        if self.device.type == "cpu":
            arrived = download(*fresh) if fresh else list
            return lambda: self._exchange_on_host(move, arrived())
        return download(*self._exchange_on_device(move, [part.to(self.device) for part in fresh or ()]))

    def _exchange_on_host(self, move: Move, fresh: list[torch.Tensor]) -> list[torch.Tensor]:
        """NumPy copies a row at a time, where torch would copy an element at a time."""
        stores = self._host_arrays
        acts, marks = leaving = [store.take(move.from_slots) for store in stores]
        if fresh:
            for store, incoming, outgoing in zip(stores, _as_items(*fresh), leaving, strict=True):
                outgoing.put(move.direct_to, incoming.take(move.direct_from))
                store.put(move.to_slots, incoming)
        return [from_bits(acts.view(BITS).reshape(-1, self._acts.shape[1])), torch.from_numpy(marks)]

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
    """Lends a buffer to each pass.

    The planned buffers are all made at once: a pass that starts hours later must not be the one to find that the GPU
    is full. Any further buffer is in host memory, and lasts only as long as its pass.
    """

    def __init__(self, planned: int, n_slots: int, width: int, device: torch.device) -> None:
        self._make = functools.partial(Slots, n_slots, width)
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
