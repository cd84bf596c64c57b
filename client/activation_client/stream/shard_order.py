"""Puts the rows that shards offer in the stream's order. It knows nothing of gRPC, threads or values.

The order is that of the rows' positions. Shard i of N has the pages that are i modulo N, so the shards take turns,
a page each, and one that has no such page is passed by.
"""

import collections
import heapq
from dataclasses import dataclass

from activation_client.v1 import activations_pb2 as pb

_Place = tuple[int, int, int]


def place_of(position: pb.Position) -> _Place:
    return position.epoch, position.page, position.offset


@dataclass(frozen=True)
class Span:
    """A shard's next rows."""

    shard: int
    start: _Place
    rows: int
    is_skipped: bool


class ShardOrder:
    """Merges the shards' offers into the stream's one order, and counts the rows that have been walked."""

    def __init__(self, shard_rows: list[int], knows_row: bool = False) -> None:
        """If it `knows_row`, the sum of `shard_rows` is true, though its parts may be guesses.

        Rows are then counted from that sum. Offers mix true counts with guessed ones, by who began each shard's pass.
        """
        self._row = sum(shard_rows) if knows_row else None
        self._walked_rows = 0
        self.shard_rows = shard_rows
        """How many of each shard's rows come before `position`."""
        self.skipped_rows = 0
        self.lacking = set(range(len(shard_rows)))
        """The shards that must offer more before the next row is known."""
        self._runs: list[collections.deque[pb.Offer.Run]] = [collections.deque() for _ in shard_rows]
        self._ended: set[int] = set()
        self._unranked = set(self.lacking)
        self._heads: list[tuple[_Place, int, int]] = []  # With the shard, and the rows left in its run.
        self._reached: _Place = (0, 0, 0)
        self._gap_end: _Place = (0, 0, 0)

    @property
    def position(self) -> pb.Position:
        """After the last span."""
        epoch, page, offset = self._reached
        row = sum(self.shard_rows) if self._row is None else self._row + self._walked_rows + self.skipped_rows
        return pb.Position(epoch=epoch, page=page, offset=offset, row=row)

    def add(self, shard: int, offer: pb.Offer) -> None:
        self._runs[shard].extend(offer.runs)
        if offer.last:
            self._ended.add(shard)
        if offer.runs or offer.last:
            self.lacking.discard(shard)

    def next(self, max_rows: int) -> Span | None:
        """None while any shard is `lacking`, and at the end of the stream."""
        if self.lacking:
            return None
        while self._unranked:
            self._rank(self._unranked.pop())
        if not self._heads:
            return None
        (epoch, page, offset), shard, left = heapq.heappop(self._heads)
        # When one shard skips, all do. Otherwise no one position could say which rows have been read.
        is_skipped = (epoch, page, offset) < self._gap_end
        rows = left if is_skipped else min(left, max_rows)
        self._reached = (epoch, page, offset + rows)
        self.shard_rows[shard] += rows
        self.skipped_rows += rows * is_skipped
        self._walked_rows += 0 if is_skipped else rows
        if rows < left:
            heapq.heappush(self._heads, (self._reached, shard, left - rows))
        else:
            self._unranked.add(shard)
            if not self._runs[shard] and shard not in self._ended:
                self.lacking.add(shard)
        return Span(shard, (epoch, page, offset), rows, is_skipped)

    def _rank(self, shard: int) -> None:
        if not self._runs[shard]:
            return
        run = self._runs[shard].popleft()
        heapq.heappush(self._heads, (place_of(run.start), shard, run.rows))
        self.shard_rows[shard] = run.start.row
        if run.skipped_rows:
            self.skipped_rows += run.skipped_rows
            self._gap_end = max(self._gap_end, place_of(run.start))
