"""One `Stream` call, to a server or to one of its shards."""

import collections
import queue
import threading
from dataclasses import dataclass, field
from typing import Any

import grpc
import numpy as np

from activation_client.core import wire
from activation_client.errors import ServerError
from activation_client.stream import carriers, forks
from activation_client.stream.endpoint import Endpoint, log
from activation_client.v1 import activations_pb2 as pb

_MOST_FAILED_SOCKETS = 2
_SILENT = "the server has gone silent"


class Disconnected(Exception):
    """The call has ended, and another is worth trying."""


@dataclass
class Progress:
    """How a prefetcher is getting on, across all its calls. The trainer's thread looks at it while it waits."""

    reason: str = "connecting"
    failure: str = ""
    """Why the last call ended, until another has begun to stream."""
    silent_seconds: float = 0.0
    advances: int = 0
    failed_sockets: collections.Counter[str] = field(default_factory=collections.Counter)
    """By address: the direct sockets that have failed since a whole payload last came."""


class Call:
    """An open `Stream` call, with the carrier of its payloads. `send` and `cancel` may be called from any thread."""

    def __init__(self, endpoint: Endpoint, subscribe: pb.Subscribe, progress: Progress, label: str = "") -> None:
        """`label` goes before every reason for waiting."""
        self._endpoint, self._progress, self._label = endpoint, progress, label
        self._carrier: carriers.Carrier = carriers.Chunks(self._next)
        self._direct: carriers.Direct | None = None
        self._is_cancelled = self._has_started = False
        self._requests: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self.send(subscribe=subscribe)
        self._channel = endpoint.open_channel()
        stream: Any = self._channel.stream_stream(f"/{wire.SERVICE}/Stream")
        self._call = forks.leak_in_children(stream(iter(self._requests.get, None), metadata=endpoint.metadata))

    def send(self, **kind: Any) -> None:
        self._requests.put(pb.StreamRequest(**kind).SerializeToString())

    def receive(self, *kinds: str) -> Any:
        """The content of the next message that is not `Waiting`, which must be of one of `kinds`."""
        if self._has_started:
            self._progress.reason = self._label + _SILENT
        else:  # A retry goes past the front and the healthy shards, which are not to blame.
            self._progress.reason = self._progress.failure or self._label + "connecting"
        while True:
            response = pb.StreamResponse.FromString(self._next())
            if (kind := response.WhichOneof("kind")) == "waiting":
                self._progress.reason = self._label + response.waiting.reason
                self._progress.advances += response.waiting.healthy
            elif kind in kinds:
                self._has_started = True
                return getattr(response, kind)
            elif kind is not None:
                raise self.broke(f"sent a {kind} out of turn")

    def choose_carrier(self, started: pb.Started) -> None:
        """The ring, or else the direct socket, or else chunks."""
        if started.HasField("ring") and (ring := carriers.attach_ring(started.ring, started.prefetch)):
            self._carrier = ring
            self.send(ring_attached=pb.RingAttached())
        elif started.HasField("direct"):
            self._attach_direct(started.direct)

    def read_payload(self, header: pb.BatchHeader, targets: list[np.ndarray]) -> None:
        """Fills flat uint8 arrays, one after another."""
        progress = self._progress
        progress.reason = self._label + _SILENT
        try:
            for _ in self._carrier.read(header, targets):
                progress.advances, progress.silent_seconds = progress.advances + 1, 0.0
        except carriers.WrongSize:
            raise self.broke("sent a payload that is not the size of its batch") from None
        except OSError as error:
            progress.failed_sockets[self._endpoint.address] += 1
            raise Disconnected(f"{self._label}the direct socket failed: {error}") from None
        progress.failed_sockets.pop(self._endpoint.address, None)

    def broke(self, what: str) -> ServerError:
        return ServerError(f"{self._endpoint.label} {what}.")

    def cancel(self) -> None:
        self._is_cancelled = True
        self._call.cancel()
        if self._direct:
            self._direct.cancel()

    def check_open(self) -> None:
        if self._is_cancelled:
            raise Disconnected("the call was cancelled")

    def close(self) -> None:
        self.cancel()
        self._requests.put(None)
        self._channel.close()
        if self._direct:
            self._direct.close()
        del self._carrier  # Now, because it may refer back to this call, and hold a ring.

    def _attach_direct(self, offer: pb.DirectOffer) -> None:
        if self._progress.failed_sockets[self._endpoint.address] >= _MOST_FAILED_SOCKETS:
            message = "Batches will come over gRPC, because sockets to port %d of %s keep failing. Check the firewall."
            log.warning(message, offer.port, self._endpoint.host)
        elif direct := carriers.attach_direct(offer, self._endpoint.host):
            self._carrier = self._direct = direct
            self.send(direct_attached=pb.DirectAttached())

    def _next(self) -> bytes:
        try:
            message = next(self._call)
        except grpc.RpcError as error:
            raise Disconnected(self._label + self._endpoint.explain(error)) from None
        except StopIteration:
            raise Disconnected(self._label + "the server ended the call") from None
        self._progress.silent_seconds, self._endpoint.has_answered = 0.0, True
        return message


def choose_carriers(calls: list[Call], answers: list[pb.Started]) -> None:
    """Side by side, so that ports that do not answer cost one wait in all."""
    threads = [
        threading.Thread(target=call.choose_carrier, args=(answer,), name="activation-carrier", daemon=True)
        for call, answer in zip(calls, answers, strict=True)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
