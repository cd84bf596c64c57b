"""A stretch of the stream, held in host memory."""

import bisect
import collections
import copy
import math
from typing import Self

from activation_server.buffer.rows import Position
from activation_server.serving.slabs import Piece, Slab


class Window:
    """Holds every row from `start` to `end`, and lets go of the oldest once it is past `limit` bytes."""

    def __init__(self, start: Position, limit: float = math.inf) -> None:
        self._limit = limit
        self.start = self.end = start
        self.finished = False
        """`end` is the end of the stream."""
        self._slabs: collections.deque[Slab] = collections.deque()
        self._bytes_before: collections.deque[int] = collections.deque([0])  # One for each slab, and one for the end.

    @property
    def n_bytes(self) -> int:
        return self._bytes_before[-1] - self._bytes_before[0]

    def share_from(self, position: Position) -> float:
        """How much of the limit must be kept for a trainer that is there."""
        return (self._bytes_before[-1] - self._bytes_before[self._slab_at(position)]) / self._limit

    def copy(self) -> Self:
        """The two share the rows that are there now."""
        other = copy.copy(self)
        other._slabs, other._bytes_before = self._slabs.copy(), self._bytes_before.copy()
        return other

    def append(self, slab: Slab) -> None:
        self._slabs.append(slab)
        self._bytes_before.append(self._bytes_before[-1] + slab.n_bytes)
        self.end = slab.end

    def trim(self, needed: Position, make_room: bool = False) -> None:
        """Drops the oldest slabs until it fits the limit, or is below it, but no row from `needed` on."""
        while self.n_bytes > self._limit - make_room and self._slabs[0].end <= needed:
            self.start = self._slabs.popleft().end
            self._bytes_before.popleft()

    def read(self, position: Position, max_rows: int) -> Piece | None:
        """The next rows, as far as their slab goes. None if they have not been harvested."""
        assert position >= self.start, "these rows have been dropped"
        if position >= self.end:
            return None
        slab = self._slabs[self._slab_at(position)]
        start = slab.rows_before(position)
        return Piece(slab, start, min(start + max_rows, len(slab.labels)))

    def _slab_at(self, position: Position) -> int:
        return bisect.bisect_right(self._slabs, position, key=lambda slab: slab.end)
