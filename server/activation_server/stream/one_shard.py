"""One shard's stream, numbered as a part of the whole.

Shard i of N has the pages and the sequences whose numbers are i modulo N. So the whole stream is all the shards' rows
in order of position, and one position names a place in every shard.
"""

import contextlib
from collections.abc import Generator
from dataclasses import replace

from activation_client.core.layout import FIRST_VALIDATION_ID
from activation_server.stream.interface import Overview, Step, Stream, Trace
from activation_server.stream.rows import Position, PositionError, Rows


class OneShard:
    """A `Stream` that gives a shard's own pages and sequences their numbers in the whole."""

    def __init__(self, own: Stream, shard: int, shards: int) -> None:
        self.description = replace(own.description, shard=shard)
        self._own, self._shard, self._shards = own, shard, shards

    def check(self, start: Position) -> None:
        self._own.check(start)

    def read(self, start: Position) -> Generator[Step, None, None]:
        page, past = divmod(start.page - self._shard, self._shards)
        try:
            yield from self._read(Position(start.epoch, page + bool(past), 0 if past else start.offset, start.row))
        except PositionError:  # This shard's epoch is shorter than another's.
            yield from self._read(Position(start.epoch + 1, 0, 0, start.row))

    def validation(self) -> Generator[Rows, None, None]:
        if not self._shard:
            yield from self._own.validation()

    def trace(self, sequence: int) -> Trace:
        return self._own.trace(sequence if sequence >= FIRST_VALIDATION_ID else sequence // self._shards)

    def overview(self) -> Overview:
        return self._own.overview()

    def dropped(self) -> dict[str, int]:
        return self._own.dropped()

    def _read(self, start: Position) -> Generator[Step, None, None]:
        with contextlib.closing(self._own.read(start)) as steps:
            for step in steps:
                if step.rows is None:
                    yield step
                    continue
                labels = step.rows.labels.copy()
                for name in ("page", "sequence"):
                    labels[name] = labels[name] * self._shards + self._shard
                yield replace(step, rows=replace(step.rows, labels=labels))
