"""What a row is made of, for the server, the client and recordings alike.

A row's values are its sites' activations side by side, so many rows are one `[rows, width]` array.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self, TypeVar

import numpy as np
import torch

from activation_client.v1 import activations_pb2 as pb

Values = TypeVar("Values", np.ndarray, torch.Tensor)

ELEMENT = torch.bfloat16
BITS = np.dtype("<i2")
"""How NumPy holds an element, as it has no bfloat16."""

LABELS = np.dtype([("sequence", "<i8"), ("page", "<i8"), ("token_id", "<i4"), ("position", "<i4"), ("offset", "<i4")])
"""Where a row came from, and its place in the stream."""

ROLES = ("text", "template", "system", "user", "assistant", "tool", "unknown")
"""What a token is a part of. Rows hold an index into this, so a new role goes at the end."""
UNKNOWN_ROLE = ROLES.index("unknown")

_SENT_LABELS = {"token_id": "token_ids", "sequence": "sequences", "position": "positions"}
"""Those that trainers get, in the order of `Batch`'s fields, each with its field of `BatchHeader`."""


@dataclass(frozen=True)
class RowLayout:
    widths: tuple[int, ...]
    """One for each site."""

    @classmethod
    def of(cls, info: pb.Info) -> Self:
        return cls((info.d_model,) * len(info.sites))

    @property
    def width(self) -> int:
        return sum(self.widths)

    @property
    def row_bytes(self) -> int:
        return self.width * BITS.itemsize

    @property
    def d_model(self) -> int:
        """The width that all sites have."""
        [width] = set(self.widths)
        return width

    def select(self, sites: Sequence[int]) -> Self:
        """Of rows that have only these sites, in this order. No sites stands for all."""
        return type(self)(tuple(self.widths[site] for site in sites) or self.widths)

    def split(self, values: Values) -> list[Values]:
        """A view of `[..., width]` for each site."""
        offsets = itertools.accumulate(self.widths, initial=0)
        return [values[..., start:stop] for start, stop in itertools.pairwise(offsets)]

    def stack(self, values: Values) -> Values:
        """`[..., width]` as `[..., sites, d_model]`."""
        return values.reshape(*values.shape[:-1], len(self.widths), self.d_model)

    def pick(self, values: np.ndarray, sites: Sequence[int]) -> np.ndarray:
        """The values of `select(sites)`."""
        parts = self.split(values) if sites else []
        return np.concatenate([parts[site] for site in sites], axis=-1) if sites else values

    def spread(self, numbers: Sequence[float]) -> torch.Tensor:
        """float32 `[width]` on the CPU, from a number for each site."""
        return torch.from_numpy(np.repeat(np.array(numbers, np.float32), self.widths))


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
