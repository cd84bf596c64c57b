"""Reads recorded rows from any position, even while more are being written."""

import bisect
import itertools
import os
import threading
from collections.abc import Callable, Generator
from concurrent.futures import Future
from dataclasses import replace

import numpy as np
import torch

from activation_client.recording_folder import Folder
from activation_client.recording_format import Manifest, RecordingError, Shard
from activation_server.buffer.rows import BEGINNING, LABEL, Position, PositionError, Rows, Step
from activation_server.errors import InputError
from activation_server.recording.encoding import end_of, slice_rows

_STEP_BYTES = 16 << 20


class ShardReader:
    """One split's shards. It may be used from any thread."""

    def __init__(self, folder: Folder, manifest: Manifest, shards: list[Shard]) -> None:
        self.shards = shards
        self._step_rows = max(1, _STEP_BYTES // manifest.row_bytes)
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
        """A whole shard, in memory of its own."""
        return self._loader(number, mapped=False)()

    def prefetch(self, number: int) -> Future["Held"]:
        """On a daemon thread, so that a store that does not answer cannot keep the process up."""
        future: Future[Held] = Future()
        future.set_running_or_notify_cancel()  # A waiter that gives up must not cancel it under the thread.
        load = self._loader(number, mapped=True)
        path = self._folder.path(self.shards[number].file) if self._folder.is_local else None

        def work() -> None:
            try:
                future.set_result(Held(load, path))
            except BaseException as error:
                future.set_exception(error)

        threading.Thread(target=work, name="replay", daemon=True).start()
        return future

    def read(self, start: Position) -> Generator[Step, None, Position]:
        """From `start` to wherever `end` is by then, which it returns. It holds two shards.

        A step's activations may be a view of the file, so copy them at once.
        """
        if start > self.end:
            raise PositionError(f"The recording ends at row {self.end.row:,}, before that position.")
        position, ahead = start, None
        while position < self.end:
            held = yield from arrival(ahead or self.prefetch(self._shard_at(position)))
            end, size = end_of(held.rows()), len(held.rows().labels)
            ahead = self.prefetch(self._shard_at(end)) if end < self.end else None
            for first in range(rows_before(held.rows(), position), size, self._step_rows):
                rows = replace(slice_rows(held.rows(), first, first + self._step_rows), first_row=position.row)
                position = end_of(rows)
                yield Step("reading the recording", rows, buffer_fill=1.0)
        return position

    def _loader(self, number: int, mapped: bool) -> Callable[[], Rows]:
        shard, first_row = self.shards[number], self._bounds[number].row

        def load() -> Rows:
            try:
                tensors = self._folder.load(shard, self._manifest, mapped)
            except RecordingError as error:
                raise InputError(str(error)) from error
            labels = np.empty(shard.rows, LABEL)
            for name in LABEL.names or ():
                labels[name] = tensors[name]
            return Rows(shard.end[0], first_row, labels, torch.from_numpy(tensors["activations"]).view(torch.bfloat16))

        return load

    def _shard_at(self, position: Position) -> int:
        return bisect.bisect_right(self._bounds, position) - 1


class Held:
    """A shard that has been checked. A local one is mapped, because a copy would cost more than the check."""

    def __init__(self, load: Callable[[], Rows], path: str | None) -> None:
        self._load = load
        self._path = path
        self._stamp = self._stamp_now()
        self._rows = load()

    def rows(self) -> Rows:
        """Ask again for each step: a trainer may pause for long, and a file that has changed is checked again."""
        if (stamp := self._stamp_now()) != self._stamp:
            self._rows, self._stamp = self._load(), stamp
        return self._rows

    def _stamp_now(self) -> tuple[int, int] | None:
        try:
            status = os.stat(self._path) if self._path else None
        except OSError:
            return None
        return (status.st_size, status.st_ctime_ns) if status else None


def arrival(future: Future[Held]) -> Generator[Step, None, Held]:
    if not future.done():
        yield Step("waiting for a shard of the recording", buffer_fill=1.0, waits_for=future)
    return future.result()


def rows_before(rows: Rows, position: Position) -> int:
    if rows.epoch != position.epoch:
        return len(rows.labels) if rows.epoch < position.epoch else 0
    pages, offsets = rows.labels["page"], rows.labels["offset"]
    return int(np.count_nonzero((pages < position.page) | ((pages == position.page) & (offsets < position.offset))))
