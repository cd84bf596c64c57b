"""Sets the validation split aside, before any training sequence is made."""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from activation_server.errors import InputError
from activation_server.randomness import derive_key, permutation
from activation_server.sources.documents import START, Documents
from activation_server.storage.notes import Note
from activation_server.tokens.mixing import furthest_behind
from activation_server.tokens.sequencer import NO_IDS, Segment, Sequencer
from activation_server.tokens.sequences import Tokenization, TokenSequence
from activation_server.tokens.skips import check_skipped


@dataclass(frozen=True)
class HeldOut:
    """One source's part of the validation split."""

    sequences: list[TokenSequence]
    digests: set[bytes]
    """Of the documents used. Training skips every copy of them, in every source."""
    documents: int
    """How many were read from the front of the order."""


class SequenceList:
    """Sequences that are all in memory."""

    def __init__(self, sequences: list[TokenSequence]) -> None:
        self._sequences = sequences

    def count(self, limit: int) -> int:
        return min(limit, len(self._sequences))

    def get(self, index: int) -> TokenSequence:
        if index < 0:
            raise IndexError(f"there is no sequence {index}")
        return self._sequences[index]


def hold_out(documents: Documents, sequencer: Sequencer, key: int, quota: int) -> HeldOut:
    """Takes whole documents from the front of the order until they have `quota` kept tokens."""
    sequences: list[TokenSequence] = []
    digests = set()
    tail, kept, cluster = NO_IDS, 0, 1
    counts: Counter[str] = Counter()

    def masked(segments: list[Segment]) -> list[TokenSequence]:
        return [sequence for segment in segments if (sequence := sequencer.mask(segment, Counter())).keep.any()]

    for read, (document, bookmark) in enumerate(documents.shuffled(key, START), 1):
        digests.add(document.digest())
        segments, tail = sequencer.divide([document], tail, counts)
        cluster = max(cluster, bookmark.cluster)
        check_skipped(sequencer.source, counts, read + bookmark.waiting, cluster, sequencer.first_rejection)
        finished, last = masked(segments), masked(sequencer.finish(tail))
        sequences += finished
        kept += _kept(finished)
        if kept + _kept(last) >= quota:
            return HeldOut(_sample(sequences + last, key, quota), digests, read)
    raise InputError(
        f"{sequencer.source.label} must give {quota} of the validation_rows, but has only "
        f"{kept + _kept(masked(sequencer.finish(tail)))} tokens to serve"
        + (f" in split {sequencer.source.validation_split!r}" if sequencer.source.validation_split else "")
        + ". Lower validation_rows, or add data."
    )


def hold_out_once(documents: Documents, sequencer: Sequencer, key: int, quota: int, note: Note) -> HeldOut:
    """Like `hold_out`, but a later start reads `note` and not the documents."""
    if saved := note.read():
        source = (sequencer.source.path, sequencer.index)
        sequences = []
        for arrays, roles in zip(saved["sequences"], saved["roles"], strict=True):
            pairs = zip(arrays[::2], arrays[1::2], strict=True)
            first, *others = (Tokenization(np.array(ids, np.int32), np.array(keep, bool)) for ids, keep in pairs)
            sequences.append(TokenSequence(*first, *source, np.array(roles, np.uint8), tuple(others)))
        return HeldOut(sequences, set(map(bytes.fromhex, saved["digests"])), saved["documents"])
    held = hold_out(documents, sequencer, key, quota)
    listed = [[array.astype(int).tolist() for own in each.tokenizations for array in own] for each in held.sequences]
    roles = [np.asarray(sequence.roles).tolist() for sequence in held.sequences]
    digests = sorted(map(bytes.hex, held.digests))
    note.write({"sequences": listed, "roles": roles, "digests": digests, "documents": held.documents})
    return held


def interleave(parts: list[HeldOut], shares: list[float]) -> SequenceList:
    """Orders the sources' sequences so that any first part of the list has the mix too."""
    waiting = [part.sequences[::-1] for part in parts]
    kept = [0] * len(parts)
    merged = []
    while left := [index for index, sequences in enumerate(waiting) if sequences]:
        behind = furthest_behind(kept, shares)
        index = behind if behind in left else left[0]
        merged.append(waiting[index].pop())
        kept[index] += _kept(merged[-1:])
    return SequenceList(merged)


def _sample(sequences: list[TokenSequence], key: int, quota: int) -> list[TokenSequence]:
    """A long last document may have given far more than the quota, which would tilt the mix."""
    shuffled = [sequences[index] for index in permutation(derive_key(key, "validation"), len(sequences))]
    totals = np.cumsum([_kept([sequence]) for sequence in shuffled])
    return shuffled[: np.searchsorted(totals, quota) + 1]


def _kept(sequences: list[TokenSequence]) -> int:
    return sum(int(np.count_nonzero(sequence.keep)) for sequence in sequences)
