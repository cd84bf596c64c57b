"""The gRPC methods, whoever answers them. They take and return bytes, so that chunks can bypass protobuf."""

import asyncio
import logging
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

import grpc

from activation_client.core import wire
from activation_client.v1 import activations_pb2 as pb
from activation_server.errors import InputError, printable
from activation_server.rpc.requests import MAX_LOOKUP_BYTES, MAX_TRAINERS, SUBSCRIBE_SECONDS, parse
from activation_server.stream.rows import PositionError
from activation_server.transport.refusal import Refusal

log = logging.getLogger(__name__)

LOOKUPS: dict[str, tuple[Any, Any]] = {
    "Evaluate": (pb.EvaluateRequest, pb.EvaluateResponse),
    "GetSequences": (pb.GetSequencesRequest, pb.GetSequencesResponse),
    "GetActivations": (pb.GetActivationsRequest, pb.GetActivationsResponse),
    "GetInfo": (pb.GetInfoRequest, pb.GetInfoResponse),
    "GetSequence": (pb.GetSequenceRequest, pb.GetSequenceResponse),
}
"""The methods that need the models or the data, and answer `waiting` until those are there."""

_MOST_UPLOADED_BYTES = 4 * MAX_LOOKUP_BYTES  # Of all evaluations together.
_MAX_DETAILS_BYTES = 2000  # Percent-encoding can triple it, and gRPC drops trailers past 8 KiB.


class NoRoom(Refusal):
    """A trainer would pass a limit that all trainers share."""

    def __init__(self, message: str) -> None:
        super().__init__(message, grpc.StatusCode.RESOURCE_EXHAUSTED)


@dataclass(frozen=True)
class _Stream:
    """A call that counts towards `MAX_TRAINERS`."""

    name: str
    call: asyncio.Task[Any]


