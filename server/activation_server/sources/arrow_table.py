"""Reads single rows of a `save_to_disk` folder's Arrow files, without keeping the files mapped.

Arrow's own readers either map a file or read a thousand rows to give one. So the place of each column's buffers is
noted once, and a row is put together from the few bytes of each buffer that are its own.
"""

import bisect
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute

from activation_server.config import Source
from activation_server.errors import InputError, one_line
from activation_server.sources.documents import Document, find_column, other_columns, read_record
from activation_server.sources.formats import arrow_cell, arrow_record
from activation_server.sources.tables import IndexedDocuments
from activation_server.storage.local_file import LocalFile

_LISTS = (pa.ListType, pa.LargeListType)
_STRINGS = {kind.id for kind in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())}
_LARGE = {kind.id for kind in (pa.large_string(), pa.large_binary(), pa.large_list(pa.null()))}


@dataclass(frozen=True, slots=True)
class _Chunk:
    """One column of one record batch."""

    file: LocalFile
    name: str
    type: Any
    rows: int
    nulls: int
    buffers: list[int | None] | None
    """Each buffer's offset in the file, in the order of `Array.buffers`. None if rows cannot be read singly."""
    stream: tuple[range, range]
    """The bytes of the schema and of the batch, which together are an Arrow stream."""

    def cell(self, row: int) -> Any:
        if self.buffers is None:
            return self._whole()[row]
        return _read_array(self.file, self.type, iter(self.buffers), row, row + 1)[0]

    def lengths(self) -> np.ndarray:
        """Of a column of lists."""
        if isinstance(self.type, pa.FixedSizeListType):
            return np.array([self.type.list_size])
        if self.buffers is None:
            return pyarrow.compute.list_value_length(self._whole()).to_numpy()
        return np.diff(_read_bounds(self.file, self.type, self.buffers[1], 0, self.rows))

    def _whole(self) -> Any:
        stream = b"".join(self.file.read(part.start, len(part)) for part in self.stream)
        return pa.ipc.open_stream(stream).read_next_batch().column(self.name)


class SavedTable(IndexedDocuments):
    """The rows of one split, in the order of its files."""

    def __init__(self, features: Any, files: list[LocalFile], source: Source, identity: str) -> None:
        """`features` are the `datasets.Dataset`'s."""
        self.identity = identity
        self._label, self._features, self._wanted = source.label, features, source.column
        self._name = find_column(list(features), source.column, source.label)
        names = [self._name, *other_columns(list(features), self._name)]
        self._batches = [batch for file in files for batch in _find_batches(file, names)]
        self._firsts = [0, *itertools.accumulate(batch[0].rows for batch in self._batches)]
        self.size = self._firsts[-1]
        items = getattr(features.arrow_schema.field(self._name).type, "value_type", None)
        self._holds_ids = items is not None and pa.types.is_integer(items)

    def row(self, index: int) -> Document:
        batch = bisect.bisect_right(self._firsts, index) - 1
        cells = {chunk.name: chunk.cell(index - self._firsts[batch]) for chunk in self._batches[batch]}
        cell = cells[self._name]
        value = arrow_cell(cell) if self._holds_ids else self._features.decode_column([cell.as_py()], self._name)[0]
        return read_record(value, arrow_record(cells), self._name, self._wanted, f"{self._label}, row {index},")

    def length_range(self) -> tuple[int, int] | None:
        chunks = [batch[0] for batch in self._batches]
        if not self._holds_ids or not chunks or any(chunk.nulls for chunk in chunks):
            return None
        extremes = [int(end) for lengths in map(_Chunk.lengths, chunks) for end in (lengths.min(), lengths.max())]
        return min(extremes), max(extremes)


