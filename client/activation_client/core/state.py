"""Where a trainer is in its stream, and the saved form of that."""

import operator
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from activation_client.errors import StateMismatchError
from activation_client.v1 import activations_pb2 as pb

FORMAT = 1

_POSITION_FIELDS = ("epoch", "page", "offset", "row")


@dataclass(frozen=True)
class State:
    """A trainer's place in a stream, and which stream that is. `to_dict` gives what `state_dict()` returns."""

    split: str
    position: pb.Position | None = None
    """After the last batch returned. None before the first."""
    identity: pb.Identity | None = None
    """The stream as it was first seen, so that factors cannot drift by one tolerance at each restart."""
    rows: int = 0
    """Returned so far, to all ranks together."""
    skipped_rows: int = 0
    shard_rows: tuple[int, ...] = ()
    """Each shard's part of `position.row`, if the last batch came from shards."""

    def to_dict(self) -> dict[str, Any]:
        position, identity = self.position, self.identity
        return {
            "format": FORMAT,
            "split": self.split,
            "position": None if position is None else {name: getattr(position, name) for name in _POSITION_FIELDS},
            "fingerprint": None if identity is None else dict(sorted(identity.fingerprint.items())),
            "factors": None if identity is None else list(identity.factors),
            "rows": self.rows,
            "skipped_rows": self.skipped_rows,
            **({"shard_rows": list(self.shard_rows)} if self.shard_rows else {}),
            "check": self._check(),
        }

    def _check(self) -> int:
        """The server compares the identity, but cannot tell an altered position from a true one."""
        place = [] if self.position is None else [getattr(self.position, name) for name in _POSITION_FIELDS]
        parts = [self.split, *place, self.rows, self.skipped_rows, *self.shard_rows]
        return zlib.crc32(" ".join(map(str, parts)).encode())

    @classmethod
    def from_dict(cls, saved: Mapping[str, Any]) -> Self:
        if not isinstance(saved, Mapping) or "format" not in saved:
            raise StateMismatchError("This is not a state from BufferClient.state_dict(): it has no 'format'.")
        if saved["format"] != FORMAT:
            raise StateMismatchError(
                f"The state has format {saved['format']!r}, and this client reads format {FORMAT}. Upgrade it."
            )
        try:
            position = identity = None
            if saved["fingerprint"] is not None or saved["position"] is not None:
                identity = pb.Identity(fingerprint=dict(saved["fingerprint"]), factors=list(saved["factors"]))
            if saved["position"] is not None:
                position = pb.Position(**{name: operator.index(saved["position"][name]) for name in _POSITION_FIELDS})
            rows, skipped_rows = operator.index(saved["rows"]), operator.index(saved["skipped_rows"])
            shard_rows = tuple(map(operator.index, saved.get("shard_rows", ())))
            state = cls(saved["split"], position, identity, rows, skipped_rows, shard_rows)
            intact = saved["check"] == state._check()
        except (KeyError, TypeError, ValueError) as error:
            raise StateMismatchError(f"The state is damaged: {error!r}.") from error
        if not intact:
            raise StateMismatchError("The state is damaged: its position or counts were changed after it was saved.")
        return state
