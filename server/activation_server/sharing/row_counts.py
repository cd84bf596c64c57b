"""What the rows that have passed through a server show about its stream, for the status."""

import collections
from dataclasses import replace

import numpy as np

from activation_server.stream.interface import Overview
from activation_server.stream.rows import Position, Rows


class RowCounts:
    """Counts of the rows that passes have put in their windows, and the size of an epoch once one has ended."""

    def __init__(self) -> None:
        self.by_source: collections.Counter[int] = collections.Counter()
        """By the index of the `[[data]]` table, or -1 where a recording does not say."""
        self.by_role: collections.Counter[int] = collections.Counter()
        self._epoch_rows: int | None = None

    def add(self, rows: Rows, after: Position) -> None:
        """`after` is where the pass had come to."""
        self.by_source.update(dict(enumerate(np.bincount(rows.labels["source_index"] + 1).tolist(), -1)))
        self.by_role.update(dict(enumerate(np.bincount(rows.labels["role"]).tolist())))
        if rows.epoch > after.epoch:
            self._epoch_rows = rows.first_row // rows.epoch

    def end_at(self, end: Position) -> None:
        """A pass has read to the end of the stream."""
        self._epoch_rows = end.row // (end.epoch + 1)

    def improve(self, overview: Overview) -> Overview:
        """The stream's own estimate cannot know how many rows will be dropped for their values."""
        if overview.is_exact or self._epoch_rows is None:
            return overview
        return replace(overview, epoch_rows=self._epoch_rows, is_exact=True)
