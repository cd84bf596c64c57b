"""Reads recorded rows from any position, even while more are being written."""

import bisect
import functools
import itertools
import json
import os
import threading
from collections.abc import Callable, Generator
from concurrent.futures import Future

from activation_client.core.recording_folder import Folder
from activation_client.core.recording_format import Content, FileEntry, Manifest, RecordingError
from activation_server.errors import InputError
from activation_server.stream.interface import Step, Trace
from activation_server.stream.rows import BEGINNING, Position, PositionError, Rows

_STEP_BYTES = 16 << 20
_CACHED_FILES = 16


class FileReader:
    """One split's files. It may be used from any thread."""

    def __init__(self, folder: Folder, manifest: Manifest, files: list[FileEntry]) -> None:
        self.files = files
        self._step_rows = max(1, _STEP_BYTES // manifest.layout.row_bytes)
        self._folder = folder
        self._manifest = manifest
        self._sequences_in = functools.lru_cache(_CACHED_FILES)(self._read_sequences)
        rows = itertools.accumulate(file.rows for file in files)
        self._bounds = [BEGINNING, *(Position(*file.end, row) for file, row in zip(files, rows, strict=True))]

    @property
    def end(self) -> Position:
        return self._bounds[-1]

    def extend(self, file: FileEntry) -> None:
        self.files.append(file)
        self._bounds.append(Position(*file.end, self.end.row + file.rows))

    def truncate(self, n_files: int) -> None:
        del self._bounds[n_files + 1 :], self.files[n_files:]

    def trace(self, sequence: int) -> Trace:
        number = bisect.bisect_right(self.files, sequence, key=lambda file: file.sequence_end or 0)
        if number == len(self.files) or sequence not in self._sequences_in(number):
            raise IndexError("the recording has no row of it")
        return self._sequences_in(number)[sequence]

    def load(self, number: int) -> Rows:
        """A whole file, in memory of its own."""
        return self._loader(number, mapped=False)()

    def prefetch(self, number: int) -> Future["Held"]:
        """On a daemon thread, so that a store that does not answer cannot keep the process up."""
        future: Future[Held] = Future()
        future.set_running_or_notify_cancel()  # A waiter that gives up must not cancel it under the thread.
        load = self._loader(number, mapped=True)
        path = self._folder.path(self.files[number].name) if self._folder.is_local else None

        def work() -> None:
            try:
                future.set_result(Held(load, path))
            except BaseException as error:
                future.set_exception(error)

        threading.Thread(target=work, name="replay", daemon=True).start()
        return future

    def read(self, start: Position) -> Generator[Step, None, Position]:
        """From `start` to wherever `end` is by then, which it returns. It holds two files.

        A step's activations may be a view of the file, so copy them at once.
        """
        if start > self.end:
            raise PositionError(f"The recording ends at row {self.end.row:,}, before that position.")
        position, ahead = start, None
        while position < self.end:
            held = yield from arrival(ahead or self.prefetch(self._file_at(position)))
            end, size = held.rows().end, len(held.rows())
            ahead = self.prefetch(self._file_at(end)) if end < self.end else None
            for first in range(size - len(held.rows().since(position)), size, self._step_rows):
                rows = held.rows()[first : first + self._step_rows].numbered_from(position.row)
                position = rows.end
                yield Step("reading the recording", rows, buffer_fill=1.0)
        return position

    def _loader(self, number: int, mapped: bool) -> Callable[[], Rows]:
        file, first_row = self.files[number], self._bounds[number].row

        def load() -> Rows:
            labels, values, _ = self._content(file, mapped)
            return Rows(file.end[0], first_row, labels, values)

        return load

    def _content(self, file: FileEntry, mapped: bool) -> Content:
        try:
            return self._folder.load(file, self._manifest, mapped)
        except RecordingError as error:
            raise InputError(str(error)) from error

    def _read_sequences(self, number: int) -> dict[int, Trace]:
        listed = json.loads(self._content(self.files[number], mapped=True).sequences.tobytes())
        return {each["id"]: Trace(each["token_ids"], each["tokens"], each["text"], each["source"]) for each in listed}

    def _file_at(self, position: Position) -> int:
        return bisect.bisect_right(self._bounds, position) - 1


class Held:
    """A file that has been checked. A local one is mapped, because a copy would cost more than the check."""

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
        yield Step("waiting for a file of the recording", buffer_fill=1.0, waits_for=future)
    return future.result()
