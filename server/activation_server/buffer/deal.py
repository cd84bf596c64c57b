"""The shuffle's index arithmetic. It knows nothing of models, tensors or threads.

The kept rows of sequence u are permuted, and row i of n is dealt onto page `u + i * width // n`. Page p is complete
once sequence p is in: it leaves, permuted, and its slots are reused. The first pages and the last would be thin, and
so badly mixed. They are folded together, first with last, at each end.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from activation_client.layout import LABELS
from activation_server.randomness import derive_key, draw
from activation_server.tokens.sequences import TokenSequence

_FREE = np.iinfo(np.int64).max
SPARE_SLOT = 0
"""Takes the writes that nobody will read, so that one scatter can cover a whole forward batch."""


@dataclass(frozen=True)
class Geometry:
    capacity: int
    rows_per_sequence: int

    @property
    def width(self) -> int:
        """How many pages a sequence is dealt over."""
        return max(1, 2 * self.capacity // self.rows_per_sequence - 1)

    @property
    def slots(self) -> int:
        """The most rows that ever wait for a later page, and the spare. Never more than `capacity`."""
        return 1 + (self.width * self.rows_per_sequence // 2 if self.width > 1 else 0)

    def first_sequence(self, page: int) -> int:
        """The earliest sequence with a row on this page or a later one."""
        return max(0, page - self.width + 1)

    def first_complete_at(self, page: int) -> int:
        """How many sequences must be in before this page, or the first after it that has rows, can leave."""
        return max(page, self.width // 2) + 1

    def tail(self, n_sequences: int) -> tuple[int, int]:
        """The first and last pages that are left after the last sequence, before they are paired."""
        return max(n_sequences, self.width // 2), n_sequences + self.width - 2

    def last_page(self, n_sequences: int) -> int:
        return sum(self.tail(n_sequences)) // 2


@dataclass(frozen=True)
class Move:
    """One step of the buffer: first the rows that leave are read, then the forward batch is written.

    Rows of the forward batch are numbered `sequence * padded length + position`.
    """

    labels: np.ndarray
    """LABELS [leaving], in stream order."""
    from_slots: np.ndarray
    """[leaving]. `SPARE_SLOT` for rows that come straight from the forward batch."""
    direct_to: np.ndarray
    """Which of the leaving rows those are,"""
    direct_from: np.ndarray
    """and where they are in the forward batch."""
    to_slots: np.ndarray
    """For every row of the forward batch. `SPARE_SLOT` for those that do not stay."""


class Dealer:
    """Deals one epoch, leaving out the pages before `first_page`."""

    def __init__(self, geometry: Geometry, seed: int, epoch: int, first_page: int) -> None:
        self._geometry = geometry
        self._first_page = first_page
        self._deal_key = derive_key(seed, "deal", epoch)
        self._page_key = derive_key(seed, "page", epoch)
        self._labels = np.zeros(geometry.slots, LABELS)
        self._pages = self._labels["page"]  # A view.
        self._pages[:] = _FREE
        # A stack, of which `_n_free` are live.
        self._free = np.arange(geometry.slots - 1, SPARE_SLOT, -1, dtype=np.int32)
        self._n_free = len(self._free)

    def deal(self, first: int, ids: np.ndarray, sequences: list[TokenSequence], padded_length: int) -> Move:
        """Takes the epoch's sequences from number `first` on. The pages that they complete leave."""
        fresh = np.concatenate([self._label(first + k, ids[k], sequence) for k, sequence in enumerate(sequences)])
        counts = [np.count_nonzero(sequence.keep) for sequence in sequences]
        source = np.repeat(np.arange(len(sequences)) * padded_length, counts) + fresh["position"]
        stop = first + len(sequences)
        stays = fresh["page"] >= max(stop, self._first_page)
        direct = ~stays & (fresh["page"] >= self._first_page)

        to_slots = np.full(len(sequences) * padded_length, SPARE_SLOT)
        move = self._release(stop, fresh[direct], source[direct], to_slots)
        n_staying = np.count_nonzero(stays)
        assert n_staying <= self._n_free, "Geometry.slots is too small"
        self._n_free -= int(n_staying)
        slots = self._free[self._n_free : self._n_free + n_staying]
        to_slots[source[stays]] = slots
        self._labels[slots] = fresh[stays]
        return move

    def drain(self, n_sequences: int, pages_at_once: int) -> Iterator[Move]:
        """After the last sequence: the remaining pages in pairs, first with last."""
        low, high = self._geometry.tail(n_sequences)
        held = np.flatnonzero(self._pages != _FREE)
        pages = np.minimum(self._pages[held], low + high - self._pages[held])
        self._pages[held] = np.where(pages < self._first_page, _FREE, pages)
        nothing = np.zeros(0, np.int64)
        while (page := self._pages.min()) != _FREE:
            yield self._release(page + pages_at_once, np.zeros(0, LABELS), nothing, nothing)

    def _label(self, number: int, id: int, sequence: TokenSequence) -> np.ndarray:
        positions = np.flatnonzero(sequence.keep)
        positions = positions[np.argsort(_row_draws(self._deal_key, np.array([id]), positions))]
        width, n = self._geometry.width, len(positions)
        pages = number + np.arange(n) * width // max(n, 1)
        labels = np.zeros(n, LABELS)
        labels["page"] = np.maximum(pages, width - 1 - pages)
        labels["token_id"], labels["sequence"], labels["position"] = sequence.ids[positions], id, positions
        return labels

    def _release(self, stop_page: int, direct: np.ndarray, direct_from: np.ndarray, to_slots: np.ndarray) -> Move:
        slots = np.flatnonzero(self._pages < stop_page)
        labels = np.concatenate([self._labels[slots], direct])
        self._pages[slots] = _FREE
        self._free[self._n_free : self._n_free + len(slots)] = slots
        self._n_free += len(slots)

        order = np.lexsort((_row_draws(self._page_key, labels["sequence"], labels["position"]), labels["page"]))
        labels = labels[order]
        labels["offset"] = np.arange(len(labels)) - np.searchsorted(labels["page"], labels["page"])
        from_slots = np.concatenate([slots, np.full(len(direct), SPARE_SLOT)])[order]
        direct_to = np.flatnonzero(order >= len(slots))
        return Move(labels, from_slots, direct_to, direct_from[order[direct_to] - len(slots)], to_slots)


def _row_draws(key: int, sequences: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """A random number for each row, which depends on nothing but the row."""
    return draw(draw(key, sequences), positions)
