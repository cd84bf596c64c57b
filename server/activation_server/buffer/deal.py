"""The shuffle's index arithmetic. It knows nothing of models, tensors or threads.

The kept rows of group u are permuted, and row i of n is dealt onto page `u + i * width // n`. Page p is complete
once group p is in: it leaves, permuted, and its slots are reused. The first pages and the last would be thin, and
so badly mixed. They are folded together, first with last, at each end.

A group is one sequence, or several with `packing`.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from activation_client.layout import LABELS
from activation_server.randomness import derive_key, draw
from activation_server.tokens.packing import Group

_FREE = np.iinfo(np.int64).max
SPARE_SLOT = 0
"""Takes the writes that nobody will read, so that one scatter can cover a whole forward batch."""


@dataclass(frozen=True)
class Geometry:
    capacity: int
    rows_per_sequence: int

    @property
    def width(self) -> int:
        """How many pages a group is dealt over."""
        return max(1, 2 * self.capacity // self.rows_per_sequence - 1)

    @property
    def slots(self) -> int:
        """The most rows that ever wait for a later page, and the spare. Never more than `capacity`."""
        return 1 + (self.width * self.rows_per_sequence // 2 if self.width > 1 else 0)

    def first_group(self, page: int) -> int:
        """The earliest group with a row on this page or a later one."""
        return max(0, page - self.width + 1)

    def first_complete_at(self, page: int) -> int:
        """How many groups must be in before this page, or the first after it that has rows, can leave."""
        return max(page, self.width // 2) + 1

    def tail(self, n_groups: int) -> tuple[int, int]:
        """The first and last pages that are left after the last group, before they are paired."""
        return max(n_groups, self.width // 2), n_groups + self.width - 2

    def last_page(self, n_groups: int) -> int:
        return sum(self.tail(n_groups)) // 2


@dataclass(frozen=True)
class Move:
    """One step of the buffer: first the rows that leave are read, then the forward batch is written.

    Rows of the forward batch are numbered `group * padded length + index in the group`.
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

    @property
    def fill(self) -> float:
        """The share of the slots that hold a row."""
        return 1 - self._n_free / max(1, len(self._free))

    def deal(self, first: int, groups: list[Group], padded_length: int) -> Move:
        """Takes the epoch's groups from number `first` on. The pages that they complete leave."""
        dealt = [self._label(first + k, group) for k, group in enumerate(groups)]
        fresh = np.concatenate([labels for labels, _ in dealt])
        source = np.concatenate([k * padded_length + kept for k, (_, kept) in enumerate(dealt)])
        stop = first + len(groups)
        stays = fresh["page"] >= max(stop, self._first_page)
        direct = ~stays & (fresh["page"] >= self._first_page)

        to_slots = np.full(len(groups) * padded_length, SPARE_SLOT)
        move = self._release(stop, fresh[direct], source[direct], to_slots)
        n_staying = np.count_nonzero(stays)
        assert n_staying <= self._n_free, "Geometry.slots is too small"
        self._n_free -= int(n_staying)
        slots = self._free[self._n_free : self._n_free + n_staying]
        to_slots[source[stays]] = slots
        self._labels[slots] = fresh[stays]
        return move

    def drain(self, n_groups: int, pages_at_once: int) -> Iterator[Move]:
        """After the last group: the remaining pages in pairs, first with last."""
        low, high = self._geometry.tail(n_groups)
        held = np.flatnonzero(self._pages != _FREE)
        pages = np.minimum(self._pages[held], low + high - self._pages[held])
        self._pages[held] = np.where(pages < self._first_page, _FREE, pages)
        nothing = np.zeros(0, np.int64)
        while (page := self._pages.min()) != _FREE:
            yield self._release(page + pages_at_once, np.zeros(0, LABELS), nothing, nothing)

    def _label(self, number: int, group: Group) -> tuple[np.ndarray, np.ndarray]:
        """Its kept rows in the order of the deal: their labels, and their indices in the group."""
        labels = group.labels()
        order = np.argsort(_row_draws(self._deal_key, labels["sequence"], labels["position"]))
        labels, width = labels[order], self._geometry.width
        pages = number + np.arange(len(labels)) * width // max(len(labels), 1)
        labels["page"] = np.maximum(pages, width - 1 - pages)
        return labels, group.kept[order]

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
