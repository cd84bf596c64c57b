"""Shuffles files that can only be read from front to back."""

import itertools
import logging
from collections.abc import Generator, Iterator
from contextlib import closing

from activation_server.randomness import derive_key, permutation
from activation_server.sources.documents import EMPTY, Bookmark, Document
from activation_server.sources.formats import NO_COLUMN, DataFile
from activation_server.storage import outages
from activation_server.storage.hub_client import HUB

logger = logging.getLogger(__name__)

# The shuffle buffer's bounds. Changing either changes the order.
BUFFER_BYTES = 16 << 20
BUFFER_DOCUMENTS = 65_536
_SUSPICIOUSLY_EMPTY = 10_000


class StreamedFiles:
    """Reads the files in a seeded order into a buffer, which is permuted and emptied whenever it is full.

    Nothing stays behind in the buffer, so four numbers name any place: a fill, the file and the row at which it began,
    and how much of it has been taken.
    """

    tokenizer: str | None = None
    """The tokenizer that the data's own metadata names."""

    def __init__(self, files: list[DataFile], identity: str) -> None:
        self._files = files
        self.identity = identity

    def shuffled(self, key: int, start: Bookmark) -> Iterator[tuple[Document, Bookmark]]:
        fill, file, row, taken = start
        with closing(self._read(key, file, row)) as documents:
            while True:
                buffer, empty, lacking, following = _fill(documents, self._files[0].source.label)
                if following is None:
                    return
                # Empty documents take no part in the order, so blank lines in a file do not change it.
                order = permutation(derive_key(key, "buffer", fill), len(buffer)).tolist()
                for place in range(taken, empty + len(buffer)):
                    skipped = NO_COLUMN if place < lacking else EMPTY
                    yield skipped if place < empty else buffer[order[place - empty]], (fill, file, row, place + 1)
                fill, (file, row), taken = fill + 1, following, 0
                buffer.clear()

    def unshuffled(self) -> Iterator[tuple[Document, tuple[int, int]]]:
        """In an order that depends on no seed, and that fills no buffer."""
        return self._read(0, 0, 0)

    def _read(self, key: int, first: int, skip: int) -> Generator[tuple[Document, tuple[int, int]], None, None]:
        order = permutation(derive_key(key, "files"), len(self._files)).tolist()
        for place in range(first, len(order)):
            file, file_key = self._files[order[place]], derive_key(key, "file", place)
            documents = _resuming(file, file_key, skip) if file.url.startswith("hf://") else file.read(file_key, skip)
            for row, document in enumerate(documents, skip + 1):
                yield document, (place, row)
            skip = 0


def _resuming(file: DataFile, key: int, skip: int) -> Iterator[Document]:
    """Reopens the file after its last document when a download breaks off, which no retry of one request can mend."""

    def reopen() -> Iterator[Document]:
        documents = file.read(key, skip)
        return itertools.chain(list(itertools.islice(documents, 1)), documents)

    while True:
        documents = outages.retry(HUB, reopen)
        try:
            for document in documents:
                skip += 1
                yield document
            return
        except Exception as error:
            if not outages.can_pass(error):
                raise


def _fill(
    documents: Iterator[tuple[Document, tuple[int, int]]], label: str
) -> tuple[list[Document], int, int, tuple[int, int] | None]:
    """The documents of one fill, how many empty ones it passed, how many of those lacked the column, and where the
    next fill begins (None at the end)."""
    buffer: list[Document] = []
    size = empty = lacking = 0
    following = None
    for document, following in documents:  # noqa: B007
        if document is EMPTY or document is NO_COLUMN:
            empty += 1
            lacking += document is NO_COLUMN
            if empty == _SUSPICIOUSLY_EMPTY and not buffer:
                logger.warning("%s has given %d empty documents and no other. Check its column.", label, empty)
            continue
        buffer.append(document)
        size += document.size
        if size >= BUFFER_BYTES or len(buffer) >= BUFFER_DOCUMENTS:
            break
    return buffer, empty, lacking, following
