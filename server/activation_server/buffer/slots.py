"""The buffer's memory, which carries out the dealer's moves."""

import contextlib
import functools
from collections.abc import Callable, Iterator

import torch

from activation_client.layout import ELEMENT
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
            return lambda: self._exchange(move, arrived())
        return download(*self._exchange(move, [part.to(self.device) for part in fresh or ()]))

    def _exchange(self, move: Move, fresh: list[torch.Tensor]) -> list[torch.Tensor]:
        from_slots = upload(move.from_slots, self.device)
        leaving = [self._acts.index_select(0, from_slots), self._marks.index_select(0, from_slots)]
        if fresh:
            direct_to, direct_from, to_slots = (
                upload(indices, self.device) for indices in (move.direct_to, move.direct_from, move.to_slots)
            )
            for store, incoming, outgoing in zip((self._acts, self._marks), fresh, leaving, strict=True):
                outgoing.index_copy_(0, direct_to, incoming.index_select(0, direct_from))
                store.index_copy_(0, to_slots, incoming)
        return leaving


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
