"""The receiving ends of the wire benchmarks. Each returns GB/s as sent, timed from the first batch's arrival."""

import socket
import time
from collections.abc import Callable
from typing import Any

import torch

from activation_client import BufferClient
from benchmarks.ready_server import BATCH_BYTES, N_BATCHES

_WARM_BATCHES = 8  # Until then, a new connection is still touching its memory for the first time.

CARRIERS: dict[str, dict[str, Any]] = {
    "gRPC": {"shared_memory": False, "direct": False},
    "direct": {"shared_memory": False},
    "shared memory": {},
}
"""The client's options for each."""


def rate(receive: Callable[[], object], n_batches: int) -> float:
    warm = min(_WARM_BATCHES, n_batches // 3)
    for _ in range(warm):
        receive()
    began = time.perf_counter()
    for _ in range(n_batches - warm):
        receive()
    return (n_batches - warm) * BATCH_BYTES / 1e9 / (time.perf_counter() - began)


def trainer(address: str, carrier: str, dtype: torch.dtype = torch.bfloat16) -> BufferClient:
    return BufferClient(address, dtype=dtype, device="cpu", **CARRIERS[carrier])


def from_product(address: str, carrier: str, n_batches: int = N_BATCHES, dtype: torch.dtype = torch.bfloat16) -> float:
    with trainer(address, carrier, dtype) as client:
        return rate(client.next, n_batches)


def from_socket(address: str, n_batches: int = N_BATCHES) -> float:
    """Into one block of memory, used again and again: no socket is faster."""
    host, _, port = address.rpartition(":")
    block = memoryview(bytearray(BATCH_BYTES))
    with socket.create_connection((host, int(port))) as link:
        link.sendall(bytes([n_batches]))

        def receive() -> None:
            done = 0
            while done < BATCH_BYTES:
                done += link.recv_into(block[done:], 0, socket.MSG_WAITALL)

        return rate(receive, n_batches)
