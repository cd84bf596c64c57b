"""What the token stage hands to later stages."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from activation_client.core.layout import ROLES

_PADDING = np.iinfo(np.int32).min


class Tokenization(NamedTuple):
    """One model's ids for a sequence, with the positions that give rows."""

    ids: np.ndarray
    keep: np.ndarray

    def narrowed(self, rows: np.ndarray) -> "Tokenization":
        """Keeps only some of its rows. `rows` has a bool for each."""
        keep = self.keep.copy()
        keep[self.keep] = rows
        return Tokenization(self.ids, keep)


@dataclass(frozen=True)
class TokenSequence:
    """Token ids that a model reads together, with the positions that give rows."""

    ids: np.ndarray
    """int32 [length], with 1 <= length <= seq_len and no padding at either end. Every id is in range."""
    keep: np.ndarray
    """bool [length]: the positions that are served. The first `skip_positions` never are."""
    source: str
    """The `path` of the `[[data]]` table that it came from."""
    source_index: int = -1
    """That table's index."""
    roles: np.ndarray | None = None
    """uint8 [length]: indices into `ROLES`. None if all are unknown."""
    others: tuple[Tokenization, ...] = ()
    """Where the models' tokenizers differ, one for each model after the first, and the fields above are the first's.

    Each keeps as many positions as the first, and the nth kept positions of all of them make one row.
    """

    @property
    def tokenizations(self) -> list[Tokenization]:
        """One for each model, or one for all."""
        return [Tokenization(self.ids, self.keep), *self.others]

    @property
    def length(self) -> int:
        """That of the longest tokenization, which is the room that it needs in a row of the forward batch."""
        return max([len(self.ids), *(len(ids) for ids, _ in self.others)])

    @property
    def is_conversation(self) -> bool:
        return self.roles is not None and any(ROLES[role] not in ("text", "unknown") for role in np.unique(self.roles))


def to_matrix(tokenizations: Sequence[Tokenization]) -> np.ndarray:
    """The form in which they are stored: int32 [tokenizations, the longest's length], with ~id for an id not kept."""
    matrix = np.full((len(tokenizations), max(len(ids) for ids, _ in tokenizations)), _PADDING, "<i4")
    for row, (ids, keep) in zip(matrix, tokenizations, strict=True):
        row[: len(ids)] = np.where(keep, ids, ~ids)
    return matrix


def from_matrix(matrix: np.ndarray) -> list[Tokenization]:
    rows = (row[row != _PADDING] if row[-1] == _PADDING else row for row in matrix)
    return [Tokenization(row ^ (row >> 31), row >= 0) for row in rows]


class Sequences(Protocol):
    """A fixed, already shuffled list of sequences, whose length may not be known until its end is reached.

    Both methods may be called from any thread, may block while data is read, and raise `InputError` on bad data.
    """

    def count(self, limit: int) -> int:
        """The list's length or `limit`, whichever is less."""

    def get(self, index: int) -> TokenSequence:
        """Raises `IndexError` past the end."""
