"""The stream as later stages see it."""

from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from activation_client.core.layout import RowLayout
from activation_server.stream.rows import Position, Rows

Report = Callable[[str], None]
"""Hears what a slow start is doing, for trainers that are waiting."""


@dataclass(frozen=True)
class Step:
    """What came of one short piece of work, such as a forward batch."""

    activity: str
    """What the stream is doing, in words for trainers that are waiting."""
    rows: Rows | None = None
    harvested_rows: int = 0
    buffer_fill: float = 0.0
    waits_for: Future[Any] | None = None
    """The next step would block until this is done, so a caller with other work should do that first."""
    link_seconds: float | None = None
    """Set if rows come over a link, ahead of their steps. It is the step's cost, however long the step took."""


@dataclass(frozen=True)
class Description:
    """What a stream's rows are, and what identifies the stream. It never changes."""

    sites: list[tuple[str, str]]
    """Model and hook."""
    layout: RowLayout
    batch_size: int
    factors: list[float]
    mean: np.ndarray
    """float32 [width], after scaling."""
    std: np.ndarray
    fingerprint: dict[str, Any]
    config: dict[str, Any]
    shard: int | None = None
    """Set if this is only that shard's part of the stream."""


@dataclass(frozen=True)
class Overview:
    """What the status shows of a stream: how long it is, as far as that is known, and what `outlier_ratio` drops."""

    epochs: int | None
    """None for "forever"."""
    epoch_rows: int | None = None
    is_exact: bool = False
    outliers: Sequence[tuple[str, int, int]] = ()
    """The commonest dropped tokens: each one's text, the index of its site, and its rows."""


@dataclass(frozen=True)
class Trace:
    """The sequence that a row came from, as tokens and as text."""

    token_ids: list[int]
    tokens: list[str]
    text: str
    source: str
    others: list[dict[str, Any]] = field(default_factory=list)
    """Where the models' tokenizers differ, the fields of `GetSequenceResponse.Other` for each model after the first."""


class Stream(Protocol):
    """Shuffled rows that can be read from any position: harvested, replayed or relayed.

    `read` and `validation` must be used from one thread. The rest may be used from any.
    """

    description: Description

    def check(self, start: Position) -> None:
        """Raises `PositionError` for another stream's position, which a running pass would round to one of its own."""

    def read(self, start: Position) -> Generator[Step, None, None]:
        """The stream from `start` to its end. It holds a buffer until it is closed."""

    def validation(self) -> Generator[Rows, None, None]: ...

    def trace(self, sequence: int) -> Trace:
        """Raises `IndexError` if there is no such sequence."""

    def overview(self) -> Overview:
        """It reads no data, but may take a second to ask another server."""

    def dropped(self) -> dict[str, int]:
        """Counts by cause, since this process started."""
