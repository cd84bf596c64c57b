"""Serves arrays of token ids as one table of rows."""

import bisect
import functools
import itertools
from collections.abc import Callable

import numpy as np

from activation_server.config import Source
from activation_server.sources import tensor_files
from activation_server.sources.documents import Document, make_document
from activation_server.sources.tables import IndexedDocuments
from activation_server.sources.tensor_files import Ids
from activation_server.storage.local_file import LocalFile


@functools.lru_cache(256)
def _reopened(find: Callable[[], list[Ids]]) -> Ids:
    """Each of NumPy's maps holds a descriptor, and a source may have more files than can be open."""
    return find()[0]


class _Array:
    """One array of a file, with its mask."""

    def __init__(self, file: LocalFile, ids: Ids, source: Source) -> None:
        self.file, self.shape, self.is_row = file, ids.array.shape, ids.is_row
        self._held = None if isinstance(ids.array, np.memmap) else ids
        self._find = functools.partial(tensor_files.find_ids, file, source) if self._held is None else None

    def take(self, part: int | slice) -> tuple[np.ndarray, np.ndarray | None]:
        """A copy of a row or a slice, and of its mask."""

        def copy() -> tuple[np.ndarray, np.ndarray | None]:
            array, mask, _ = self._held or _reopened(self._find)
            return np.array(array[part]), None if mask is None else np.array(mask[part])

        return self.file.unchanged(copy)


class _Matrix:
    """The rows of a matrix, or a flat array as one row."""

    def __init__(self, array: _Array, first: int) -> None:
        """`first` is the number of its first row within its file."""
        self._array, self._first = array, first
        self._is_flat = len(array.shape) == 1
        self.size = 1 if self._is_flat else array.shape[0]
        self.width = array.shape[-1]

    def row(self, index: int) -> Document:
        where = f"{self._array.file.label}, row {self._first + index},"
        ids, mask = self._array.take(slice(None) if self._is_flat else index)
        return Document(ids, where) if mask is None else make_document(ids, "input_ids", where, mask)


class _Flat:
    """A corpus laid end to end, as the sequences that one long row is divided into. Only one is read at a time."""

    def __init__(self, array: _Array, seq_len: int, bos: int | None) -> None:
        self._array, self._bos = array, bos
        self._start = int(array.take(slice(1))[0][0] == bos)
        self._room = max(1, seq_len - (bos is not None))
        self.size = -(-(array.shape[0] - self._start) // self._room)
        self.width = seq_len

    def row(self, index: int) -> Document:
        start = self._start + index * self._room
        ids, _ = self._array.take(slice(start, start + self._room))
        if self._bos is not None and ids[0] != self._bos:
            ids = np.concatenate(([self._bos], ids), dtype=np.int64, casting="unsafe")
        return Document(ids, f"{self._array.file.label}, from id {start},")


class Tensors(IndexedDocuments):
    """Files of token ids, read a row at a time."""

    def __init__(self, files: list[LocalFile], source: Source) -> None:
        self._files: list[list[_Array]] = []
        unpacked = 0
        for file in files:
            found = tensor_files.find_ids(file, source)
            self._files.append([_Array(file, ids, source) for ids in found])
            if file.path.suffix.lower() == ".npz" and not isinstance(found[0].array, np.memmap):
                unpacked += sum(array.nbytes for array in found[0][:2] if array is not None)
            if unpacked > tensor_files.UNPACKED_BYTES:
                raise tensor_files.too_much_unpacked(file)
        self.divide_flat(None, None)

    def divide_flat(self, seq_len: int | None, bos: int | None) -> None:
        """Makes a row of each sequence of a flat corpus. Until `seq_len` is known, the whole of it is one row."""
        self._parts: list[_Matrix | _Flat] = []
        for arrays in self._files:
            first = 0
            for array in arrays:
                if seq_len and not array.is_row and len(array.shape) == 1 and array.shape[0] > seq_len:
                    self._parts.append(_Flat(array, seq_len, bos))
                else:
                    self._parts.append(_Matrix(array, first))
                first += self._parts[-1].size
        self._firsts = [0, *itertools.accumulate(part.size for part in self._parts)]
        self.size = self._firsts[-1]

    def row(self, index: int) -> Document:
        part = bisect.bisect_right(self._firsts, index) - 1
        return self._parts[part].row(index - self._firsts[part])

    def length_range(self) -> tuple[int, int]:
        widths = [part.width for part in self._parts] or [0]
        return min(widths), max(widths)
