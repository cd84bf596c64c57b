"""Serves arrays of token ids as one table of rows."""

import bisect
import itertools

import numpy as np

from activation_server.config import Source
from activation_server.sources.documents import Document, make_document
from activation_server.sources.tables import IndexedDocuments
from activation_server.sources.tensor_files import Array, Ids, StoredArray, TensorReader
from activation_server.storage.local_file import LocalFile

_HELD_BYTES = 256 << 20


class _Matrix:
    """The rows of a matrix, or a flat array as one row."""

    def __init__(self, ids: Ids, label: str, first: int) -> None:
        """`first` is the number of its first row within its file."""
        self._ids, self._label, self._first = ids, label, first
        self._is_flat = len(ids.array.shape) == 1
        self.size = 1 if self._is_flat else ids.array.shape[0]
        self.width = ids.array.shape[-1]

    def row(self, index: int) -> Document:
        where, part = f"{self._label}, row {self._first + index},", slice(None) if self._is_flat else index
        if self._ids.mask is None:
            return Document(self._ids.array[part], where)
        return make_document(self._ids.array[part], "input_ids", where, self._ids.mask[part])


class _Flat:
    """A corpus laid end to end, as the sequences that one long row is divided into. Only one is read at a time."""

    def __init__(self, array: Array, label: str, seq_len: int, bos: int | None) -> None:
        self._array, self._label, self._bos = array, label, bos
        self._start = int(array[:1][0] == bos)
        self._room = max(1, seq_len - (bos is not None))
        self.size = -(-(array.shape[0] - self._start) // self._room)
        self.width = seq_len

    def row(self, index: int) -> Document:
        start = self._start + index * self._room
        ids = self._array[start : start + self._room]
        if self._bos is not None and ids[0] != self._bos:
            ids = np.concatenate(([self._bos], ids), dtype=np.int64, casting="unsafe")
        return Document(ids, f"{self._label}, from id {start},")


class Tensors(IndexedDocuments):
    """Files of token ids, read a row at a time."""

    def __init__(self, files: list[LocalFile], source: Source, identity: str) -> None:
        self.identity = identity
        reader = TensorReader(source)
        found = [(file.label, reader.find(file)) for file in files]
        arrays = [array for _, parts in found for ids in parts for array in (ids.array, ids.mask)]
        hold = sum(array.span for array in arrays if isinstance(array, StoredArray) and array.is_scattered)
        self._found = [(label, [_held(ids) if hold <= _HELD_BYTES else ids for ids in parts]) for label, parts in found]
        self.divide_flat(None, None)

    def divide_flat(self, seq_len: int | None, bos: int | None) -> None:
        """Makes a row of each sequence of a flat corpus. Until `seq_len` is known, the whole of it is one row."""
        self._parts: list[_Matrix | _Flat] = []
        for label, parts in self._found:
            first = 0
            for ids in parts:
                if seq_len and not ids.is_row and len(ids.array.shape) == 1 and ids.array.shape[0] > seq_len:
                    self._parts.append(_Flat(ids.array, label, seq_len, bos))
                else:
                    self._parts.append(_Matrix(ids, label, first))
                first += self._parts[-1].size
        self._firsts = [0, *itertools.accumulate(part.size for part in self._parts)]
        self.size = self._firsts[-1]

    def row(self, index: int) -> Document:
        part = bisect.bisect_right(self._firsts, index) - 1
        return self._parts[part].row(index - self._firsts[part])

    def length_range(self) -> tuple[int, int]:
        widths = [part.width for part in self._parts] or [0]
        return min(widths), max(widths)


def _held(ids: Ids) -> Ids:
    """With scattered arrays in memory."""

    def held(array: Array) -> Array:
        return array.whole() if isinstance(array, StoredArray) and array.is_scattered else array

    return Ids(held(ids.array), None if ids.mask is None else held(ids.mask), ids.is_row)
