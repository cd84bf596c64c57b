"""Places in the stream, and runs of rows between them."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np


@dataclass(frozen=True, order=True)
class Position:
    """A place in the stream. The next row is the first whose (epoch, page, offset) is not less than this."""

    epoch: int
    page: int
    offset: int
    row: int = field(compare=False)
    """How many rows come before it. Only for measuring distances: filters by value can move it on other hardware."""


BEGINNING = Position(0, 0, 0, 0)

FIRST_RESHUFFLED_PAGE = 1 << 52
"""From here on, pages are of a replay's later epochs. They stay below 2**53, which JSON's numbers hold exactly."""


class PositionError(Exception):
    """The stream has no such position."""


def check_not_reshuffled(start: Position) -> None:
    if start.page >= FIRST_RESHUFFLED_PAGE:
        raise PositionError("The state was saved in a reshuffled epoch of a recording. Only its replay has those.")


@dataclass(frozen=True)
class Rows:
    """Consecutive rows of one epoch, in host memory. Nothing changes them once they are made, and slices are views."""

    epoch: int
    first_row: int
    labels: np.ndarray
    """LABELS [rows]"""
    values: np.ndarray
    """BITS [rows, width]"""

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, part: slice) -> "Rows":
        start, stop, _ = part.indices(len(self))
        if (start, stop) == (0, len(self)):
            return self
        return Rows(self.epoch, self.first_row + start, self.labels[part], self.values[part])

    @property
    def n_bytes(self) -> int:
        return self.values.nbytes + self.labels.nbytes

    @property
    def start(self) -> Position:
        """Of the first row. There must be one, as for `end`."""
        return Position(self.epoch, int(self.labels["page"][0]), int(self.labels["offset"][0]), self.first_row)

    @cached_property
    def end(self) -> Position:
        last = self.labels[-1]
        return Position(self.epoch, int(last["page"]), int(last["offset"]) + 1, self.first_row + len(self))

    def since(self, position: Position) -> "Rows":
        if position.epoch != self.epoch:
            return self if position.epoch < self.epoch else self[len(self) :]
        if not len(self) or position <= self.start:
            return self
        low, high = np.searchsorted(self.labels["page"], [position.page, position.page + 1])
        return self[int(low + np.searchsorted(self.labels["offset"][low:high], position.offset)) :]

    def numbered_from(self, row: int) -> "Rows":
        return Rows(self.epoch, row, self.labels, self.values)
