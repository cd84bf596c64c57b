"""What the token stage hands to later stages."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from activation_client.core.layout import ROLES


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

    @property
    def is_conversation(self) -> bool:
        return self.roles is not None and any(ROLES[role] not in ("text", "unknown") for role in np.unique(self.roles))


class Sequences(Protocol):
    """A fixed, already shuffled list of sequences, whose length may not be known until its end is reached.

    Both methods may be called from any thread, may block while data is read, and raise `InputError` on bad data.
    """

    def count(self, limit: int) -> int:
        """The list's length or `limit`, whichever is less."""

    def get(self, index: int) -> TokenSequence:
        """Raises `IndexError` past the end."""
