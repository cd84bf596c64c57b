"""Reads recorded rows from any position, even while more are being written."""

import bisect
import functools
import itertools
import json
from collections.abc import Generator
from concurrent.futures import Future

from activation_client.core.host_memory import HostMemory
from activation_client.core.recording_folder import Folder
from activation_client.core.recording_format import Content, FileEntry, Manifest, RecordingError
from activation_server.errors import InputError
from activation_server.stream.interface import Step, Trace
from activation_server.stream.rows import BEGINNING, Position, PositionError, Rows
from activation_server.worker import Worker

_STEP_BYTES = 16 << 20
_CACHED_FILES = 16
_SPARE_FILES = 6  # What a pass lets go of when it ends, for the next one.


class FileReader:
    """The reader of one split's files. It may be used from any thread."""

    def __init__(self, folder: Folder, manifest: Manifest, files: list[FileEntry]) -> None:
        self.files = files
        self._step_rows = max(1, _STEP_BYTES // manifest.layout.row_bytes)
        self._folder = folder
        self._manifest = manifest
        self._memory = HostMemory(_SPARE_FILES)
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
        """A whole file, checked."""
        return self._load(self.files[number], self._bounds[number].row)

    def prefetch(self, number: int) -> Future[Rows]:
        """On a daemon thread, so that a store that does not answer cannot keep the process up."""
        future = (thread := Worker("replay")).submit(self._load, self.files[number], self._bounds[number].row)
        thread.close()
        return future

    def read(self, start: Position) -> Generator[Step, None, Position]:
        """From `start` to wherever `end` is by then, which it returns. The next file is read meanwhile.

        The steps' rows are views of the file's one copy in memory, which is free again once no window has any of them.
        """
        if start > self.end:
            raise PositionError(f"The recording ends at row {self.end.row:,}, before that position.")
        position, ahead = start, None
        while position < self.end:
            file = yield from arrival(ahead or self.prefetch(self._file_at(position)))
            ahead = self.prefetch(self._file_at(file.end)) if file.end < self.end else None
            file = file.since(position).numbered_from(position.row)
            for first in range(0, len(file), self._step_rows):
                yield Step("reading the recording", file[first : first + self._step_rows], buffer_fill=1.0)
            position = file.end
        return position

    def _load(self, file: FileEntry, first_row: int) -> Rows:
        labels, values, _ = self._content(file)
        return Rows(file.end[0], first_row, labels, values)

    def _content(self, file: FileEntry) -> Content:
        size = max(file.bytes, self.files[-2].bytes) if self.files[1:] and file is self.files[-1] else file.bytes
        try:  # The last file is short, and takes a whole block all the same, so that every block can be used again.
            return self._folder.load(file, self._manifest, self._memory.allocate(size).numpy())
        except RecordingError as error:
            raise InputError(str(error)) from error

    def _read_sequences(self, number: int) -> dict[int, Trace]:
        listed = json.loads(self._content(self.files[number]).sequences.tobytes())
        return {
            each["id"]: Trace(each["token_ids"], each["tokens"], each["text"], each["source"], each.get("others", []))
            for each in listed
        }

    def _file_at(self, position: Position) -> int:
        return bisect.bisect_right(self._bounds, position) - 1


def arrival(future: Future[Rows]) -> Generator[Step, None, Rows]:
    if not future.done():
        yield Step("waiting for a file of the recording", buffer_fill=1.0, waits_for=future)
    return future.result()
