"""Reads a record of JSON or a row of a table by its own shape, whatever the records before it were."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from activation_server.errors import InputError
from activation_server.sources.conversations import answer_column
from activation_server.sources.documents import EMPTY, Document, find_column, matching_columns, read_record

_WORDS_OF_PROSE = 3


def read_by_shape(record: Mapping[str, Any], wanted: str | None, where: str) -> Document:
    """`wanted` is the source's `column`. A record whose data is somewhere else gives a document with a `fault`."""
    names = tuple(record)
    try:
        columns = _data_columns(names, wanted)
    except InputError:  # It has several columns of data.
        usual = matching_columns(names, wanted)
        columns = (find_column([name for name in usual if record[name] is not None] or usual[:1], wanted, where),)
    for column in columns:
        if record[column] is not None:
            return read_record(record[column], record, column, wanted, where)
    if columns and not any(map(_may_be_data, record.values())):
        return EMPTY
    filled = [name[:60] for name in names if record[name] is not None][:40]
    lack = f"but no column {wanted!r}." if wanted else "and none has a usual name."
    if columns:
        lack = f"but nothing in {columns[0]!r}, so its data may have another name."
    return Document(None, where, fault=f"it has the columns {filled}, {lack} Set column, or rename it in the file.")


@functools.lru_cache(1024)
def _data_columns(names: tuple[str, ...], wanted: str | None) -> tuple[str, ...]:
    """Those that may hold the data, the likeliest first."""
    usual = [find_column(names, wanted, "")] if matching_columns(names, wanted) else []
    answer = None if wanted else answer_column(names)
    return (*usual, *([answer] if answer else []))


def _may_be_data(cell: object) -> bool:
    """A table that was joined from two with different names has null in one column, and the data in another."""
    if isinstance(cell, str):
        return len(cell.split(maxsplit=_WORDS_OF_PROSE)) >= _WORDS_OF_PROSE
    return isinstance(cell, list | np.ndarray) and len(cell) > 0 and isinstance(cell[0], dict | int | np.integer)