def _find_batches(file: LocalFile, names: list[str]) -> list[list[_Chunk]]:
    """The map is only for this moment, in which it lets Arrow pass over the rows unread."""
    batches = []
    try:
        with pa.memory_map(str(file.path)) as mapped:
            whole = mapped.read_buffer()
            stream = pa.BufferReader(whole)
            reader = pa.ipc.open_stream(stream)
            schema = message = range(stream.tell())
            for batch in reader:
                message = range(message.stop, stream.tell())
                if len(batch):
                    batches.append([_chunk(file, whole, name, batch.column(name), (schema, message)) for name in names])
    except (pa.ArrowException, KeyError, OSError) as error:
        raise InputError(f"{file.label} cannot be read as arrow: {one_line(error)}") from error
    finally:
        file.check()
    return batches


def _chunk(file: LocalFile, whole: Any, name: str, array: Any, stream: tuple[range, range]) -> _Chunk:
    buffers = [buffer.address - whole.address if buffer and buffer.size else None for buffer in array.buffers()]
    in_file = all(offset is None or offset in stream[1] for offset in buffers)  # Compressed ones are not.
    places = buffers if in_file and _is_plain(array.type) else None
    return _Chunk(file, name, array.type, len(array), array.null_count, places, stream)


def _is_plain(kind: Any) -> bool:
    """Whether `_read_array` knows its layout."""
    if isinstance(kind, pa.BaseExtensionType):
        return _is_plain(kind.storage_type)
    if isinstance(kind, (*_LISTS, pa.FixedSizeListType, pa.StructType)):
        return all(_is_plain(kind.field(index).type) for index in range(kind.num_fields))
    return kind.id in _STRINGS or pa.types.is_primitive(kind) or pa.types.is_null(kind)


def _read_array(file: LocalFile, kind: Any, buffers: Iterator[Any], start: int, stop: int) -> Any:
    """Elements `start` to `stop`, by Arrow's columnar format. It takes this type's buffers from `buffers`."""
    if isinstance(kind, pa.BaseExtensionType):
        return pa.ExtensionArray.from_storage(kind, _read_array(file, kind.storage_type, buffers, start, stop))
    own, children = [_read_bits(file, next(buffers), start, stop)], None
    if pa.types.is_null(kind):
        return pa.nulls(stop - start)
    if isinstance(kind, pa.StructType):
        children = [_read_array(file, field.type, buffers, start, stop) for field in kind]
    elif isinstance(kind, pa.FixedSizeListType):
        children = [_read_array(file, kind.value_type, buffers, start * kind.list_size, stop * kind.list_size)]
    elif isinstance(kind, _LISTS) or kind.id in _STRINGS:
        bounds = _read_bounds(file, kind, next(buffers), start, stop)
        first, last = int(bounds[0]), int(bounds[-1])
        own.append(pa.py_buffer(bounds - bounds[0]))
        if isinstance(kind, _LISTS):
            children = [_read_array(file, kind.value_type, buffers, first, last)]
        else:
            own.append(_read_bytes(file, next(buffers), first, last))
    elif pa.types.is_boolean(kind):
        own.append(_read_bits(file, next(buffers), start, stop))
    else:
        own.append(_read_bytes(file, next(buffers), start * kind.byte_width, stop * kind.byte_width))
    return pa.Array.from_buffers(kind, stop - start, own, children=children)


def _read_bytes(file: LocalFile, offset: int | None, start: int, stop: int) -> Any:
    return pa.py_buffer(b"" if offset is None else file.read(offset + start, stop - start))


def _read_bits(file: LocalFile, offset: int | None, start: int, stop: int) -> Any:
    if offset is None:
        return None
    packed = np.frombuffer(_read_bytes(file, offset, start // 8, -(-stop // 8)), np.uint8)
    return pa.py_buffer(np.packbits(np.unpackbits(packed, bitorder="little")[start % 8 :], bitorder="little"))


def _read_bounds(file: LocalFile, kind: Any, offset: int | None, start: int, stop: int) -> np.ndarray:
    """Where each list or string begins among the values, and where the last ends."""
    width = 8 if kind.id in _LARGE else 4
    if start == stop:
        return np.zeros(1, f"<i{width}")
    return np.frombuffer(_read_bytes(file, offset, start * width, (stop + 1) * width), f"<i{width}")
