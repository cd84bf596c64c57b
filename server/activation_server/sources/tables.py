"""Sources whose rows can be read in any order, and so are shuffled wholly."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Iterator

import numpy as np

from activation_server.randomness import permuted
from activation_server.sources.documents import Bookmark, Document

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
    tokenizer: str | None = None
    """The tokenizer that the data's own metadata names."""

    @abstractmethod
    def row(self, index: int) -> Document: ...

    def length_range(self) -> tuple[int, int] | None:
        """The lengths of the shortest and the longest row, if the rows are token ids."""
        return None

    def shuffled(self, key: int, start: Bookmark) -> Iterator[tuple[Document, Bookmark]]:
        order = Order(key, self.size)
        for place in range(start[0], self.size):
            yield self.row(order[place]), (place + 1, 0, 0, 0)
