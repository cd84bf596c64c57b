"""Finds the slots whose pages are about to leave, at a cost for each row that does not grow with the buffer."""

import numpy as np

_FREE = np.iinfo(np.int64).max
_SCANS_IN_A_WIDTH = 16


class PageIndex:
    """An index of the page that each slot's row is waiting for.

    All slots are scanned only when the pages reach a horizon. The scan sorts the rows that leave before the next
    horizon, and the few rows that are dealt onto those pages later are kept in a short list of their own. An entry of
    either list is a page and a slot in one integer.
    """

    def __init__(self, n_slots: int, span: int) -> None:
        self._pages = np.full(n_slots, _FREE)
        self._slot_bits = n_slots.bit_length()
        self._pages_ahead = span // _SCANS_IN_A_WIDTH
        self._horizon = 0
        self._sorted = self._late = np.zeros(0, np.int64)

    def add(self, slots: np.ndarray, pages: np.ndarray) -> None:
        self._pages[slots] = pages
        late = (pages < self._horizon).nonzero()[0]
        self._late = np.concatenate([self._late, pages[late] << self._slot_bits | slots[late]])

    def take(self, stop_page: int) -> tuple[np.ndarray, np.ndarray]:
        """Forgets the rows of all pages before that one. Returns their slots and pages, in no particular order."""
        if stop_page > self._horizon:
            self._horizon = stop_page + self._pages_ahead
            slots = np.flatnonzero(self._pages < self._horizon)
            self._sorted, self._late = np.sort(self._pages[slots] << self._slot_bits | slots), self._late[:0]
        stop = stop_page << self._slot_bits
        count, leaves = self._sorted.searchsorted(stop), self._late < stop
        entries = np.concatenate([self._sorted[:count], self._late[leaves]])
        self._sorted, self._late = self._sorted[count:], self._late[~leaves]
        slots = entries & ((1 << self._slot_bits) - 1)
        self._pages[slots] = _FREE
        return slots, entries >> self._slot_bits
