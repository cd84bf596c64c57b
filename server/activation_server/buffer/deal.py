"""The shuffle's index arithmetic. It knows nothing of models, tensors or threads.

Refilling half of a buffer and permuting all of it needs twice the memory, and stalls the trainers. Replacing random
slots cannot be resumed without replaying many buffers. So this buffer deals groups onto pages, where a group is one
sequence, or several with `packing`:

1. The n kept rows of group u are permuted, and row i goes to page `u + i * span // n`.
2. Page p is complete once group p is in. It leaves, permuted, and its slots are reused.
3. The first and last pages would be thin, and so badly mixed. At the start, page p is therefore folded into page
   `max(p, span - 1 - p)`. After the last group, the remaining pages leave in pairs, first with last.

The stream is the pages in order. Pages may differ in length, so padding needs no special case. A page depends on only
the last `span` groups, so a seek re-harvests two buffers wherever it goes. For the same reason a batch is mixed as if
drawn from a buffer of twice the size, and at an epoch's two ends from one of about the nominal size.

Three rules keep the order fixed:

- Rows are dealt by token masks alone. Filters on values only mark rows, which are removed as their page leaves, and
  offsets count marked rows. Otherwise one borderline row on other hardware would reorder its whole sequence.
- Forward batches start at multiples of `model_batch_size`, so that values after a seek are bit-equal.
- Random numbers come from `randomness.py`, and not from a library's generator.
"""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from activation_client.core.layout import LABELS
from activation_server.buffer.page_index import PageIndex
from activation_server.randomness import derive_key, draw, order_within
from activation_server.tokens.packing import Group, kept_tokens

_LABEL_BYTES = np.dtype((np.void, LABELS.itemsize))
SPARE_SLOT = 0
"""Takes the writes that nobody will read, so that one scatter can cover a whole forward batch."""


