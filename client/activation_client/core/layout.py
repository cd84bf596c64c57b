"""What a row is made of, for the server, the client and recordings alike.

A row's values are its sites' activations side by side, so many rows are one `[rows, width]` array.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self, TypeVar

import numpy as np
import torch

from activation_client.errors import RequestError
from activation_client.v1 import activations_pb2 as pb

Values = TypeVar("Values", np.ndarray, torch.Tensor)

ELEMENT = torch.bfloat16
BITS = np.dtype("<i2")
"""How NumPy holds an element, as it has no bfloat16."""

LABELS = np.dtype(
    [
        *(("sequence", "<i8"), ("page", "<i8")),
        *(("token_id", "<i4"), ("position", "<i4"), ("offset", "<i4"), ("source_index", "<i4"), ("role", "u1")),
    ]
)
"""Where a row came from, and its place in the stream. The widest come first, so that a recording's are aligned."""

ROLES = ("text", "template", "system", "user", "assistant", "tool", "unknown")
"""What a token is a part of. Rows hold an index into this, so a new role goes at the end."""
UNKNOWN_ROLE = ROLES.index("unknown")

UNKNOWN_LABELS = {"source_index": -1, "role": UNKNOWN_ROLE}
"""What stands for the labels that recordings of format 1 lack."""

FIRST_VALIDATION_ID = 1 << 48
"""Sequence ids from here on are the validation split's."""

_SENT_LABELS = {
    "token_id": "token_ids",
    "sequence": "sequences",
    "position": "positions",
    "source_index": "source_indices",
    "role": "roles",
}
"""Those that trainers get, in the order of `Batch`'s fields, each with its field of `BatchHeader`."""


@dataclass(frozen=True)
class RowLayout:
    """Where each site's values lie in a row."""

    widths: tuple[int, ...]
    """One for each site."""

    @classmethod
    def of(cls, info: pb.Info) -> Self:
        return cls(tuple(site.width for site in info.sites))

    @property
    def width(self) -> int:
        return sum(self.widths)

    @property
    def row_bytes(self) -> int:
        return self.width * BITS.itemsize

    @property
    def d_model(self) -> int | None:
        """The width of every site, or None if they differ."""
        return self.widths[0] if len(set(self.widths)) == 1 else None

    def select(self, sites: Sequence[int]) -> Self:
        """Of rows that have only these sites, in this order. No sites stands for all."""
        return type(self)(tuple(self.widths[site] for site in sites) or self.widths)

    def split(self, values: Values) -> list[Values]:
        """A view of `[..., width]` for each site."""
        offsets = itertools.accumulate(self.widths, initial=0)
        return [values[..., start:stop] for start, stop in itertools.pairwise(offsets)]

    def stack(self, values: Values) -> Values:
        """`[..., width]` as `[..., sites, d_model]`."""
        if self.d_model is None:
            raise unequal_widths(self.widths)
        return values.reshape(*values.shape[:-1], len(self.widths), self.d_model)

    def arrange(self, values: torch.Tensor) -> Any:
        """Stacked if they can be, and otherwise a list of the sites."""
        return self.stack(values) if self.d_model else self.split(values)

    def pick(self, values: np.ndarray, sites: Sequence[int]) -> np.ndarray:
        """The values of `select(sites)`."""
        parts = self.split(values) if sites else []
        return np.concatenate([parts[site] for site in sites], axis=-1) if sites else values

    def spread(self, numbers: Sequence[float]) -> torch.Tensor:
        """float32 `[width]` on the CPU, from a number for each site."""
        return torch.from_numpy(np.repeat(np.array(numbers, np.float32), self.widths))


def unequal_widths(widths: Sequence[int]) -> RequestError:
    return RequestError(
        f"The sites differ in width ({', '.join(map(str, widths))}), so they have no one d_model. Use "
        "next_batch().site_acts and info.widths, or pick sites of one width with sites=."
    )


def shard_of(sequence: int, shards: int) -> int:
    return 0 if sequence >= FIRST_VALIDATION_ID else sequence % shards


def to_bits(values: torch.Tensor) -> np.ndarray:
    return values.view(torch.int16).numpy()


def from_bits(values: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(values).view(ELEMENT)


def write_labels(header: pb.BatchHeader, labels: np.ndarray) -> None:
    header.rows = len(labels)
    for name, field in _SENT_LABELS.items():
        setattr(header, field, labels[name].tobytes())


def read_labels(header: pb.BatchHeader) -> np.ndarray:
    labels = np.zeros(header.rows, LABELS)
    for name, field in _SENT_LABELS.items():
        labels[name] = np.frombuffer(getattr(header, field), LABELS[name])
    return labels


def batch_labels(labels: np.ndarray) -> torch.Tensor:
    """int64 `[labels, rows]`, in the order of `Batch`'s fields."""
    return torch.from_numpy(np.stack([labels[name] for name in _SENT_LABELS], dtype=np.int64))
