"""Serves a lone table of token rows by arithmetic on the index, with no log."""

import threading
from collections import Counter

import numpy as np

from activation_server.randomness import Order, derive_key
from activation_server.sources.documents import Documents, Turn
from activation_server.sources.tables import IndexedDocuments
from activation_server.tokens.sequencer import Segment, Sequencer
from activation_server.tokens.sequences import TokenSequence
from activation_server.tokens.tally import Tally


def segments_per_row(documents: Documents, sequencer: Sequencer) -> int | None:
    """How many sequences to allow for each row, or None if the source cannot be indexed."""
    lengths = documents.length_range() if isinstance(documents, IndexedDocuments) else None
    if lengths is None:
        return None
    shortest, longest = lengths
    if longest <= sequencer.seq_len or sequencer.source.truncate:
        return 1
    return -(-longest // sequencer.room) if shortest == longest else None


class TokenRows:
    """One epoch of a source of token rows. Any sequence can be had at once, so it needs no token log."""

    def __init__(
        self, rows: IndexedDocuments, sequencer: Sequencer, key: int, segments: int, held_out: int, turn: Turn
    ) -> None:
        """The first `held_out` rows of the order belong to validation."""
        self._rows, self._sequencer, self._segments = rows, sequencer, segments
        self._places = range(held_out + turn.shard, rows.size, turn.shards)
        self._size = len(self._places) * segments
        self._row_order = Order(key, rows.size)
        self._segment_order = Order(derive_key(key, "pieces"), self._size)
        self._counts = Counter(documents_held_out=len(range(turn.shard, held_out, turn.shards)))
        self._counted = np.zeros(-(-self._size // 8), dtype=np.uint8)  # A bit each, so that a reread is not recounted.
        self._lock = threading.Lock()
        self._rows_read, self._sequences_read, self._kept = self._counts.total(), 0, 0
        if not any(self.get(index).keep.any() for index in range(self._size)):
            raise sequencer.nothing_to_serve(self._counts)

    @property
    def known(self) -> int:
        return self._size

    @property
    def is_counted(self) -> bool:
        """Whether the tallies cover the whole epoch."""
        return self._sequences_read == self._size

    def pending(self, limit: int) -> None:
        """`count` never blocks."""

    def count(self, limit: int) -> int:
        return min(limit, self._size)

    def get(self, index: int) -> TokenSequence:
        if not 0 <= index < self._size:
            raise IndexError(f"there is no sequence {index}: an epoch has {self._size}")
        place, number = divmod(self._segment_order[index], self._segments) if self._segments > 1 else (index, 0)
        counts: Counter[str] = Counter()
        ids = self._sequencer.unpad(self._rows.row(self._row_order[self._places[place]]), counts)
        if number:
            counts.clear()  # The row's first segment counts its padding.
        if number < self._sequencer.count_segments(ids):
            sequence = self._sequencer.mask(self._sequencer.token_segment(ids, number), counts)
        else:  # The row is shorter than its allowance. One unserved token holds the place.
            sequence = self._sequencer.mask(Segment(np.zeros(1, dtype=np.int32), "tokens"), Counter())
        byte, bit = divmod(index, 8)
        with self._lock:
            if not self._counted[byte] & (1 << bit):
                self._counted[byte] |= 1 << bit
                self._counts.update(counts)
                self._rows_read += not number
                self._sequences_read += 1
                self._kept += int(np.count_nonzero(sequence.keep))
        return sequence

    def counts(self) -> dict[str, int]:
        with self._lock:
            return dict(+self._counts)

    def tallies(self) -> list[Tally]:
        with self._lock:
            return [Tally(self._rows_read, self._kept, +self._counts, self._sequences_read / self._size)]

    def close(self) -> None:
        """It holds nothing open."""
