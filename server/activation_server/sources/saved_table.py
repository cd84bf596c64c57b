"""Reads single rows of the Arrow files that `datasets` saves. It imports pyarrow."""

import bisect
import functools
import itertools
from typing import Any

import pyarrow as pa
import pyarrow.compute

from activation_server.config import Source
from activation_server.errors import InputError, one_line
from activation_server.sources.arrow_files import read_batch
from activation_server.sources.documents import Document, find_column
from activation_server.sources.tables import IndexedDocuments
from activation_server.storage.local_file import LocalFile


class SavedTable(IndexedDocuments):
    """One split of a `save_to_disk` folder or of a downloaded data set, with its files mapped into memory."""

    def __init__(self, files: list[LocalFile], source: Source) -> None:
        self._source = source
        self._batches = [(file, batch) for file in files for batch in _mapped_batches(file)]
        self._firsts = [0, *itertools.accumulate(len(batch) for _, batch in self._batches)]
        self.size = self._firsts[-1]

    def row(self, index: int) -> Document:
        number = bisect.bisect_right(self._firsts, index) - 1
        (file, batch), row, source = self._batches[number], index - self._firsts[number], self._source
        return file.unchanged(lambda: next(read_batch(batch.slice(row, 1), source.label, index, source.column)))

    def length_range(self) -> tuple[int, int] | None:
        ranges = [file.unchanged(functools.partial(self._length_range, batch)) for file, batch in self._batches]
        ends = [end for each in ranges for end in each or ()]
        return (min(ends), max(ends)) if ranges and all(ranges) else None

    def _length_range(self, batch: Any) -> tuple[int, int] | None:
        column = batch.column(find_column(batch.schema.names, self._source.column, self._source.label))
        if pa.types.is_dictionary(column.type) or column.null_count:
            return None
        if not pa.types.is_integer(getattr(column.type, "value_type", pa.null())):
            return None
        lengths = pyarrow.compute.list_value_length(column).to_numpy()
        return int(lengths.min()), int(lengths.max())


def _mapped_batches(file: LocalFile) -> list[Any]:
    def open_map() -> list[Any]:
        with pa.memory_map(str(file.path)) as mapped:  # The map outlives the descriptor.
            return [batch for batch in pa.ipc.open_stream(mapped) if len(batch)]

    try:
        return file.unchanged(open_map)
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"{file.label} cannot be read as arrow: {one_line(error)}") from error
