"""The processes that a `RemoteStream` reads: a relay's other server, or a recorder's own shards."""

import asyncio
import collections
import contextlib
import logging
import math
import os
import socket
import time
from abc import ABC, abstractmethod
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Protocol

import grpc

from activation_client import ActivationError, StateMismatchError
from activation_client.core.host_memory import HostMemory
from activation_client.core.layout import shard_of
from activation_client.core.reminder import Reminder
from activation_client.stream.call import Disconnected
from activation_client.stream.endpoint import RETRY_SECONDS, Endpoint
from activation_client.stream.prefetch import Connection, Prefetcher
from activation_client.v1 import activations_pb2 as pb
from activation_server.errors import InputError, UpstreamError
from activation_server.rpc.methods import LOOKUPS
from activation_server.rpc.requests import MAX_TRAINERS, OTHER_STREAM
from activation_server.stream.rows import Position, PositionError, check_not_reshuffled
from activation_server.transport.refusal import Refusal

log = logging.getLogger(__name__)

_LOOKUP_SECONDS = 86_400  # Keepalive ends a call to a dead peer, and each trainer has a timeout of its own.
_STATUS_SECONDS = 2.0
_HEALTHY_SECONDS = 1.0
_NEW_WAIT_SECONDS = 5.0
_MOST_REASON_CHARACTERS = 1000  # Relays that name one another in a circle would lengthen a reason for ever.

_RELAY_REMEDIES = {
    "Set ACTIVATION_TOKEN to": "Set the relay's ACTIVATION_UPSTREAM_TOKEN to",
    "pass tls": "give the relay --upstream-tls",
    "file as tls": "file as --upstream-tls",
    "Leave out tls": "Leave out --upstream-tls",
}
"""The client's messages are written for a trainer."""


def shard_for(method: str, request: Any, shards: int) -> int:
    """The shard that answers one of `LOOKUPS`."""
    ids = [request.sequence] if method == "GetSequence" else getattr(request, "sequences", [])
    return shard_of(ids[0], shards) if ids else 0


class Upstream(ABC):
    """It may be used from any thread."""

    name: str
    """What its status calls the reader."""
    uses_tls = False

    def __init__(self) -> None:
        self.identity: pb.Identity | None = None
        """Once set, no call is answered from another stream."""
        self._reason, self._progressed_at = self.describe("connecting"), -math.inf
        self._noted_at = self._began_at = -math.inf
        self._reminder = Reminder()
        # Threads for each method, so that slow calls of one kind cannot keep another kind waiting.
        self._threads = {method: ThreadPoolExecutor(MAX_TRAINERS, method) for method in LOOKUPS}

    @abstractmethod
    def prefetcher(self, subscribe: pb.Subscribe) -> Prefetcher: ...

    @abstractmethod
    def describe(self, reason: str) -> str:
        """Its reason for a wait, as trainers should hear it."""

    @abstractmethod
    def failure(self, error: ActivationError) -> Exception:
        """What to raise for an error that reconnecting does not mend."""

    @abstractmethod
    def check_alive(self) -> None:
        """Raises `InputError` if it has failed for good."""

    @abstractmethod
    def check_start(self, start: Position) -> None:
        """As `Stream.check`, as far as that can be told without a call."""

    @abstractmethod
    def dropped(self) -> dict[str, int]:
        """As `Stream.dropped`. It may take seconds."""

    @abstractmethod
    def _endpoint_for(self, method: str, request: Any) -> Endpoint | pb.Waiting: ...

    async def pass_on(self, method: str, request: Any) -> Any:
        """One attempt at one of `LOOKUPS`. A `Refusal` has the upstream's status code and message."""
        return await asyncio.wrap_future(self._threads[method].submit(self._call, method, request))

    def insist(self, method: str, request: Any) -> Any:
        """One of `LOOKUPS`, until it is answered or refused."""
        while True:
            self.check_alive()
            try:
                if not (response := self._call(method, request)).HasField("waiting"):
                    return response
                self.note_wait(response.waiting.reason, response.waiting.healthy)
            except Refusal as refusal:
                if refusal.code != grpc.StatusCode.UNAVAILABLE:
                    raise
                if isinstance(refusal.__cause__, ActivationError):
                    raise self.failure(refusal.__cause__) from None
                self.note_wait(str(refusal), healthy=False)
            time.sleep(RETRY_SECONDS)

    def note_wait(self, reason: str, healthy: bool) -> None:
        """Call it several times a second while a wait lasts. A long one is logged."""
        now, self._reason = time.monotonic(), reason
        if healthy:
            self._progressed_at = now
        if now - self._noted_at > _NEW_WAIT_SECONDS:
            self._began_at, self._reminder = now, Reminder()
        self._noted_at = now
        if self._reminder.is_due(now - self._began_at):
            log.info("Waiting for %s", reason)

    def waiting(self) -> pb.Waiting:
        """The latest wait."""
        return pb.Waiting(reason=self._reason, healthy=time.monotonic() - self._progressed_at < _HEALTHY_SECONDS)

    def _call(self, method: str, request: Any) -> Any:
        response_type = LOOKUPS[method][1]
        if self.identity is not None:
            request.expected.CopyFrom(self.identity)
        if isinstance(endpoint := self._endpoint_for(method, request), pb.Waiting):
            return response_type(waiting=endpoint)
        try:
            response = endpoint.call_once(method, request, response_type, _LOOKUP_SECONDS)
        except grpc.RpcError as error:
            code, details = error.code(), error.details() or ""
            if code not in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED):
                is_for_reader = code == grpc.StatusCode.UNAUTHENTICATED or OTHER_STREAM in details
                raise Refusal(self.describe(details) if is_for_reader else details, code) from None
            try:
                reason = endpoint.explain(error)
            except ActivationError as fault:  # Of TLS, which gRPC reports as it does a server that is down.
                raise Refusal(self.describe(str(fault)), grpc.StatusCode.UNAVAILABLE) from fault
            raise Refusal(self.describe(reason), grpc.StatusCode.UNAVAILABLE) from None
        if response.HasField("waiting"):
            response.waiting.reason = self.describe(response.waiting.reason)
        return response


