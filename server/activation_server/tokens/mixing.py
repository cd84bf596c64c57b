"""Draws sequences from each source in turn, by weight. Its whole state is a small JSON value."""

import logging
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np

from activation_server.randomness import derive_key, permutation
from activation_server.sources.documents import START, Bookmark, Document, Documents
from activation_server.sources.formats import NO_COLUMN
from activation_server.tokens.sequencer import Segment, Sequencer
from activation_server.tokens.sequences import TokenSequence
from activation_server.tokens.tally import LARGE_SHARE, REMEDIES, Tally

logger = logging.getLogger(__name__)

# A bundle is the documents that are tokenized in one call, and whose sequences are shuffled together.
# Changing either bound changes the order.
BUNDLE_BYTES = 512 << 10
BUNDLE_DOCUMENTS = 4096


def order_key(seed: int, source: int, lap: int) -> int:
    """Orders a source's documents, for one lap through them."""
    return derive_key(seed, "documents", source, lap)


def shares(weights: Sequence[float]) -> list[float]:
    total = math.fsum(weights)  # `sum` rounds differently from Python 3.12 on.
    return [weight / total for weight in weights]


def furthest_behind(kept: Sequence[int], shares: Sequence[float]) -> int:
    """The source that is the most tokens short of its share. One that has given nothing comes first, so that a fault
    in any source is met at the start."""
    if 0 in kept:
        return kept.index(0)
    total = sum(kept)
    return max(range(len(kept)), key=lambda index: shares[index] * total - kept[index])


@dataclass(frozen=True)
class _Mark:
    """Where a bundle begins."""

    lap: int = 0
    bundle: int = 0
    cursor: Bookmark = START
    """Token logs store it under this name."""
    tail: list[int] = field(default_factory=list)


class SourceReader:
    """One source's sequences, in order."""

    def __init__(self, documents: Documents, sequencer: Sequencer, seed: int, index: int, held_out: set[bytes]) -> None:
        self.source = sequencer.source
        self.counts: Counter[str] = Counter()
        self.kept = 0
        self._read_documents: int | None = 0
        self._unreported = ["documents_rejected_by_template", "documents_shortened_by_template"]
        self._documents, self._sequencer, self._held_out = documents, sequencer, held_out
        self._seed, self._index = seed, index
        self._mark = _Mark()
        self._taken = 0
        self._kept_before_lap = 0
        self._segments = self._read(resumed=False)

    def state(self) -> dict[str, Any]:
        return {
            "mark": asdict(self._mark),
            "taken": self._taken,
            "kept": self.kept,
            "kept_before_lap": self._kept_before_lap,
            "counts": dict(self.counts),
            "documents": self._read_documents,
        }

    def tally(self) -> Tally:
        return Tally(self._read_documents, self.kept, +self.counts)

    def restore(self, state: dict[str, Any]) -> None:
        self._mark = _Mark(**{**state["mark"], "cursor": tuple(state["mark"]["cursor"])})
        self._taken, self.kept, self._kept_before_lap = state["taken"], state["kept"], state["kept_before_lap"]
        self.counts, self._read_documents = Counter(state["counts"]), state.get("documents")
        self._sequencer.has_accepted |= self.kept > 0
        self._segments = self._read(resumed=self._taken > 0)

    def next(self) -> TokenSequence | None:
        for segment in self._segments:
            sequence = self._sequencer.mask(segment, self.counts)
            if kept := int(np.count_nonzero(sequence.keep)):
                self.kept += kept
                return sequence
        return None

    def _read(self, resumed: bool) -> Iterator[Segment]:
        while True:
            key = order_key(self._seed, self._index, self._mark.lap)
            documents = self._documents.shuffled(key, self._mark.cursor)
            while True:
                # The bundle that a saved state was in the middle of is divided again, but was counted before.
                segments, following = self._divide_bundle(documents, Counter() if resumed else self.counts)
                resumed = False
                self._report_shares()
                order = permutation(derive_key(key, "bundle", self._mark.bundle), len(segments))
                for place in order[self._taken :].tolist():
                    self._taken += 1
                    yield segments[place]
                if following is None:
                    break
                self._mark, self._taken = following, 0
            if self.kept == self._kept_before_lap:
                raise self._sequencer.nothing_to_serve(self.counts)
            if not self.source.repeat:
                return
            self._mark, self._taken, self._kept_before_lap = _Mark(self._mark.lap + 1), 0, self.kept

    def _report_shares(self) -> None:
        tally = self.tally()
        for cause in [cause for cause in self._unreported if (tally.share(cause) or 0) >= LARGE_SHARE]:
            self._unreported.remove(cause)
            logger.warning(
                "%s: %s is %.0f%% of the %d documents read so far. %s",
                *(self.source.label, cause, 100 * (tally.share(cause) or 0), tally.documents, REMEDIES[cause]),
            )

    def _divide_bundle(
        self, documents: Iterator[tuple[Document, Bookmark]], counts: Counter[str]
    ) -> tuple[list[Segment], _Mark | None]:
        """The segments of the bundle at the mark, and the next bundle's mark unless the lap is over."""
        tail = np.array(self._mark.tail, dtype=np.int32)
        bundle, size = [], 0
        for document, bookmark in documents:
            if counts is self.counts and self._read_documents is not None:
                self._read_documents += 1
            if document.value is None:
                counts["documents_without_column" if document is NO_COLUMN else "documents_empty"] += 1
            elif self._held_out and document.digest() in self._held_out:
                counts["documents_held_out"] += 1
            else:
                bundle.append(document)
                size += document.size
                if size >= BUNDLE_BYTES or len(bundle) >= BUNDLE_DOCUMENTS:
                    segments, tail = self._sequencer.divide(bundle, tail, counts)
                    return segments, replace(
                        self._mark, bundle=self._mark.bundle + 1, cursor=bookmark, tail=tail.tolist()
                    )
        segments, tail = self._sequencer.divide(bundle, tail, counts)
        return segments + self._sequencer.finish(tail), None


class Mixer:
    def __init__(self, readers: list[SourceReader]) -> None:
        self._readers = readers
        self._shares = shares([reader.source.weight for reader in readers])
        self.ended_by: int | None = None

    def next(self) -> TokenSequence | None:
        """The next sequence, or None at the end of the epoch."""
        index = furthest_behind([reader.kept for reader in self._readers], self._shares)
        sequence = self._readers[index].next()
        if sequence is None:
            self.ended_by = index
        return sequence

    @property
    def ending(self) -> str:
        """Names the source that ended the epoch."""
        return "" if self.ended_by is None else self._readers[self.ended_by].source.label

    def tallies(self) -> list[Tally]:
        return [reader.tally() for reader in self._readers]

    def state(self) -> dict[str, Any]:
        return {"lanes": [reader.state() for reader in self._readers], "ended_by": self.ended_by}

    def restore(self, state: dict[str, Any]) -> None:
        """Costs nothing until `next` is called."""
        self.ended_by = state["ended_by"]
        for reader, reader_state in zip(self._readers, state["lanes"], strict=True):
            reader.restore(reader_state)