class Service(ABC):
    def __init__(self) -> None:
        self.has_had_callers = False
        self._failure: str | None = None
        self._calls: set[asyncio.Task[Any]] = set()
        self._uploads: dict[object, int] = {}
        """The bytes that each evaluation holds."""
        self._streams: dict[object, _Stream] = {}
        """By `client_id`, or by the call itself if it gave none."""

    @abstractmethod
    async def run(self, announce: Callable[[], Awaitable[None]]) -> None:
        """Gets ready, announces that, and works until it is cancelled or fails."""

    @abstractmethod
    async def status(self) -> pb.GetStatusResponse: ...

    @abstractmethod
    async def look_up(self, method: str, message: bytes) -> bytes:
        """One of `LOOKUPS`."""

    @abstractmethod
    async def stream(self, request: pb.Subscribe, context: Any) -> None: ...

    def fail(self, message: str) -> None:
        """Every call, open or to come, ends with this."""
        self._failure = f"The server has stopped: {message}"
        for call in self._calls:
            call.cancel()

    def handler(self) -> grpc.GenericRpcHandler:
        def unary(method: str) -> grpc.RpcMethodHandler:
            async def handle(message: bytes, context: Any) -> bytes:
                work = self.look_up(method, message) if method in LOOKUPS else self._get_status(message)
                return await self._guard(work, context) or b""  # None if the caller has gone.

            return grpc.unary_unary_rpc_method_handler(handle)

        async def stream(requests: object, context: Any) -> None:
            await self._guard(self._admit(context), context)

        async def evaluate(requests: object, context: Any) -> bytes:
            return await self._guard(self._evaluate(context), context) or b""

        methods = {method: unary(method) for method in (*LOOKUPS, "GetStatus")}
        methods["Evaluate"] = grpc.stream_unary_rpc_method_handler(evaluate)
        methods["Stream"] = grpc.stream_stream_rpc_method_handler(stream)
        return grpc.method_handlers_generic_handler(wire.SERVICE, methods)

    async def _guard(self, work: Any, context: Any) -> Any:
        """Turns whatever ends a call into a status that says why."""
        self.has_had_callers = True
        call = asyncio.create_task(work)
        self._calls.add(call)
        if self._failure:
            call.cancel()
        try:
            return await call
        except Refusal as refusal:
            code, details = refusal.code, str(refusal)
        except PositionError as error:
            code, details = grpc.StatusCode.FAILED_PRECONDITION, str(error)
        except asyncio.CancelledError:
            if context.done() or _this_task().cancelling():
                raise
            code = grpc.StatusCode.ABORTED if self._failure else grpc.StatusCode.UNAVAILABLE
            details = self._failure or "A later call with the same client_id has replaced this one."
        except grpc.aio.BaseError:  # The trainer went away during a write.
            code, details = grpc.StatusCode.UNAVAILABLE, "The connection broke."
        except InputError as error:
            code, details = grpc.StatusCode.ABORTED, str(error)
        except Exception as error:
            log.exception("A call failed")
            code, details = grpc.StatusCode.ABORTED, f"The call failed on the server: {error!r}"
        finally:
            self._calls.discard(call)
        if not context.done():
            await context.abort(code, printable(details).encode()[:_MAX_DETAILS_BYTES].decode(errors="ignore"))

    async def _get_status(self, message: bytes) -> bytes:
        parse(message, pb.GetStatusRequest)
        return (await self.status()).SerializeToString()

    async def _evaluate(self, context: Any) -> bytes:
        """Serialized messages that are joined parse as their merger. A call that finds no room is made again."""
        call, parts = _this_task(), []
        self._uploads[call] = 0
        try:
            while (part := await context.read()) is not grpc.aio.EOF:
                parts.append(part)
                self._uploads[call] += len(part)
                if self._uploads[call] > MAX_LOOKUP_BYTES:
                    raise Refusal(
                        f"The reconstruction is past the limit of {MAX_LOOKUP_BYTES:,} bytes. Lower batch_size."
                    )
                if len(self._uploads) > MAX_TRAINERS or sum(self._uploads.values()) > _MOST_UPLOADED_BYTES:
                    raise Refusal("Other evaluations have taken all the room.", grpc.StatusCode.UNAVAILABLE)
            message, parts = b"".join(parts), []
            return await self.look_up("Evaluate", message)
        finally:
            del self._uploads[call]

    async def _admit(self, context: Any) -> None:
        request = await _read_subscription(context)
        try:
            await self._take_place(request, context)
        except NoRoom as refusal:
            # With no id, a namesake may be this client's own dead call, which keepalive will soon end.
            if not request.client_id and request.name and any(request.name == s.name for s in self._streams.values()):
                refusal.code = grpc.StatusCode.UNAVAILABLE
            raise

    async def _take_place(self, request: pb.Subscribe, context: Any) -> None:
        """A client that reconnects takes over from its earlier call, which may not yet be known to be dead."""
        own = _Stream(request.name, _this_task())
        key = request.client_id or own.call
        earlier = self._streams.get(key)
        if not earlier and len(self._streams) >= MAX_TRAINERS:
            raise NoRoom(f"The server has its limit of {MAX_TRAINERS} trainers.")
        self._streams[key] = own
        try:
            if earlier:
                earlier.call.cancel()
                await asyncio.wait([earlier.call])
            await self.stream(request, context)
        finally:
            if self._streams.get(key) is own:
                del self._streams[key]


def _this_task() -> asyncio.Task[Any]:
    task = asyncio.current_task()
    assert task is not None
    return task


async def _read_subscription(context: Any) -> pb.Subscribe:
    try:
        message = await asyncio.wait_for(context.read(), SUBSCRIBE_SECONDS)
    except TimeoutError:
        raise Refusal(f"No Subscribe came in {SUBSCRIBE_SECONDS} s.", grpc.StatusCode.DEADLINE_EXCEEDED) from None
    request = parse(b"" if message is grpc.aio.EOF else message, pb.StreamRequest)
    if not request.HasField("subscribe"):
        raise Refusal("The first message must be a Subscribe.")
    return request.subscribe
