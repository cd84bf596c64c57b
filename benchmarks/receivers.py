"""The receiving ends of the wire benchmarks. Each returns GB/s, timed from the first batch's arrival."""

import contextlib
import socket
import time
from collections.abc import Callable, Iterator
from typing import Any

import grpc
import torch

from activation_client import BufferClient
from activation_client.v1 import activations_pb2 as pb
from benchmarks.ready_server import BATCH_BYTES, N_BATCHES

_WARM_BATCHES = 6  # Until then, a new connection is still touching its memory for the first time.


def rate(receive: Callable[[], object], n_batches: int) -> float:
    warm = min(_WARM_BATCHES, n_batches // 4)
    for _ in range(warm):
        receive()
    began = time.perf_counter()
    for _ in range(n_batches - warm):
        receive()
    return (n_batches - warm) * BATCH_BYTES / 1e9 / (time.perf_counter() - began)


def trainer(address: str, **options: Any) -> BufferClient:
    return BufferClient(address, dtype=torch.bfloat16, device="cpu", start="beginning", **options)


def from_product(address: str, shared_memory: bool, n_batches: int = N_BATCHES) -> float:
    with trainer(address, shared_memory=shared_memory) as client:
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


def from_messages(address: str, n_batches: int = 8) -> float:
    with _messages(address, n_batches) as messages:
        return rate(lambda: torch.frombuffer(bytearray(next(messages).chunk), dtype=torch.bfloat16), n_batches)


@contextlib.contextmanager
def _messages(address: str, n_batches: int) -> Iterator[Iterator[pb.StreamResponse]]:
    with grpc.insecure_channel(
        address, [("grpc.max_receive_message_length", -1), ("grpc.enable_http_proxy", 0)]
    ) as channel:
        stream = channel.unary_stream("/Plain/Stream", pb.Credit.SerializeToString, pb.StreamResponse.FromString)
        yield stream(pb.Credit(batches=n_batches))
