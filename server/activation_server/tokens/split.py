"""Divides a source's documents among the shards, before any is tokenized or packed."""

from collections.abc import Iterator
from dataclasses import dataclass

from activation_server.tokens.documents import START, Cursor, Document, Documents


@dataclass(frozen=True)
class Split:
    """Of every `shards` documents in the seeded order, this shard has the one at place `shard`."""

    shard: int = 0
    shards: int = 1


class SplitDocuments:
    def __init__(self, documents: Documents, split: Split) -> None:
        self.identity = documents.identity
        self._documents, self._split = documents, split

    def shuffled(self, key: int, start: Cursor) -> Iterator[tuple[Document, Cursor]]:
        """`start` must be `START`, or follow one of this shard's documents that is not empty."""
        until_turn = self._split.shard if start == START else self._split.shards - 1
        for document, cursor in self._documents.shuffled(key, start):
            if not until_turn:
                yield document, cursor
            if document.value is not None:  # An empty one takes no turn, so blank lines move nothing to another shard.
                until_turn = (until_turn - 1) % self._split.shards
