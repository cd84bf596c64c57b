"""The document buffer, which shuffles files that are read a part at a time."""

from collections import Counter
from collections.abc import Generator, Iterator
from contextlib import closing

from activation_server.randomness import derive_key, permutation, permuted_from
from activation_server.sources.block_index import BlockIndex
from activation_server.sources.documents import Bookmark, Document, Documents
from activation_server.sources.formats import DataFile
from activation_server.units import format_bytes

# The document buffer's bounds. Changing either changes the order.
BUFFER_BYTES = 16 << 20
BUFFER_DOCUMENTS = 65_536

Records = Generator[tuple[Document, tuple[int, int]], None, None]
"""Documents, each with its part's place in the order and the number of the part's records up to it."""


class StreamedFiles(Documents):
    """Files that are read in a seeded order, each from front to back, into the document buffer.

    The buffer is permuted and emptied whenever it is full. Nothing stays behind in it, so four numbers name any place:
    a fill, the part and the row at which that began, and how much of the fill has been taken.
    """

    _parts_are_sampled = False

    def __init__(self, files: list[DataFile], size: int | None = None, fits: bool = False) -> None:
        """`size` is `total_bytes`, and `fits` says that one fill holds every document."""
        self._files, self._size = files, size
        if not fits:
            self.shuffle = f"in the order of its files, mixed only within {format_bytes(BUFFER_BYTES)}"

    def total_bytes(self) -> int | None:
        return self._size

    def shuffled(self, key: int, start: Bookmark) -> Iterator[tuple[Document, Bookmark]]:
        fill, part, row, taken = start[:4]
        with closing(self._read(key, part, row)) as records:
            while True:
                buffer: list[Document] = []
                faults: Counter[int] = Counter()
                size, passed, cluster, following = 0, 0, 1, None
                for document, following in records:
                    if document.value is not None:
                        buffer.append(document)
                        size += document.size
                        if size >= BUFFER_BYTES or len(buffer) >= BUFFER_DOCUMENTS:
                            break
                        continue
                    # Documents with no value take no part in the order, so blank lines in a file do not change it.
                    passed += 1
                    if document.fault and self._parts_are_sampled:
                        faults[following[0]] += 1
                        cluster = max(cluster, faults[following[0]])
                    if passed > taken:
                        yield document, Bookmark(fill, part, row, passed, BUFFER_DOCUMENTS, cluster)
                if following is None:
                    return
                if self._parts_are_sampled:
                    cluster = max(cluster, len(buffer) // (following[0] - part + 1))
                order = permutation(derive_key(key, "buffer", fill), len(buffer)).tolist()
                for place in range(max(0, taken - passed), len(buffer)):
                    waiting = len(buffer) - place - 1
                    yield buffer[order[place]], Bookmark(fill, part, row, passed + place + 1, waiting, cluster)
                fill, (part, row), taken = fill + 1, following, 0

    def unshuffled(self) -> Records:
        """In an order that depends on no seed, and that fills no buffer."""
        return StreamedFiles._read(self, 0, 0, 0)

    def size_if_it_fits(self) -> int | None:
        """The documents' bytes, if one fill holds them all. It reads no more than one fill."""
        size = count = 0
        with closing(self.unshuffled()) as records:
            for document, _ in records:
                size += document.size
                count += document.value is not None or document.fault is not None
                if size >= BUFFER_BYTES or count > BUFFER_DOCUMENTS:
                    return None
        return size

    def _read(self, key: int, first: int, skip: int) -> Records:
        order = permutation(derive_key(key, "files"), len(self._files)).tolist()
        for place in range(first, len(order)):
            documents = self._files[order[place]].read(derive_key(key, "file", place), skip)
            for row, document in enumerate(documents, skip + 1):
                yield document, (place, row)
            skip = 0


class MixedFiles(StreamedFiles):
    """Files whose blocks are read in a seeded order into the document buffer, so that each fill samples all of them."""

    _parts_are_sampled = True

    def __init__(self, files: list[DataFile], index: BlockIndex) -> None:
        super().__init__(files, index.document_bytes)
        self._index = index
        self.shuffle = f"mixed as a whole, from {index.count:,} blocks"

    def _read(self, key: int, first: int, skip: int) -> Records:
        for place, number in enumerate(permuted_from(derive_key(key, "blocks"), self._index.count, first), first):
            for row, document in enumerate(self._index.read(number)[skip:], skip + 1):
                yield document, (place, row)
            skip = 0
