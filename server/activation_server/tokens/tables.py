"""Sources whose rows can be read in any order, and so are shuffled wholly."""

import bisect
import functools
import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from activation_server.errors import InputError, one_line
from activation_server.randomness import permuted
from activation_server.tokens.documents import Cursor, Document

_BLOCK = 1024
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

    @abstractmethod
    def row(self, index: int) -> Document: ...

    def widths(self) -> tuple[int, int] | None:
        """The lengths of the shortest and the longest row, if the rows are token ids."""
        return None

    def shuffled(self, key: int, start: Cursor) -> Iterator[tuple[Document, Cursor]]:
        order = Order(key, self.size)
        for place in range(start[0], self.size):
            yield self.row(order[place]), (place + 1, 0, 0, 0)


class Tensors(IndexedDocuments):
    """Memory-mapped .npy and .pt files of shape [sequences, tokens]."""

    def __init__(self, paths: list[Path], identity: str) -> None:
        self.identity = identity
        self._labels = [f"data file {str(path)!r}" for path in paths]
        self._arrays = [_map_tensor(path, label) for path, label in zip(paths, self._labels, strict=True)]
        self._firsts = [0, *itertools.accumulate(len(array) for array in self._arrays)]
        self.size = self._firsts[-1]

    def row(self, index: int) -> Document:
        file = bisect.bisect_right(self._firsts, index) - 1
        row = index - self._firsts[file]
        return Document(self._arrays[file][row], f"{self._labels[file]}, row {row},")

    def widths(self) -> tuple[int, int]:
        widths = [array.shape[1] for array in self._arrays]
        return min(widths), max(widths)


def _map_tensor(path: Path, label: str) -> np.ndarray:
    array = _map_npy(path, label) if path.suffix.lower() == ".npy" else _map_pt(path, label)
    if array.ndim != 2:
        raise InputError(f"{label} has shape {list(array.shape)}. Reshape it to [sequences, tokens].")
    if array.dtype.kind not in "iu":
        raise InputError(f"{label} holds {array.dtype}. Save token ids as integers.")
    return array


def _map_npy(path: Path, label: str) -> np.ndarray:
    try:
        return np.asarray(np.lib.format.open_memmap(path, mode="r"))
    except (OSError, ValueError) as error:
        raise InputError(
            f"{label} cannot be read ({one_line(error)}). Save one whole, uncompressed array with numpy.save."
        ) from error


def _map_pt(path: Path, label: str) -> np.ndarray:
    import torch

    advice = "Save one integer tensor, and nothing else, with torch.save."
    try:
        tensor = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except Exception as error:  # Its text is not quoted, because it suggests turning weights_only off.
        raise InputError(
            f"{label} is damaged, in torch's old format, or holds more than tensors ({type(error).__name__}). {advice}"
        ) from error
    if not isinstance(tensor, torch.Tensor):
        raise InputError(f"{label} holds a {type(tensor).__name__}. {advice}")
    if tensor.is_floating_point() or tensor.layout != torch.strided:
        raise InputError(f"{label} holds {tensor.dtype} in layout {tensor.layout}. {advice}")
    return tensor.numpy()
