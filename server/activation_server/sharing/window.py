"""A stretch of the stream, held in host memory."""

import bisect
import collections
import copy
import math
from typing import Self

from activation_server.stream.rows import Position, Rows


class Window:
    """The rows of the stream from `start` to `end`. The oldest are dropped once they pass `limit` bytes."""

    def __init__(self, start: Position, limit: float = math.inf) -> None:
        self._limit = limit
        self.start = self.end = start
        self.finished = False
        """`end` is the end of the stream."""
        self._runs: collections.deque[Rows] = collections.deque()
        self._ends: collections.deque[tuple[int, int, int]] = collections.deque()  # Tuples compare far faster.
        self._bytes_before: collections.deque[int] = collections.deque([0])  # One for each run, and one for the end.

    @property
    def n_bytes(self) -> int:
        return self._bytes_before[-1] - self._bytes_before[0]

    def share_from(self, position: Position) -> float:
        """The share of the limit that the rows from `position` on take up."""
        return (self._bytes_before[-1] - self._bytes_before[self._run_at(position)]) / self._limit

    def copy(self) -> Self:
        """A window that grows apart from this one. The rows that are here already are shared, and not copied."""
        other = copy.copy(self)
        other._runs, other._ends, other._bytes_before = self._runs.copy(), self._ends.copy(), self._bytes_before.copy()
        return other

    def extend(self, runs: list[Rows]) -> None:
        for rows in runs:
            self._runs.append(rows)
            self._bytes_before.append(self._bytes_before[-1] + rows.n_bytes)
            self.end = rows.end
            self._ends.append(_place(rows.end))

    def trim(self, needed: Position, make_room: bool = False) -> None:
        """Drops the oldest runs before `needed` until the window fits its limit, or with `make_room` is below it."""
        while self.n_bytes > self._limit - make_room and self._runs[0].end <= needed:
            self.start = self._runs.popleft().end
            self._ends.popleft()
            self._bytes_before.popleft()

    def read(self, position: Position, max_rows: int) -> Rows | None:
        """The next rows, as far as their run goes. None if they have not been harvested."""
        assert position >= self.start, "these rows have been dropped"
        return self._runs[self._run_at(position)].since(position)[:max_rows] if position < self.end else None

    def _run_at(self, position: Position) -> int:
        return bisect.bisect_right(self._ends, _place(position))


def _place(position: Position) -> tuple[int, int, int]:
    return position.epoch, position.page, position.offset
