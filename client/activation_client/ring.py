"""The trainer's end of the shared-memory ring."""

import mmap
import os
import socket
import sys

import numpy as np

from activation_client import wire
from activation_client.patience import log
from activation_client.v1 import activations_pb2 as pb

AVAILABLE = sys.platform == "linux"


def attach(offer: pb.RingOffer, slots: int) -> np.ndarray | None:
    """uint8 [slots, bytes of a batch], or None if it cannot be had."""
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
    return np.frombuffer(memory, np.uint8).reshape(slots, -1)