@dataclass(frozen=True)
class Geometry:
    """The sizes of a shuffle, which follow from the buffer's nominal rows and a full sequence's."""

    capacity: int
    rows_per_sequence: int

    @property
    def span(self) -> int:
        """How many pages a group is dealt over."""
        return max(1, 2 * self.capacity // self.rows_per_sequence - 1)

    @property
    def slots(self) -> int:
        """The most rows that ever wait for a later page, and the spare. Never more than `capacity`."""
        return 1 + (self.span * self.rows_per_sequence // 2 if self.span > 1 else 0)

    def first_group(self, page: int) -> int:
        """The earliest group with a row on this page or a later one."""
        return max(0, page - self.span + 1)

    def first_complete_at(self, page: int) -> int:
        """How many groups must be in before this page, or the first after it that has rows, can leave."""
        return max(page, self.span // 2) + 1

    def tail(self, n_groups: int) -> tuple[int, int]:
        """The first and last pages that are left after the last group, before they are paired."""
        return max(n_groups, self.span // 2), n_groups + self.span - 2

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
    """The indices, among the leaving rows, of those that come straight from the forward batch."""
    direct_from: np.ndarray
    """Where those rows are in the forward batch."""
    to_slots: np.ndarray
    """For every row of the forward batch. `SPARE_SLOT` for those that do not stay."""
    kept_rows: int = 0
    """How many of the forward batch's rows are served."""

    def narrowed(self, padded_length: int, length: int) -> "Move":
        """For a forward batch that is padded only to `length`."""
        if length == padded_length:
            return self
        direct_from = self.direct_from - self.direct_from // padded_length * (padded_length - length)
        to_slots = self.to_slots.reshape(-1, padded_length)[:, :length].ravel()
        return replace(self, direct_from=direct_from, to_slots=to_slots)


class Dealer:
    """The shuffle of one epoch, which turns groups into moves. It leaves out the pages before `first_page`.

    Labels are moved with `take` and `put`, or as plain bytes. Indexing would copy them a field at a time.
    """

    def __init__(self, geometry: Geometry, seed: int, epoch: int, first_page: int) -> None:
        self._geometry = geometry
        self._first_page = first_page
        self._keys = np.array([[derive_key(seed, use, epoch)] for use in ("deal", "page")], np.uint64)
        self._labels = np.zeros(geometry.slots, LABELS)
        """Until a row leaves, its `page` holds the bits of its draw, which decides its place in the page."""
        self._index = PageIndex(geometry.slots, geometry.span)
        # A stack, of which `_n_free` are live.
        self._free = np.arange(geometry.slots - 1, SPARE_SLOT, -1, dtype=np.int32)
        self._n_free = len(self._free)

    @property
    def fill(self) -> float:
        """The share of the slots that hold a row."""
        return 1 - self._n_free / max(1, len(self._free))

    def deal(self, first: int, groups: list[Group], padded_length: int, at_once: int) -> list[Move]:
        """Takes the epoch's groups from number `first` on, in forward batches of `at_once`, and gives a move for each.

        The pages that a forward batch completes leave with it. The rows of all the batches are labelled and sorted
        together, which costs less than one batch at a time and gives the same order.
        """
        fresh = kept_tokens(groups, padded_length)
        # A row's two random numbers depend on nothing but the row.
        sequence_keys = draw(self._keys, fresh.sequences).repeat(fresh.in_sequence, axis=1)
        deal_draws, page_draws = draw(sequence_keys, fresh.labels["position"])
        fresh.labels["page"] = page_draws.view(np.int64)
        pages = self._pages_of(first, fresh.in_group, deal_draws)

        stop = first + len(groups)
        held, held_pages = self._index.take(stop)
        soon = ((pages < stop) & (pages >= self._first_page)).nonzero()[0]
        labels, order = self._in_stream_order(held, fresh.labels.take(soon), np.concatenate([held_pages, pages[soon]]))
        from_slots = np.concatenate([held, np.full(len(soon), SPARE_SLOT)])[order]
        soon_to = (order >= len(held)).nonzero()[0]
        soon_from = fresh.places[soon[order[soon_to] - len(held)]]

        # Where each forward batch's part of those arrays begins, and where the last one's ends.
        group_bounds = np.array([*range(0, len(groups), at_once), len(groups)])
        place_bounds = group_bounds * padded_length
        kept_counts = np.diff(fresh.places.searchsorted(place_bounds))
        staying = fresh.places[pages >= np.maximum(first + group_bounds[1:], self._first_page).repeat(kept_counts)]
        row_bounds = labels["page"].searchsorted(first + group_bounds)
        bounds = place_bounds, row_bounds, soon_to.searchsorted(row_bounds), staying.searchsorted(place_bounds)
        parts = (itertools.starmap(slice, itertools.pairwise(each.tolist())) for each in bounds)

        to_slots, moves = np.full(len(groups) * padded_length, SPARE_SLOT), []
        for kept, batch, rows, own_soon, own_staying in zip(kept_counts.tolist(), *parts, strict=True):
            to, source, slots = soon_to[own_soon] - rows.start, soon_from[own_soon], from_slots[rows]
            slots[to] = to_slots[source]  # Those of earlier batches have been given slots by now.
            self._free_up(slots[slots != SPARE_SLOT])
            to_slots[staying[own_staying]] = self._occupy(own_staying.stop - own_staying.start)
            direct = source >= batch.start
            moves.append(Move(labels[rows], slots, to[direct], source[direct] - batch.start, to_slots[batch], kept))

        waits = pages >= max(stop, self._first_page)
        slots = np.where(waits, to_slots[fresh.places], SPARE_SLOT)
        self._labels.put(slots, fresh.labels)
        self._index.add(slots[waits], pages[waits])
        return moves

    def drain(self, n_groups: int, pages_at_once: int) -> Iterator[Move]:
        """After the last group: the remaining pages in pairs, first with last."""
        low, high = self._geometry.tail(n_groups)
        slots, pages = self._index.take(high + 1)
        pages = np.minimum(pages, low + high - pages)
        order = pages.argsort()
        slots, pages = slots[order], pages[order]
        start, nothing = pages.searchsorted(self._first_page), np.zeros(0, np.int64)
        while start < len(pages):
            stop = pages.searchsorted(pages[start] + pages_at_once)
            labels, order = self._in_stream_order(slots[start:stop], np.zeros(0, LABELS), pages[start:stop])
            self._free_up(slots[start:stop])
            yield Move(labels, slots[start:stop][order], nothing, nothing, nothing)
            start = stop

    def _pages_of(self, first: int, counts: list[int], draws: np.ndarray) -> np.ndarray:
        """For the rows of consecutive groups, which have `counts` of them."""
        span, group = self._geometry.span, np.arange(len(counts)).repeat(counts)
        pages = np.empty_like(group)
        pages[order_within(group, draws)] = np.concatenate([_spread(count, span) for count in counts])
        pages += group + first
        return np.maximum(pages, span - 1 - pages) if first < span else pages

    def _in_stream_order(
        self, slots: np.ndarray, fresh: np.ndarray, pages: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Sorts the rows in `slots`, followed by the `fresh` ones. Returns their finished labels, and the order."""
        labels = np.concatenate([self._labels.take(slots).view(_LABEL_BYTES), fresh.view(_LABEL_BYTES)]).view(LABELS)
        nearby = pages - pages.min() if len(pages) else pages
        order, sizes = order_within(nearby, labels["page"].astype(np.uint64)), np.bincount(nearby)
        labels = labels.take(order)
        labels["page"], labels["offset"] = pages[order], np.arange(len(order)) - (sizes.cumsum() - sizes).repeat(sizes)
        return labels, order

    def _free_up(self, slots: np.ndarray) -> None:
        self._free[self._n_free : self._n_free + len(slots)] = slots
        self._n_free += len(slots)

    def _occupy(self, count: int) -> np.ndarray:
        assert count <= self._n_free, "Geometry.slots is too small"
        self._n_free -= count
        return self._free[self._n_free : self._n_free + count]


@functools.lru_cache(maxsize=16)
def _spread(count: int, span: int) -> np.ndarray:
    """How many pages after its group's own each row goes, in the order of the deal."""
    return np.arange(count) * span // max(count, 1)
