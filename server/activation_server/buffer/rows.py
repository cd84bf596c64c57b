"""The stream as later stages see it."""

from collections.abc import Generator
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
import torch

LABEL = np.dtype([("page", "<i8"), ("offset", "<i4"), ("token_id", "<i4"), ("sequence", "<i8"), ("position", "<i4")])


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


@dataclass(frozen=True)
class Rows:
    """Consecutive rows of one epoch, in host memory."""

    epoch: int
    first_row: int
    labels: np.ndarray
    """LABEL [rows]"""
    acts: torch.Tensor
    """bfloat16 [rows, sites, d_model]"""


@dataclass(frozen=True)
class Step:
    """What came of one short piece of work, such as a forward batch."""

    activity: str
    """For trainers that are waiting."""
    rows: Rows | None = None
    harvested_rows: int = 0
    buffer_fill: float = 0.0
    waits_for: Future[Any] | None = None
    """The next step would block until this is done, so a caller with other work should do that first."""


@dataclass(frozen=True)
class Description:
    sites: list[tuple[str, str]]
    """Model and hook."""
    d_model: int
    batch_size: int
    factors: list[float]
    mean: np.ndarray
    """float32 [sites, d_model], after scaling."""
    std: np.ndarray
    fingerprint: dict[str, Any]
    config: dict[str, Any]
    shard: int | None = None
    """Set if this is only that shard's share of the stream."""

    @property
    def row_bytes(self) -> int:
        return len(self.sites) * self.d_model * 2


@dataclass(frozen=True)
class Trace:
    token_ids: list[int]
    tokens: list[str]
    text: str
    source: str


class Stream(Protocol):
    """`read` and `validation` must be used from one thread. The rest may be used from any."""

    description: Description

    def check(self, start: Position) -> None:
        """Raises `PositionError` for another stream's position, which a running pass would round to one of its own."""

    def read(self, start: Position) -> Generator[Step, None, None]:
        """The stream from `start` to its end. It holds a buffer until it is closed."""

    def validation(self) -> Generator[Rows, None, None]: ...

    def trace(self, sequence: int) -> Trace:
        """Raises `IndexError` if there is no such sequence."""

    def dropped(self) -> dict[str, int]:
        """Counts by cause, since this process started."""
