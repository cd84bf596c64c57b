"""Reads Parquet and Arrow files with pyarrow, which is slow to import. So import this module only where it is used."""

import itertools
from collections.abc import Iterable, Iterator
from typing import IO, Any

import pyarrow as pa
import pyarrow.ipc
import pyarrow.parquet

from activation_server.errors import InputError
from activation_server.randomness import permutation
from activation_server.sources.conversations import from_arrow
from activation_server.sources.documents import (
    MAX_CHARACTERS,
    Document,
    find_column,
    may_have_turns,
    other_columns,
    read_record,
    too_long,
)
from activation_server.sources.messages import ROLE_KEYS
from activation_server.sources.records import read_by_shape

Batches = Iterator[tuple[Any, int]]
"""Record batches, each with the number of its first row in its file."""

_BATCH_ROWS = 256


def parquet_batches(file: IO[bytes], label: str, wanted: str | None, key: int | None, skip: int) -> Batches:
    """The rows after the first `skip`, with the row groups in the order that `key` gives, or else in the file's."""
    # With a buffer size, even a huge row group is read a page at a time.
    parquet = pyarrow.parquet.ParquetFile(file, buffer_size=4 << 20, pre_buffer=False)
    schema = parquet.schema_arrow
    column = find_column(schema.names, wanted, label)
    groups = [parquet.metadata.row_group(number) for number in range(parquet.num_row_groups)]
    firsts = [0, *itertools.accumulate(group.num_rows for group in groups)]
    for number in range(len(groups)) if key is None else permutation(key, len(groups)).tolist():
        group = groups[number]
        if skip < group.num_rows:
            chunks = map(group.column, range(group.num_columns))
            own = [chunk.statistics for chunk in chunks if chunk.path_in_schema.partition(".")[0] == column]
            has_nulls = any(statistics is None or statistics.null_count != 0 for statistics in own)
            columns = _wanted_columns(schema, column, has_nulls)
            batches = parquet.iter_batches(_BATCH_ROWS, [number], columns, use_threads=False)
            yield from _numbered(batches, firsts[number], skip)
        skip = max(0, skip - group.num_rows)


def arrow_batches(file: IO[bytes], skip: int) -> Batches:
    is_stream = True
    if file.seekable():  # The file format, which is also Feather's, is read from its end.
        is_stream = file.read(6) != b"ARROW1"
        file.seek(0)
    reader = pyarrow.ipc.open_stream(file) if is_stream else pyarrow.ipc.open_file(file)
    return _numbered(reader if is_stream else map(reader.get_batch, range(reader.num_record_batches)), 0, skip)


def read_batch(batch: Any, label: str, first: int, wanted: str | None) -> Iterator[Document]:
    """A document for each row. None of them shares memory with the batch."""
    column = find_column(batch.schema.names, wanted, label)
    arrays = {name: batch.column(name) for name in _narrowed(batch, column).schema.names}
    for index in range(len(batch)):
        where = f"{label}, row {first + index},"
        values = {name: _value(array[index], where) for name, array in arrays.items()}
        record = {name: from_arrow(value, arrays[name].type) for name, value in values.items()}
        if values[column] is None:
            yield read_by_shape(record, wanted, where)
        else:
            yield read_record(values[column], record, column, wanted, where)


def cut_batches(batches: Batches, label: str, wanted: str | None, size: int) -> Iterator[tuple[bytes, int]]:
    """The rows as Arrow streams of about `size` bytes, each with the number of its first row."""
    for whole, first in batches:
        batch = _narrowed(whole, find_column(whole.schema.names, wanted, label))
        # A slice of a dictionary or of views would be written with all of the batch's text.
        batch = batch.cast(pa.schema([field.with_type(_plain_type(field.type)) for field in batch.schema]))
        rows = max(1, size * len(batch) // max(1, batch.nbytes))
        for start in range(0, len(batch), rows):
            sink = pa.BufferOutputStream()
            with pyarrow.ipc.new_stream(sink, batch.schema) as writer:
                writer.write_batch(batch.slice(start, rows))
            yield sink.getvalue().to_pybytes(), first + start


def read_block(block: bytes, label: str, first: int, wanted: str | None) -> Iterator[Document]:
    return read_batch(pyarrow.ipc.open_stream(block).read_next_batch(), label, first, wanted)


def _wanted_columns(schema: Any, column: str, has_nulls: bool) -> list[str]:
    """Where `column` is null, a row's data may be in any other column of text or of lists."""
    sides = other_columns(schema.names, column)
    texts = [field.name for field in schema if has_nulls and _is_text_or_list(field.type)]
    turns = [field.name for field in schema if may_have_turns(column) and _has_roles(field.type)]
    return list(dict.fromkeys([column, *sides, *texts, *turns]))


def _narrowed(batch: Any, column: str) -> Any:
    return batch.select(_wanted_columns(batch.schema, column, batch.column(column).null_count > 0))


def _is_text_or_list(kind: Any) -> bool:
    return _plain_type(kind) in (pa.string(), pa.large_string()) or isinstance(kind, pa.ListType | pa.LargeListType)


def _has_roles(kind: Any) -> bool:
    """Whether it is the type of a message, or of a list of them."""
    kind = getattr(kind, "value_type", kind)
    return pa.types.is_struct(kind) and any(field.name in ROLE_KEYS for field in kind)


def _plain_type(kind: Any) -> Any:
    if pa.types.is_dictionary(kind):
        return kind.value_type
    return {pa.string_view().id: pa.large_string(), pa.binary_view().id: pa.large_binary()}.get(kind.id, kind)


def _numbered(batches: Iterable[Any], first: int, skip: int) -> Batches:
    for batch in batches:
        if skip < len(batch):
            yield batch.slice(skip), first + skip
        first, skip = first + len(batch), max(0, skip - len(batch))


def _value(cell: Any, where: str) -> object:
    """A list of integers as an array, which is far cheaper than a Python list; anything else as Python's value."""
    items = cell.values if isinstance(cell, pa.ListScalar) else None
    if items is not None and pa.types.is_integer(items.type) and not items.null_count:
        return items.to_numpy().copy()
    if isinstance(cell, pa.BinaryScalar) and cell.is_valid and cell.as_buffer().size > 4 * MAX_CHARACTERS:
        raise too_long(where)
    value = cell.as_py()
    try:
        return value.decode() if isinstance(value, bytes) else value  # Some writers do not mark a column as text.
    except UnicodeDecodeError as error:
        raise InputError(f"{where} has bytes that are not UTF-8 text. Set column to a column of text.") from error
