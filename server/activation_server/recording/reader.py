"""Reads recorded rows from any position, even while more are being written."""

import bisect
import itertools
import threading
from collections.abc import Generator
from concurrent.futures import Future, wait

import numpy as np
import torch

from activation_client.recording_folder import Folder
from activation_client.recording_format import Manifest, RecordingError, Shard
from activation_server.buffer.rows import BEGINNING, LABEL, Position, PositionError, Rows, Step
from activation_server.errors import InputError
from activation_server.recording.encoding import end_of, slice_rows

_STEP_BYTES = 16 << 20
_WAIT_SECONDS = 0.02  # Other passes share the thread, and get a turn this often while the disk is slow.


class ShardReader:
    """One split's shards. It may be used from any thread."""

    def __init__(self, folder: Folder, manifest: Manifest, shards: list[Shard]) -> None:
        self.shards = shards
        self.step_rows = max(1, _STEP_BYTES // manifest.row_bytes)
        self._folder = folder
        self._manifest = manifest
        rows = itertools.accumulate(shard.rows for shard in shards)
        self._bounds = [BEGINNING, *(Position(*shard.end, row) for shard, row in zip(shards, rows, strict=True))]

    @property
    def end(self) -> Position:
        return self._bounds[-1]

    def extend(self, shard: Shard) -> None:
        self.shards.append(shard)
        self._bounds.append(Position(*shard.end, self.end.row + shard.rows))

    def truncate(self, n_shards: int) -> None:
        del self._bounds[n_shards + 1 :], self.shards[n_shards:]

    def load(self, number: int) -> Rows:
        """A whole shard. It is checked before any of it is returned."""
        shard = self.shards[number]
        try:
            tensors = self._folder.load(shard, self._manifest)
        except RecordingError as error:
            raise InputError(str(error)) from error
        labels = np.empty(shard.rows, LABEL)
        for name in LABEL.names or ():
            labels[name] = tensors[name]
        acts = torch.from_numpy(tensors["activations"]).view(torch.bfloat16)
        return Rows(shard.end[0], self._bounds[number].row, labels, acts)

    def prefetch(self, number: int) -> Future[Rows]:
        """On a daemon thread, so that a store that does not answer cannot keep the process up."""
        future: Future[Rows] = Future()

        def load() -> None:
            try:
                future.set_result(self.load(number))
            except Exception as error:
                future.set_exception(error)

        threading.Thread(target=load, name="replay", daemon=True).start()
        return future

    def read(self, start: Position) -> Generator[Step, None, Position]:
        """From `start` to wherever `end` is by then, which it returns. It holds two shards."""
        if start > self.end:
            raise PositionError(f"The recording ends at row {self.end.row:,}, before that position.")
        position, ahead = start, None
        while position < self.end:
            rows = yield from arrival(ahead or self.prefetch(self._shard_at(position)))
            ahead = self.prefetch(self._shard_at(end_of(rows))) if end_of(rows) < self.end else None
            rows = rows_from(rows, position)
            for first in range(0, len(rows.labels), self.step_rows):
                yield Step("reading the recording", slice_rows(rows, first, first + self.step_rows), buffer_fill=1.0)
            position = end_of(rows)
            del rows
        return position

    def _shard_at(self, position: Position) -> int:
        return bisect.bisect_right(self._bounds, position) - 1


def arrival(future: Future[Rows]) -> Generator[Step, None, Rows]:
    while not wait([future], _WAIT_SECONDS).done:
        yield Step("waiting for a shard of the recording")
    return future.result()


def rows_from(rows: Rows, start: Position) -> Rows:
    """Those that are not before `start`, counted on from its row."""
    before = len(rows.labels) if rows.epoch < start.epoch else 0
    if rows.epoch == start.epoch:
        pages, offsets = rows.labels["page"], rows.labels["offset"]
        before = int(np.count_nonzero((pages < start.page) | ((pages == start.page) & (offsets < start.offset))))
    return Rows(rows.epoch, start.row, rows.labels[before:], rows.acts[before:])
