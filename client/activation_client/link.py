"""One `Stream` call, to a server or to one of its shards."""

import queue
from dataclasses import dataclass
from typing import Any

import grpc
import numpy as np

from activation_client import forks, ring, wire
from activation_client.endpoint import Endpoint
from activation_client.errors import ServerError
from activation_client.v1 import activations_pb2 as pb


class Disconnected(Exception):
    """The call has ended, and another is worth trying."""


@dataclass
class Pulse:
    """What the trainer's thread sees of the links while it waits."""

    reason: str = "connecting"
    messages: int = 0
    advances: int = 0


class Link:
    """`send` and `cancel` may be called from any thread."""

    def __init__(self, endpoint: Endpoint, subscribe: pb.Subscribe, pulse: Pulse, label: str = "") -> None:
        """`label` goes before every reason for waiting."""
        self._endpoint, self._pulse, self._label = endpoint, pulse, label
        self._slots: np.ndarray | None = None
        self._requests: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self.send(subscribe=subscribe)
        self._channel = endpoint.open_channel()
        stream: Any = self._channel.stream_stream(f"/{wire.SERVICE}/Stream")
        self._call = forks.leak_in_children(stream(iter(self._requests.get, None), metadata=endpoint.metadata))

    def send(self, **kind: Any) -> None:
        self._requests.put(pb.StreamRequest(**kind).SerializeToString())

    def receive(self, *kinds: str) -> Any:
        """The content of the next message that is not `Waiting`, which must be of one of `kinds`."""
        while True:
            response = pb.StreamResponse.FromString(self._next())
            if (kind := response.WhichOneof("kind")) == "waiting":
                self._pulse.reason = self._label + response.waiting.reason
                self._pulse.advances += response.waiting.healthy
            elif kind in kinds:
                self._pulse.reason = self._label + "the server has gone silent"
                return getattr(response, kind)
            elif kind is not None:
                raise self.broke(f"sent a {kind} out of turn")

    def attach(self, started: pb.Started) -> None:
        self._slots = ring.attach(started.ring, started.prefetch) if started.HasField("ring") else None
        if self._slots is not None:
            self.send(ring_attached=pb.RingAttached())

    def read_payload(self, header: pb.BatchHeader, targets: list[np.ndarray]) -> None:
        """Fills flat uint8 arrays, one after another. numpy copies without the GIL."""
        source = np.zeros(0, np.uint8)
        if header.HasField("ring_slot") and self._slots is not None:
            source = self._slots[header.ring_slot, : header.payload_bytes]
        for target in targets:
            while len(target):
                if not len(source):
                    if (chunk := wire.chunk_payload(self._next())) is None:
                        raise self.broke("sent chunks that do not add up to their batch")
                    source = np.frombuffer(chunk, np.uint8)
                size = min(len(source), len(target))
                target[:size] = source[:size]
                source, target = source[size:], target[size:]
                self._pulse.advances += 1
        if len(source):
            raise self.broke("sent chunks that do not add up to their batch")

    def broke(self, what: str) -> ServerError:
        return ServerError(f"{self._endpoint.address} {what}.")

    def cancel(self) -> None:
        self._call.cancel()

    def close(self) -> None:
        self.cancel()
        self._requests.put(None)
        self._channel.close()
        self._slots = None

    def _next(self) -> bytes:
        try:
            message = next(self._call)
        except grpc.RpcError as error:
            raise Disconnected(self._label + self._endpoint.explain(error)) from None
        except StopIteration:
            raise Disconnected(self._label + "the server ended the call") from None
        self._pulse.messages += 1
        return message
