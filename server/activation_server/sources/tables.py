"""Sources whose rows can be read in any order, and so are shuffled wholly."""

import itertools
from abc import abstractmethod
from collections.abc import Iterator

from activation_server.randomness import permuted_from
from activation_server.sources.documents import Bookmark, Document, Documents

_SAMPLED_ROWS = 2048
_SAMPLED_BYTES = 8 << 20


class IndexedDocuments(Documents):
    """A source with numbered rows, any of which can be read at once."""

    size: int

    @abstractmethod
    def row(self, index: int) -> Document: ...

    def length_range(self) -> tuple[int, int] | None:
        """The lengths of the shortest and the longest row, if the rows are token ids."""
        return None

    def shuffled(self, key: int, start: Bookmark) -> Iterator[tuple[Document, Bookmark]]:
        for taken, index in enumerate(permuted_from(key, self.size, start.taken), start.taken + 1):
            yield self.row(index), Bookmark(taken=taken)

    def total_bytes(self) -> int:
        rows = size = 0
        for document, _ in itertools.islice(self.shuffled(0, Bookmark()), _SAMPLED_ROWS):
            rows, size = rows + 1, size + document.size
            if size >= _SAMPLED_BYTES:
                break
        return size * self.size // max(1, rows)
