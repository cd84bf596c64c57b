"""Puts sequences in groups. A group takes one row of the forward batch, and one turn of the deal."""

import bisect
from concurrent.futures import Future
from dataclasses import dataclass

import numpy as np

from activation_client.core.layout import LABELS, UNKNOWN_ROLE
from activation_server.tokens.read_ahead import LoggedSequences
from activation_server.tokens.sequences import TokenSequence
from activation_server.tokens.token_rows import TokenRows

PACKED_TOGETHER = 128
"""Sequences are packed so many at a time. Changing it changes the order."""
_STRETCHES_AT_ONCE = 256


@dataclass(frozen=True)
class Group:
    """Sequences that share a row of the forward batch, end to end."""

    ids: list[int]
    sequences: list[TokenSequence]


@dataclass(frozen=True)
class KeptTokens:
    """The served tokens of a forward batch, in order."""

    labels: np.ndarray
    """LABELS, with no page or offset yet."""
    places: np.ndarray
    """For each, `group * padded length + index in the group`."""
    sequences: np.ndarray
    """The sequences' ids,"""
    in_sequence: np.ndarray
    """and how many of the tokens each has."""
    in_group: list[int]


def kept_tokens(groups: list[Group], padded_length: int) -> KeptTokens:
    shared, starts, positions, token_ids, in_group = [], [], [], [], []
    for number, group in enumerate(groups):
        start, count = number * padded_length, 0
        for id, sequence in zip(group.ids, group.sequences, strict=True):
            kept = sequence.keep.nonzero()[0]
            shared.append((id, sequence.source_index))
            starts.append(start)
            positions.append(kept)
            token_ids.append(sequence.ids[kept])
            start, count = start + len(sequence.ids), count + len(kept)
        in_group.append(count)
    counts = np.array([len(kept) for kept in positions])
    own = np.zeros(len(shared), LABELS)
    own["sequence"], own["source_index"] = zip(*shared, strict=True)
    own["role"] = UNKNOWN_ROLE
    labels, position = own.repeat(counts), np.concatenate(positions)
    labels["position"], labels["token_id"] = position, np.concatenate(token_ids)
    stop = 0
    for sequence, kept in zip((each for group in groups for each in group.sequences), positions, strict=True):
        stop += len(kept)
        if sequence.roles is not None:
            labels["role"][stop - len(kept) : stop] = sequence.roles[kept]
    return KeptTokens(labels, position + np.array(starts).repeat(counts), own["sequence"], counts, in_group)


def sparse_buffer_remedy(fill: float, is_packed: bool | None) -> str | None:
    """None if the buffer holds enough of its rows to mix them well."""
    if fill >= 0.5:
        return None
    return "Raise buffer_mult" if is_packed else "If the sequences are short, set packing = true"


class Unpacked:
    """The groups of a stream without packing: each sequence is a group of its own."""

    def __init__(self, sequences: TokenRows | LoggedSequences) -> None:
        self._sequences = sequences
        self.count, self.pending = sequences.count, sequences.pending

    def get(self, index: int) -> Group:
        return Group([index], [self._sequences.get(index)])


class Packed:
    """The groups of a stream with packing.

    Each stretch of `PACKED_TOGETHER` sequences is packed on its own, so the groups do not depend on what follows. This
    keeps a byte for each sequence, and is for one thread.
    """

    def __init__(self, sequences: LoggedSequences, seq_len: int) -> None:
        self._sequences, self._seq_len = sequences, seq_len
        self._places = bytearray()  # Each sequence's group, within its stretch.
        self._groups_before = [0]  # One for each stretch, and one for the end.
        self._has_ended = False

    def pending(self, limit: int) -> Future[None] | None:
        """None if `count(limit)` would not block. Otherwise a future to wait for before asking again."""
        while self._groups_before[-1] < limit and not self._has_ended:
            if arrival := self._sequences.pending(len(self._places) + PACKED_TOGETHER):
                return arrival
            self._pack_more()
        return None

    def count(self, limit: int) -> int:
        while self._groups_before[-1] < limit and not self._has_ended:
            self._pack_more()
        return min(limit, self._groups_before[-1])

    def get(self, index: int) -> Group:
        stretch = bisect.bisect_right(self._groups_before, index) - 1
        first, place = stretch * PACKED_TOGETHER, index - self._groups_before[stretch]
        ids = [id for id, own in enumerate(self._places[first : first + PACKED_TOGETHER], first) if own == place]
        return Group(ids, [self._sequences.get(id) for id in ids])

    def _pack_more(self) -> None:
        first = len(self._places)
        stretches = np.clip((self._sequences.known - first) // PACKED_TOGETHER, 1, _STRETCHES_AT_ONCE)
        wanted = first + int(stretches) * PACKED_TOGETHER
        stop = self._sequences.count(wanted)
        self._has_ended = stop < wanted
        if stop > first:
            places = pack(self._sequences.lengths(first, stop).reshape(stretches, -1), self._seq_len)
            self._places += places.tobytes()
            self._groups_before += (self._groups_before[-1] + np.cumsum(places.max(axis=1) + 1, dtype=int)).tolist()


def pack(lengths: np.ndarray, seq_len: int) -> np.ndarray:
    """Longest first, each into the first group that has room. Gives each one's group, for `[stretches, sequences]`."""
    stretches = np.arange(len(lengths))
    room = np.full(lengths.shape, seq_len, np.int32)
    places = np.zeros(lengths.shape, np.uint8)
    for step, sequence in enumerate(np.argsort(-lengths, axis=1, kind="stable").T):
        length = lengths[stretches, sequence]
        places[stretches, sequence] = place = (room[:, : step + 1] >= length[:, None]).argmax(axis=1)
        room[stretches, place] -= length
    return places


def count_groups(lengths: list[int], seq_len: int) -> int:
    stretches = (
        np.array([lengths[first : first + PACKED_TOGETHER]]) for first in range(0, len(lengths), PACKED_TOGETHER)
    )
    return sum(int(pack(stretch, seq_len).max()) + 1 for stretch in stretches)
