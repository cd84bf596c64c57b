"""Sources whose rows can be read in any order, and so are shuffled wholly."""

import bisect
import functools
import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from activation_server.errors import InputError, one_line
from activation_server.randomness import permuted
from activation_server.storage.local_file import LocalFile
from activation_server.storage.torch_file import TorchFile
from activation_server.tokens.sources.documents import Bookmark, Document

_BLOCK = 1024
_HELD_BYTES = 256 << 20
_CACHED_BLOCKS = 8192


class Order:
    """A seeded permutation of any size. It is computed in blocks, because one entry costs nearly as much as many."""

    def __init__(self, key: int, size: int) -> None:
        @functools.lru_cache(_CACHED_BLOCKS)
        def block(number: int) -> np.ndarray:
            return permuted(key, size, np.arange(number * _BLOCK, min(size, (number + 1) * _BLOCK)))

        self._block = block

    def __getitem__(self, index: int) -> int:
        return int(self._block(index // _BLOCK)[index % _BLOCK])


class IndexedDocuments(ABC):
    identity: str
    size: int
    corrects_records = False

    @abstractmethod
    def row(self, index: int) -> Document: ...

    def widths(self) -> tuple[int, int] | None:
        """The lengths of the shortest and the longest row, if the rows are token ids."""
        return None

    def shuffled(self, key: int, start: Bookmark) -> Iterator[tuple[Document, Bookmark]]:
        order = Order(key, self.size)
        for place in range(start[0], self.size):
            yield self.row(order[place]).as_read(self.corrects_records), (place + 1, 0, 0, 0)


@dataclass(frozen=True)
class _Array:
    """Where an array's elements are in its file."""

    file: LocalFile
    offset: int
    dtype: np.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    """In bytes."""

    @property
    def is_scattered(self) -> bool:
        """A row's ids do not lie together, as in a transposed array, so each takes a read of its own."""
        return self.strides[1] != self.dtype.itemsize

    def __getitem__(self, row: int) -> np.ndarray:
        start, size, width = self.offset + row * self.strides[0], self.dtype.itemsize, self.shape[1]
        if self.is_scattered:
            offsets = [start + column * self.strides[1] for column in range(width)]
            return np.frombuffer(self.file.gather(offsets, size), self.dtype)
        return np.frombuffer(self.file.read(start, width * size), self.dtype)

    def whole(self) -> np.ndarray:
        return np.ndarray(self.shape, self.dtype, self.file.read(0, self.file.size), self.offset, self.strides)


class Tensors(IndexedDocuments):
    """.npy and .pt files of shape [sequences, tokens], read a row at a time."""

    def __init__(self, files: list[LocalFile], identity: str) -> None:
        self.identity = identity
        self._labels = [file.label for file in files]
        arrays = [_find_array(file) for file in files]
        hold = sum(array.file.size for array in arrays if array.is_scattered) <= _HELD_BYTES
        self._arrays: list[_Array | np.ndarray] = [
            array.whole() if hold and array.is_scattered else array for array in arrays
        ]
        self._firsts = [0, *itertools.accumulate(array.shape[0] for array in self._arrays)]
        self.size = self._firsts[-1]

    def row(self, index: int) -> Document:
        file = bisect.bisect_right(self._firsts, index) - 1
        row = index - self._firsts[file]
        return Document(self._arrays[file][row], f"{self._labels[file]}, row {row},")

    def widths(self) -> tuple[int, int]:
        widths = [array.shape[1] for array in self._arrays]
        return min(widths), max(widths)


def _find_array(file: LocalFile) -> _Array:
    try:
        array = _find_npy(file) if file.path.suffix.lower() == ".npy" else _find_pt(file)
    except InputError:
        file.check()  # A change would otherwise pass for damage.
        raise
    if len(array.shape) != 2:
        raise InputError(f"{file.label} has shape {list(array.shape)}. Reshape it to [sequences, tokens].")
    if array.dtype.kind not in "iu":
        raise InputError(f"{file.label} holds {array.dtype}. Save token ids as integers.")
    return array


def _find_npy(file: LocalFile) -> _Array:
    try:  # NumPy reads the header and checks the file's length. The map is dropped untouched.
        array = np.lib.format.open_memmap(file.path, mode="r")
    except (OSError, ValueError) as error:
        raise InputError(
            f"{file.label} cannot be read ({one_line(error)}). Save one whole, uncompressed array with numpy.save."
        ) from error
    file.check()
    return _Array(file, array.offset, array.dtype, array.shape, array.strides)


def _find_pt(file: LocalFile) -> _Array:
    import torch

    label, advice = file.label, "Save one integer tensor, and nothing else, with torch.save."
    try:
        saved = TorchFile(file)
    except Exception as error:  # Its text is not quoted, because it suggests turning weights_only off.
        raise InputError(
            f"{label} is damaged, in torch's old format, or holds more than tensors ({type(error).__name__}). {advice}"
        ) from error
    tensor = saved.content
    if not isinstance(tensor, torch.Tensor):
        raise InputError(f"{label} holds a {type(tensor).__name__}. {advice}")
    if tensor.is_floating_point() or tensor.layout != torch.strided:
        raise InputError(f"{label} holds {tensor.dtype} in layout {tensor.layout}. {advice}")
    if (offset := saved.offset(tensor)) is None:
        raise InputError(f"{label} was repacked after it was saved. {advice}")
    dtype = torch.empty(0, dtype=tensor.dtype).numpy().dtype
    return _Array(file, offset, dtype, tuple(tensor.shape), tuple(dtype.itemsize * step for step in tensor.stride()))
