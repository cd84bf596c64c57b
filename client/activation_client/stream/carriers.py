"""The trainer's end of the ways in which a payload travels: as gRPC chunks, or through a ring of shared memory."""

import mmap
import os
import socket
import sys
from collections.abc import Callable, Iterator
from typing import Protocol

import numpy as np

from activation_client import wire
from activation_client.stream.endpoint import log
from activation_client.v1 import activations_pb2 as pb

HAS_RINGS = sys.platform == "linux"


class Carrier(Protocol):
    def parts(self, header: pb.BatchHeader) -> Iterator[np.ndarray]:
        """The header's payload as uint8 arrays. Copy them before giving more credit."""


class Chunks:
    def __init__(self, next_message: Callable[[], bytes]) -> None:
        self._next_message = next_message

    def parts(self, header: pb.BatchHeader) -> Iterator[np.ndarray]:
        left = header.payload_bytes
        while left > 0 and (chunk := wire.chunk_payload(self._next_message())) is not None:
            left -= len(chunk)
            yield np.frombuffer(chunk, np.uint8)


class Ring:
    def __init__(self, slots: np.ndarray) -> None:
        self._slots = slots

    def parts(self, header: pb.BatchHeader) -> Iterator[np.ndarray]:
        yield self._slots[header.ring_slot, : header.payload_bytes]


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
