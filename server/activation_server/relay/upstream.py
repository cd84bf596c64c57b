"""The server that a `RemoteStream` reads: how it is called, and what its failures mean."""

import asyncio
import logging
import math
import time
from typing import Any

import grpc

from activation_client import ActivationError
from activation_client.core.reminder import Reminder
from activation_client.stream.endpoint import RETRY_SECONDS, Endpoint
from activation_client.stream.question import Attempt
from activation_client.v1 import activations_pb2 as pb
from activation_server.rpc.methods import Responses
from activation_server.rpc.queries import Job
from activation_server.rpc.requests import Query
from activation_server.stream.rows import Position
from activation_server.transport.refusal import Refusal

log = logging.getLogger(__name__)

_CALL_SECONDS = 86_400  # Keepalive ends a call to a dead peer.
_HEALTHY_SECONDS = 1.0
_NEW_WAIT_SECONDS = 5.0
_MOST_REASON_CHARACTERS = 1000  # Relays that name one another in a circle would lengthen a reason for ever.

_TRAINERS_FAULTS = {
    grpc.StatusCode.INVALID_ARGUMENT,
    grpc.StatusCode.RESOURCE_EXHAUSTED,
    grpc.StatusCode.FAILED_PRECONDITION,
    grpc.StatusCode.OUT_OF_RANGE,
}
"""These go on to the trainer as they are. To a trainer, any other refusal is a failure of its server."""


class Upstream:
    """A lone server, a front, a replay or a relay, as its reader sees it. Any thread may use it."""

    def __init__(self, endpoint: Endpoint, name: str) -> None:
        """`name` is what the upstream's status calls the reader."""
        self.endpoint, self.name = endpoint, name
        self.identity: pb.Identity | None = None
        """Once set, no call is answered from another stream."""
        self.evaluations: list[Job] = []
        """Those that are being passed on."""
        self._most_epochs = 0.0
        self._reason, self._progressed_at = self.describe("connecting"), -math.inf
        self._noted_at = self._began_at = -math.inf
        self._reminder = Reminder()

    def check_alive(self) -> None:
        """Raises `InputError` if it has failed for good. Another's server may always come back."""

    def check_start(self, start: Position) -> None:
        """As `Stream.check`, as far as that can be told without a call."""

    def dropped(self) -> dict[str, int]:
        """As `Stream.dropped`. Another's server has them in its own status."""
        return {}

    def describe(self, reason: str) -> str:
        """The upstream's reason for a wait, as trainers should hear it."""
        return f"{self.endpoint.label}: {reason[:_MOST_REASON_CHARACTERS]}"

    def note_epochs(self, info: pb.Info) -> bool:
        """False if it serves fewer epochs than it once did. `epochs` is no part of its identity."""
        epochs = info.epochs or math.inf
        self._most_epochs = max(self._most_epochs, epochs)
        return epochs == self._most_epochs

    async def answer(self, query: Query) -> Responses:
        """One attempt. Closing the result cancels the call at the upstream too."""
        heard: asyncio.Queue[Any] = asyncio.Queue()
        loop = asyncio.get_running_loop()

        def deliver(response: Any) -> None:
            loop.call_soon_threadsafe(heard.put_nowait, response)

        attempt = Attempt(self.endpoint, query.method, self._expecting(query.request), query.upload, deliver)
        job = Job(query)
        if query.method == "Evaluate":
            self.evaluations.append(job)
        try:
            while (response := await heard.get()) is not None:
                if isinstance(response, grpc.RpcError):
                    yield query.response(waiting=self._why_unanswered(response))
                    return
                yield self._described(response)
        finally:
            attempt.cancel()
            self.evaluations = [each for each in self.evaluations if each is not job]

    def wait_for_answer(self, method: str, request: Any) -> Any:
        """Calls a method that has one response, until it is answered or raises `Refusal`."""
        response_type = getattr(pb, f"{method}Response")
        while True:
            self.check_alive()
            try:
                response = self.endpoint.call_once(method, self._expecting(request), response_type, _CALL_SECONDS)
                if not response.HasField("waiting"):
                    return response
                waiting = self._described(response).waiting
            except grpc.RpcError as error:
                waiting = self._why_unanswered(error)
            self.note_wait(waiting.reason, waiting.healthy)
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

    def _expecting(self, request: Any) -> Any:
        if self.identity is not None:
            request.expected.CopyFrom(self.identity)
        return request

    def _described(self, response: Any) -> Any:
        if response.HasField("waiting"):
            response.waiting.reason = self.describe(response.waiting.reason)
        return response

    def _why_unanswered(self, error: Any) -> pb.Waiting:
        """Raises `Refusal` if calling again cannot help."""
        try:
            return pb.Waiting(reason=self.describe(self.endpoint.explain(error)))
        except ActivationError as fault:
            code = error.code() if error.code() in _TRAINERS_FAULTS else grpc.StatusCode.ABORTED
            raise Refusal(str(fault), code) from None