class OtherServer(Upstream):
    """A relay's: a lone server, a front, a replay or another relay. Its failures end passes and not the relay."""

    def __init__(self, endpoint: Endpoint) -> None:
        self.name = f"relay {socket.gethostname()}:{os.getpid()}"
        self._endpoint, self.uses_tls = endpoint, endpoint.uses_tls
        super().__init__()

    def prefetcher(self, subscribe: pb.Subscribe) -> Prefetcher:
        return Prefetcher(self._endpoint, subscribe, HostMemory())

    def describe(self, reason: str) -> str:
        address = self._endpoint.address
        reason = reason.removeprefix(f"{address}: ")[:_MOST_REASON_CHARACTERS]
        for trainers, relays in _RELAY_REMEDIES.items():
            reason = reason.replace(trainers, relays)
        if reason.startswith(OTHER_STREAM):
            reason += " To serve the new stream instead, restart the relay."
        return f"the upstream {address}: {reason}"

    def failure(self, error: ActivationError) -> Exception:
        return (PositionError if isinstance(error, StateMismatchError) else UpstreamError)(self.describe(str(error)))

    def check_alive(self) -> None:
        """It may always come back."""

    def check_start(self, start: Position) -> None:
        """`Relay` asks it."""

    def dropped(self) -> dict[str, int]:
        return {}  # Its own status has them.

    def _endpoint_for(self, method: str, request: Any) -> Endpoint:
        return self._endpoint


class Directory(Protocol):
    """Knows where the shards are. It may be used from any thread."""

    size: int
    token: str | None

    def check(self) -> None:
        """Raises `InputError` if they have failed for good."""

    def waiting(self, shard: int | None = None) -> pb.Waiting | None:
        """Why that shard, or by default any, cannot be used."""

    def addresses(self) -> list[str]: ...


class _ShardsPrefetcher(Prefetcher):
    """It asks the directory, where a trainer asks the front."""

    directory: Directory

    def _connect(self) -> Connection:
        if waiting := self.directory.waiting():
            self.progress.advances += waiting.healthy
            raise Disconnected(waiting.reason)
        return self._connect_to_shards(self.directory.addresses())


class OwnShards(Upstream):
    """A recorder's. They have no front, and when they fail so does the recorder."""

    name = "recorder"

    def __init__(self, directory: Directory) -> None:
        super().__init__()
        self._directory = directory
        self._endpoint = Endpoint("127.0.0.1:0", directory.token, tls=False)
        self._dropped: dict[int, collections.Counter[str]] = {}

    def prefetcher(self, subscribe: pb.Subscribe) -> Prefetcher:
        prefetcher = _ShardsPrefetcher(self._endpoint, subscribe, HostMemory())
        prefetcher.directory = self._directory
        return prefetcher

    def describe(self, reason: str) -> str:
        return reason

    def failure(self, error: ActivationError) -> Exception:
        return InputError(f"A shard at {error}")

    def check_alive(self) -> None:
        self._directory.check()

    def check_start(self, start: Position) -> None:
        check_not_reshuffled(start)

    def dropped(self) -> dict[str, int]:
        for shard in range(self._directory.size):
            with contextlib.suppress(grpc.RpcError):
                if isinstance(endpoint := self._endpoint_of(shard), Endpoint):
                    request = pb.GetStatusRequest()
                    status = endpoint.call_once("GetStatus", request, pb.GetStatusResponse, _STATUS_SECONDS)
                    self._dropped[shard] = collections.Counter(dict(status.dropped))
        return dict(sum(self._dropped.values(), collections.Counter()))

    def _endpoint_for(self, method: str, request: Any) -> Endpoint | pb.Waiting:
        return self._endpoint_of(shard_for(method, request, self._directory.size))

    def _endpoint_of(self, shard: int) -> Endpoint | pb.Waiting:
        return self._directory.waiting(shard) or self._endpoint.of_shard(self._directory.addresses()[shard])
