"""Serves a lone table of token rows by arithmetic on the index, with no log."""

import threading
from collections import Counter

import numpy as np

from activation_server.randomness import derive_key
from activation_server.tokens.cutting import Cutter
from activation_server.tokens.documents import Documents
from activation_server.tokens.sequence import TokenSequence
from activation_server.tokens.split import Split
from activation_server.tokens.tables import IndexedDocuments, Order


def pieces_per_row(documents: Documents, cutter: Cutter) -> int | None:
    """How many sequences to allow for each row, or None if the source cannot be indexed."""
    widths = documents.widths() if isinstance(documents, IndexedDocuments) else None
    if widths is None:
        return None
    shortest, longest = widths
    if longest <= cutter.seq_len:
        return 1
    return -(-longest // cutter.room) if shortest == longest else None


class DirectSequences:
    def __init__(
        self, rows: IndexedDocuments, cutter: Cutter, key: int, pieces: int, held_out: int, split: Split
    ) -> None:
        """The first `held_out` rows of the order belong to validation."""
        self._rows, self._cutter, self._pieces = rows, cutter, pieces
        self._places = range(held_out + split.shard, rows.size, split.shards)
        self._size = len(self._places) * pieces
        self._row_order = Order(key, rows.size)
        self._piece_order = Order(derive_key(key, "pieces"), self._size)
        self._counts = Counter(documents_held_out=len(range(split.shard, held_out, split.shards)))
        self._counted = np.zeros(-(-self._size // 8), dtype=np.uint8)  # A bit each, so that a reread is not recounted.
        self._lock = threading.Lock()
        if not any(self.get(index).keep.any() for index in range(self._size)):
            raise cutter.nothing_to_serve(self._counts)

    @property
    def known(self) -> int:
        return self._size

    def pending(self, limit: int) -> None:
        """`count` never blocks."""

    def count(self, limit: int) -> int:
        return min(limit, self._size)

    def get(self, index: int) -> TokenSequence:
        if not 0 <= index < self._size:
            raise IndexError(f"there is no sequence {index}: an epoch has {self._size}")
        place, number = divmod(self._piece_order[index], self._pieces) if self._pieces > 1 else (index, 0)
        counts: Counter[str] = Counter()
        ids = self._cutter.unpad(self._rows.row(self._row_order[self._places[place]]), counts)
        if number:
            counts.clear()  # The row's first piece counts its padding.
        if number < self._cutter.count_pieces(ids):
            sequence = self._cutter.mask(self._cutter.token_piece(ids, number), counts)
        else:  # The row is shorter than its allowance. One unserved token holds the place.
            sequence = TokenSequence(np.zeros(1, dtype=np.int32), np.zeros(1, dtype=bool), self._cutter.source.path)
        byte, bit = divmod(index, 8)
        with self._lock:
            if not self._counted[byte] & (1 << bit):
                self._counted[byte] |= 1 << bit
                self._counts.update(counts)
        return sequence

    def counts(self) -> dict[str, int]:
        with self._lock:
            return dict(+self._counts)

    def close(self) -> None:
        """The maps are released with the object."""
