"""Draws sequences from each source in turn. Its whole state is a small JSON value."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from activation_server.randomness import derive_key, permutation
from activation_server.sources.documents import START, Bookmark, Document, Documents, Turn
from activation_server.tokens.sequencer import Segment, Sequencer
from activation_server.tokens.sequences import TokenSequence
from activation_server.tokens.skips import check_skipped
from activation_server.tokens.tally import Tally

# A bundle is the documents that are tokenized in one call, and whose sequences are shuffled together.
# Changing either bound changes the order.
BUNDLE_BYTES = 512 << 10
BUNDLE_DOCUMENTS = 4096
_NEARLY_ALL = 0.999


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
    tail: list[int] = field(default_factory=list)
    """Ids of text that did not fill a sequence of the bundle before."""
    size: int = 0
    """The bytes of the lap's documents before it."""


@dataclass
class _Totals:
    """What a reader has given so far, over all laps."""

    documents: int = 0
    kept: int = 0
    kept_before_lap: int = 0
    size: float = 0.0
    """The bytes of documents that the lap's sequences stand for."""
    longest: tuple[int, str] = (0, "")
    has_ended: bool = False
    waiting: int = 0
    """This and `cluster` are the last bookmark's, and the largest of any."""
    cluster: int = 1
    first_skip: str = ""


class SourceReader:
    """One shard's sequences of one source, in order."""

    def __init__(self, documents: Documents, turn: Turn, sequencer: Sequencer, seed: int, held_out: set[bytes]) -> None:
        self.source = sequencer.source
        self.counts: Counter[str] = Counter()
        self._documents, self._turn, self._sequencer = documents, turn, sequencer
        self._seed, self._held_out = seed, held_out
        self._total_bytes = documents.total_bytes()
        self._mark, self._taken, self._totals = _Mark(), 0, _Totals()
        self._segments = self._read(resumed=False)

    @property
    def kept(self) -> int:
        return self._totals.kept

    @property
    def bytes_share(self) -> float:
        """The bytes given, over the source's estimated bytes. It may pass 1."""
        return self._totals.size * self._turn.shards / max(1, self._total_bytes or 0)

    @property
    def has_ended(self) -> bool:
        return self._totals.has_ended

    def state(self) -> dict[str, Any]:
        totals = asdict(self._totals)
        return {"mark": asdict(self._mark), "taken": self._taken, "totals": totals, "counts": dict(self.counts)}

    def tally(self) -> Tally:
        totals = self._totals
        progress = None if self._total_bytes is None else min(self.bytes_share, _NEARLY_ALL)
        if totals.has_ended or self._mark.lap:
            progress = 1.0
        return Tally(totals.documents, totals.kept, +self.counts, progress, totals.longest)

    def restore(self, state: dict[str, Any]) -> None:
        self._mark = _Mark(**{**state["mark"], "cursor": Bookmark(*state["mark"]["cursor"])})
        self._totals = _Totals(**{**state["totals"], "longest": tuple(state["totals"]["longest"])})
        self._taken, self.counts = state["taken"], Counter(state["counts"])
        self._segments = self._read(resumed=self._taken > 0)
        self._check_skipped()  # The log may have been written with a higher limit.

    def next(self) -> TokenSequence | None:
        for segment in self._segments:
            sequence = self._sequencer.mask(segment, self.counts)
            if kept := int(np.count_nonzero(sequence.keep)):
                self._totals.kept += kept
                return sequence
        self._totals.has_ended = True
        return None

    def _read(self, resumed: bool) -> Iterator[Segment]:
        totals = self._totals
        while True:
            key = order_key(self._seed, self._sequencer.index, self._mark.lap)
            documents = self._turn.own(self._documents, key, self._mark.cursor)
            while True:
                # The bundle that a saved state was in the middle of is divided again, but was counted before.
                segments, size, following = self._divide_bundle(documents, is_counted=resumed)
                resumed = False
                self._check_skipped()
                order = permutation(derive_key(key, "bundle", self._mark.bundle), len(segments))
                for place in order[self._taken :].tolist():
                    self._taken += 1
                    totals.size = self._mark.size + size * self._taken / len(segments)
                    yield segments[place]
                if following is None:
                    break
                self._mark, self._taken = following, 0
            if totals.kept == totals.kept_before_lap:
                raise self._sequencer.nothing_to_serve(self.counts)
            if not self.source.repeat:
                return
            self._mark, self._taken, totals.kept_before_lap = _Mark(self._mark.lap + 1), 0, totals.kept

    def _check_skipped(self) -> None:
        totals = self._totals
        example = totals.first_skip = self._sequencer.first_rejection or totals.first_skip
        if not self._mark.lap:  # Later laps are no new sample.
            check_skipped(self.source, self.counts, totals.documents + totals.waiting, totals.cluster, example)

    def _divide_bundle(
        self, documents: Iterator[tuple[Document, Bookmark]], is_counted: bool
    ) -> tuple[list[Segment], int, _Mark | None]:
        """The segments and the bytes of the bundle at the mark, and the next bundle's mark unless the lap is over."""
        counts, totals = (Counter[str](), _Totals()) if is_counted else (self.counts, self._totals)
        tail = np.array(self._mark.tail, dtype=np.int32)
        bundle, size, held_size = [], 0, 0
        for document, bookmark in documents:
            totals.documents += 1
            totals.waiting, totals.cluster = bookmark.waiting, max(totals.cluster, bookmark.cluster)
            if document.value is None:
                self._sequencer.count_unread(document, counts)
                if document.fault:
                    self._check_skipped()
            elif self._held_out and document.digest() in self._held_out:
                counts["documents_held_out"] += 1
                held_size += document.size
            else:
                bundle.append(document)
                size += (own_size := document.size)
                totals.longest = max(totals.longest, (own_size, document.where))
                if size >= BUNDLE_BYTES or len(bundle) >= BUNDLE_DOCUMENTS:
                    segments, tail = self._sequencer.divide(bundle, tail, counts)
                    mark, size = self._mark, size + held_size
                    return segments, size, _Mark(mark.lap, mark.bundle + 1, bookmark, tail.tolist(), mark.size + size)
        totals.waiting, totals.cluster = 0, 1  # The whole source is known.
        segments, tail = self._sequencer.divide(bundle, tail, counts)
        return segments + self._sequencer.finish(tail), size + held_size, None


