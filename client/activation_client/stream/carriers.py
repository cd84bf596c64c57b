"""The trainer's end of the ways in which a payload travels: as gRPC chunks, through a ring, or on a socket."""

import contextlib
import mmap
import os
import socket
import struct
import time
from collections.abc import Callable, Iterator
from typing import Protocol

import numpy as np

from activation_client.core import wire
from activation_client.stream.endpoint import log
from activation_client.v1 import activations_pb2 as pb

CONNECT_SECONDS = 1.5  # Enough for TCP to send a lost first packet again.
STALL_SECONDS = 10.0
_READ_SECONDS = 0.25

_NOTHING = np.zeros(0, np.uint8)


class WrongSize(Exception):
    """The payload is not the size of the batch."""


class Carrier(Protocol):
    """The trainer's end of one way in which payloads travel."""

    def read(self, header: pb.BatchHeader, targets: list[np.ndarray]) -> Iterator[None]:
        """Fills flat uint8 arrays, one after another, and yields whenever it has made progress."""


def _copy(parts: Iterator[np.ndarray], targets: list[np.ndarray]) -> Iterator[None]:
    """numpy copies without the GIL."""
    source = _NOTHING
    for target in targets:
        while len(target):
            if not len(source) and not len(source := next(parts, _NOTHING)):
                raise WrongSize
            size = min(len(source), len(target))
            target[:size] = source[:size]
            source, target = source[size:], target[size:]
            yield
    if len(source):
        raise WrongSize


class Chunks:
    """The carrier that always works: payloads come as messages on the gRPC call."""

    def __init__(self, next_message: Callable[[], bytes]) -> None:
        self._next_message = next_message

    def read(self, header: pb.BatchHeader, targets: list[np.ndarray]) -> Iterator[None]:
        return _copy(self._parts(header.payload_bytes), targets)

    def _parts(self, left: int) -> Iterator[np.ndarray]:
        while left > 0 and (chunk := wire.chunk_payload(self._next_message())) is not None:
            left -= len(chunk)
            yield np.frombuffer(chunk, np.uint8)


class Ring:
    """The carrier for the server's own host: payloads are copied out of shared memory."""

    def __init__(self, slots: np.ndarray) -> None:
        self._slots = slots

    def read(self, header: pb.BatchHeader, targets: list[np.ndarray]) -> Iterator[None]:
        return _copy(iter([self._slots[header.ring_slot, : header.payload_bytes]]), targets)


class Direct:
    """The carrier that is a plain TCP socket.

    The kernel fills a whole batch in one call, so a busy training loop has to give up the GIL only once for it.
    """

    def __init__(self, link: socket.socket) -> None:
        self._link = link

    def read(self, header: pb.BatchHeader, targets: list[np.ndarray]) -> Iterator[None]:
        """Raises `OSError` if the socket is cut or stalls."""
        if sum(map(len, targets)) != header.payload_bytes:
            raise WrongSize
        for target in targets:
            while len(target):
                target = target[self._receive(target) :]
                yield

    def cancel(self) -> None:
        """Ends a read on another thread."""
        with contextlib.suppress(OSError):
            self._link.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._link.close()

    def _receive(self, target: np.ndarray) -> int:
        for _ in range(round(STALL_SECONDS / _READ_SECONDS)):  # Not by the clock, since this process may be suspended.
            with contextlib.suppress(BlockingIOError):
                if count := self._link.recv_into(target.data, 0, socket.MSG_WAITALL):
                    return count
                raise ConnectionError("it was closed")
        raise TimeoutError(f"nothing came for {STALL_SECONDS:g} s")


def attach_direct(offer: pb.DirectOffer, host: str) -> Direct | None:
    """None if it cannot be had within `CONNECT_SECONDS`, which the host's addresses share."""
    deadline = time.monotonic() + CONNECT_SECONDS
    try:
        *others, last = socket.getaddrinfo(host, offer.port, type=socket.SOCK_STREAM)
        for family, *_, address in others:
            with contextlib.suppress(OSError):
                return _connect(family, address, offer, time.monotonic() + CONNECT_SECONDS / (len(others) + 1))
        return _connect(last[0], last[-1], offer, deadline)
    except (OSError, UnicodeError) as error:
        message = "Batches will come over gRPC, which is slower, because port %d of %s cannot be reached: %s. %s"
        log.warning(message, offer.port, host, error, "Open that port, or give a BufferClient direct=False.")
        return None


def _connect(family: int, address: tuple, offer: pb.DirectOffer, deadline: float) -> Direct:
    with contextlib.ExitStack() as resources:
        link = resources.enter_context(socket.socket(family, socket.SOCK_STREAM))

        def in_time() -> socket.socket:
            link.settimeout(max(deadline - time.monotonic(), 0.01))
            return link

        in_time().connect(address)
        in_time().sendall(offer.secret)
        left = offer.reply
        while left:
            if not (answer := in_time().recv(len(left))) or not left.startswith(answer):
                raise ConnectionError("what listens there is not this server")
            left = left[len(answer) :]
        # Python's own timeout would make the socket non-blocking, and MSG_WAITALL would then not wait.
        link.settimeout(None)
        link.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", 0, int(_READ_SECONDS * 1e6)))
        resources.pop_all()
    return Direct(link)


def attach_ring(offer: pb.RingOffer, slots: int) -> Ring | None:
    """None if it cannot be had."""
    try:
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as link:
            link.settimeout(5)
            link.connect(wire.ring_address(offer.socket_id))
            link.sendall(offer.secret)
            _, descriptors, _, _ = socket.recv_fds(link, 1, 1)
        if not descriptors:
            raise OSError("the server sent no file, or this process has too many open")
        try:
            memory = mmap.mmap(descriptors[0], 0, prot=mmap.PROT_READ)
        finally:
            os.close(descriptors[0])
    except ConnectionRefusedError:  # The server is on another host, or in another network namespace.
        return None
    except OSError as error:
        log.warning("Batches will come over gRPC, because shared memory failed: %s", error)
        return None
    return Ring(np.frombuffer(memory, np.uint8).reshape(slots, -1))
