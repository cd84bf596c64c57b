"""One `Stream` call, to a server or to one of its shards."""

import queue
from dataclasses import dataclass
from typing import Any

import grpc
import numpy as np

from activation_client import wire
from activation_client.errors import ServerError
from activation_client.stream import carriers, forks
from activation_client.stream.endpoint import Endpoint
from activation_client.v1 import activations_pb2 as pb

_NOTHING = np.zeros(0, np.uint8)


class Disconnected(Exception):
    """The call has ended, and another is worth trying."""


@dataclass
class Progress:
    """What the trainer's thread sees of the calls while it waits."""

    reason: str = "connecting"
    silent_seconds: float = 0.0
    advances: int = 0


class Call:
    """`send` and `cancel` may be called from any thread."""

    def __init__(self, endpoint: Endpoint, subscribe: pb.Subscribe, progress: Progress, label: str = "") -> None:
        """`label` goes before every reason for waiting."""
        self._endpoint, self._progress, self._label = endpoint, progress, label
        self._carrier: carriers.Carrier = carriers.Chunks(self._next)
        self._is_cancelled = False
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
                self._progress.reason = self._label + response.waiting.reason
                self._progress.advances += response.waiting.healthy
            elif kind in kinds:
                self._progress.reason = self._label + "the server has gone silent"
                return getattr(response, kind)
            elif kind is not None:
                raise self.broke(f"sent a {kind} out of turn")

    def choose_carrier(self, started: pb.Started) -> None:
        if started.HasField("ring") and (ring := carriers.attach_ring(started.ring, started.prefetch)):
            self._carrier = ring
            self.send(ring_attached=pb.RingAttached())

    def read_payload(self, header: pb.BatchHeader, targets: list[np.ndarray]) -> None:
        """Fills flat uint8 arrays, one after another. numpy copies without the GIL."""
        parts, source = self._carrier.parts(header), _NOTHING
        for target in targets:
            while len(target):
                if not len(source) and not len(source := next(parts, _NOTHING)):
                    raise self.broke("sent chunks that do not add up to their batch")
                size = min(len(source), len(target))
                target[:size] = source[:size]
                source, target = source[size:], target[size:]
                self._progress.advances += 1
        if len(source):
            raise self.broke("sent chunks that do not add up to their batch")

    def broke(self, what: str) -> ServerError:
        return ServerError(f"{self._endpoint.address} {what}.")

    def cancel(self) -> None:
        self._is_cancelled = True
        self._call.cancel()

    def check_open(self) -> None:
        if self._is_cancelled:
            raise Disconnected("the call was cancelled")

    def close(self) -> None:
        self.cancel()
        self._requests.put(None)
        self._channel.close()
        del self._carrier  # Now, because it may refer back to this call, and hold a ring.

    def _next(self) -> bytes:
        try:
            message = next(self._call)
        except grpc.RpcError as error:
            raise Disconnected(self._label + self._endpoint.explain(error)) from None
        except StopIteration:
            raise Disconnected(self._label + "the server ended the call") from None
        self._progress.silent_seconds = 0.0
        return message
