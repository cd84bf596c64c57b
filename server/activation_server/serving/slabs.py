"""Rows kept as ready-made gRPC messages, so that a chunk is prepared once for every trainer that wants it."""

import ctypes
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import torch

from activation_client import wire
from activation_server.buffer.rows import Position, Rows

_WORTH_A_MESSAGE = 1 << 20

_new_bytes = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t)(
    ("PyBytes_FromStringAndSize", ctypes.pythonapi)
)
_bytes_address = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object)(("PyBytes_AsString", ctypes.pythonapi))


def frame_chunk(parts: list[np.ndarray]) -> bytes:
    """One chunk message, from uint8 arrays.

    gRPC takes only `bytes`, and `bytes.join` would hold the GIL for the whole copy. So the object is made empty and
    filled before anything else sees it, which the C API allows.
    """
    size = sum(part.size for part in parts)
    frame = wire.chunk_frame(size)
    message = _new_bytes(None, len(frame) + size)
    inside = (ctypes.c_char * len(message)).from_address(_bytes_address(message))
    target = np.frombuffer(memoryview(inside), np.uint8)
    copy_parts([np.frombuffer(frame, np.uint8), *parts], target)
    return message


def copy_parts(parts: Iterable[np.ndarray], target: np.ndarray) -> None:
    for part in parts:
        target[: part.size].reshape(part.shape)[...] = part
        target = target[part.size :]


class Slab:
    """Consecutive rows of one epoch: at least one, and otherwise as many as fit a chunk."""

    def __init__(self, epoch: int, first_row: int, labels: np.ndarray, payload: np.ndarray) -> None:
        self.labels = labels
        self.message = frame_chunk([payload])
        self.payload = np.frombuffer(self.message, np.uint8)[-payload.size :].reshape(payload.shape)
        """uint8 [rows, sites, bytes]"""
        self.n_bytes = payload.size + labels.nbytes
        self._epoch = epoch
        self._first_row = first_row
        self.end = self.after(len(labels))

    def after(self, count: int) -> Position:
        """The position after the first `count` rows."""
        last = self.labels[count - 1]
        return Position(self._epoch, int(last["page"]), int(last["offset"]) + 1, self._first_row + count)

    def rows_before(self, position: Position) -> int:
        """For a position before `end`."""
        if position.epoch < self._epoch:
            return 0
        low, high = np.searchsorted(self.labels["page"], [position.page, position.page + 1])
        return int(low + np.searchsorted(self.labels["offset"][low:high], position.offset))


def cut_slabs(rows: Rows) -> list[Slab]:
    if not len(rows.labels):
        return []
    payload = rows.acts.view(torch.uint8).numpy()
    size = max(1, wire.MAX_CHUNK_BYTES // payload[0].size)
    size = -(-len(payload) // -(-len(payload) // size))  # Evenly, so that there is no small last one.
    return [
        Slab(rows.epoch, rows.first_row + first, rows.labels[first : first + size], payload[first : first + size])
        for first in range(0, len(payload), size)
    ]


@dataclass(frozen=True)
class Piece:
    """Rows `start` to `stop` of a slab."""

    slab: Slab
    start: int
    stop: int

    def __len__(self) -> int:
        return self.stop - self.start

    @property
    def labels(self) -> np.ndarray:
        return self.slab.labels[self.start : self.stop]

    def payload(self, sites: list[int] | None) -> np.ndarray:
        rows = self.slab.payload[self.start : self.stop]
        return rows if sites is None else rows.take(sites, axis=1)


def chunks(pieces: list[Piece], sites: list[int] | None) -> Iterator[bytes]:
    """A batch's payload as messages. Whole slabs go as they are, and the rest is packed together."""
    parts: list[np.ndarray] = []
    room = wire.MAX_CHUNK_BYTES
    for piece in pieces:
        slab = piece.slab
        if (
            sites is None
            and len(piece) == len(slab.labels)
            and _WORTH_A_MESSAGE <= slab.payload.size <= wire.MAX_CHUNK_BYTES
        ):
            if parts:
                yield frame_chunk(parts)
                parts, room = [], wire.MAX_CHUNK_BYTES
            yield slab.message
            continue
        data = piece.payload(sites).reshape(-1)
        while len(data) >= room:
            yield frame_chunk([*parts, data[:room]])
            data, parts, room = data[room:], [], wire.MAX_CHUNK_BYTES
        if len(data):
            parts.append(data)
            room -= len(data)
    if parts:
        yield frame_chunk(parts)