class Mixer:
    """Makes one epoch of several sources' sequences.

    With weights, the next sequence comes from the source that is furthest below its share of the tokens, and the epoch
    ends when one runs out. Without, it comes from the source that has given the least share of its own bytes, so that
    all run out at about the same time, and the epoch ends when all have.
    """

    def __init__(self, readers: list[SourceReader], weights: Sequence[float] | None) -> None:
        self._readers = readers
        self._shares = None if weights is None else shares(weights)

    def next(self) -> TokenSequence | None:
        """The next sequence, or None at the end of the epoch."""
        while not self.has_ended:
            if self._shares is None:
                reader = min((each for each in self._readers if not each.has_ended), key=lambda each: each.bytes_share)
            else:
                reader = self._readers[furthest_behind([each.kept for each in self._readers], self._shares)]
            if sequence := reader.next():
                return sequence
        return None

    @property
    def has_ended(self) -> bool:
        return (all if self._shares is None else any)(reader.has_ended for reader in self._readers)

    @property
    def ending(self) -> str:
        """Names the sources that have run out."""
        return " and ".join(reader.source.label for reader in self._readers if reader.has_ended)

    def tallies(self) -> list[Tally]:
        return [reader.tally() for reader in self._readers]

    def state(self) -> dict[str, Any]:
        return {"readers": [reader.state() for reader in self._readers]}

    def restore(self, state: dict[str, Any]) -> None:
        """Costs nothing until `next` is called."""
        for reader, reader_state in zip(self._readers, state["readers"], strict=True):
            reader.restore(reader_state)
