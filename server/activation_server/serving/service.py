"""The gRPC methods. They take and return bytes, so that chunks can bypass protobuf."""

import asyncio
import collections
import importlib.metadata
import json
import logging
from collections.abc import Awaitable, Callable
from typing import Any

import grpc
from google.protobuf.message import Message

from activation_client import wire
from activation_client.v1 import activations_pb2 as pb
from activation_server.errors import InputError
from activation_server.serving.feed import HEARTBEAT_SECONDS, Feed
from activation_server.serving.lookups import Lookups
from activation_server.serving.meters import Meter
from activation_server.serving.pump import Pump, wait_at_most
from activation_server.serving.requests import (
    MAX_TRAINERS,
    SUBSCRIBE_SECONDS,
    Refusal,
    Subscription,
    allowance_bytes,
    check_identity,
    check_subscription,
    identity_of,
    parse,
)
from activation_server.serving.session import Session
from activation_server.serving.status import status_of

log = logging.getLogger(__name__)

_MAX_DETAILS_BYTES = 2000  # Percent-encoding can triple it, and gRPC drops trailers past 8 KiB.


class Service:
    def __init__(self) -> None:
        self.activity = "starting"
        self._pump: Pump | None = None
        self._lookups: Lookups | None = None
        self._info = pb.Info()
        self._ready = asyncio.Event()
        self._failure: str | None = None
        self._calls: set[asyncio.Task[Any]] = set()
        self._sessions: list[Session] = []
        self._n_streams = 0
        self._sent_rows = Meter()
        self._left_out: collections.Counter[str] = collections.Counter()
        self.has_had_callers = False

    def open(self, pump: Pump, lookups: Lookups) -> None:
        self._lookups = lookups
        self._pump, self._info, self.activity = pump, _info_of(pump), "serving"
        self._ready.set()

    def fail(self, message: str) -> None:
        """Every call, open or to come, ends with this."""
        self._failure = f"The server has stopped: {message}"
        for call in self._calls:
            call.cancel()

    def status(self) -> pb.GetStatusResponse:
        if self._pump is None:
            return pb.GetStatusResponse(state=self.activity, bottleneck="none")
        return status_of(self._pump, self._sessions, self._sent_rows, self._left_out)

    def handler(self) -> grpc.GenericRpcHandler:
        def unary(method: Callable[[bytes], Awaitable[Message]]) -> grpc.RpcMethodHandler:
            async def handle(request: bytes, context: Any) -> bytes:
                response = await self._guard(method(request), context)
                return b"" if response is None else response.SerializeToString()  # None if the caller has gone.

            return grpc.unary_unary_rpc_method_handler(handle)

        async def stream(requests: object, context: Any) -> None:
            await self._guard(self._stream(context), context)

        methods = {
            "GetActivations": unary(self._get_activations),
            "GetInfo": unary(self._get_info),
            "GetSequence": unary(self._get_sequence),
            "GetStatus": unary(self._get_status),
            "Stream": grpc.stream_stream_rpc_method_handler(stream),
        }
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
        except asyncio.CancelledError:
            if not self._failure or context.done():
                raise
            code, details = grpc.StatusCode.ABORTED, self._failure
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
            await context.abort(code, details.encode()[:_MAX_DETAILS_BYTES].decode(errors="ignore"))

    def _starting(self) -> pb.Waiting:
        return pb.Waiting(reason=f"the server is starting: {self.activity}", healthy=True)

    def _check_expected(self, request: pb.GetInfoRequest | pb.GetSequenceRequest | pb.GetActivationsRequest) -> None:
        if request.HasField("expected"):
            check_identity(request.expected, self._info.identity)

    async def _get_info(self, message: bytes) -> pb.GetInfoResponse:
        request = parse(message, pb.GetInfoRequest)
        if self._pump is None:
            return pb.GetInfoResponse(waiting=self._starting())
        self._check_expected(request)
        response, description = pb.GetInfoResponse(info=self._info), self._pump.stream.description
        response.info.mean, response.info.std = description.mean.tobytes(), description.std.tobytes()
        return response

    async def _get_sequence(self, message: bytes) -> pb.GetSequenceResponse:
        request = parse(message, pb.GetSequenceRequest)
        if self._lookups is None:
            return pb.GetSequenceResponse(waiting=self._starting())
        self._check_expected(request)
        return await self._lookups.sequence(request)

    async def _get_activations(self, message: bytes) -> pb.GetActivationsResponse:
        request = parse(message, pb.GetActivationsRequest)
        if self._lookups is None:
            return pb.GetActivationsResponse(waiting=self._starting())
        self._check_expected(request)
        return await self._lookups.activations(request)

    async def _get_status(self, message: bytes) -> pb.GetStatusResponse:
        parse(message, pb.GetStatusRequest)
        return self.status()

    async def _stream(self, context: Any) -> None:
        if self._n_streams >= MAX_TRAINERS:
            raise Refusal(f"The server has its limit of {MAX_TRAINERS} trainers.", grpc.StatusCode.RESOURCE_EXHAUSTED)
        self._n_streams += 1
        try:
            request = await _read_subscription(context)
            while self._pump is None:
                await context.write(pb.StreamResponse(waiting=self._starting()).SerializeToString())
                await wait_at_most(HEARTBEAT_SECONDS, self._ready)
            await self._run_session(context, request, self._pump)
        finally:
            self._n_streams -= 1

    async def _run_session(self, context: Any, request: pb.Subscribe, pump: Pump) -> None:
        subscription = check_subscription(request, pump.stream.description)
        ring_room = self._check_memory(subscription, pump)
        peer = context.peer()
        feed = Feed(pump, subscription)
        session = Session(context, peer, subscription, feed, self._sent_rows)
        self._sessions.append(session)
        level = logging.DEBUG if subscription.is_validation else logging.INFO
        log.log(level, "Trainer %r has connected", subscription.name)
        try:
            await session.run(self._info, ring_room)
        finally:
            feed.close()
            self._sessions.remove(session)
            if feed.rows_left_out and not subscription.is_validation and not subscription.rank:
                self._left_out["rows in last partial batches"] += feed.rows_left_out
            log.log(level, "Trainer %r has left, at row %s", subscription.name, f"{feed.cursor.position.row:,}")

    def _check_memory(self, subscription: Subscription, pump: Pump) -> int:
        """Returns the bytes that are left for its ring."""
        description = pump.stream.description
        allowance = allowance_bytes(description)
        # A batch keeps its rows' slabs alive, with every site, however few were asked for.
        rows = subscription.batch_size + sum(session.subscription.batch_size for session in self._sessions)
        if (needed := rows * description.row_bytes) > allowance:
            raise Refusal(
                f"One batch for each trainer would take {needed} bytes, and the limit is {allowance}. "
                "Ask for a smaller batch_size.",
                grpc.StatusCode.RESOURCE_EXHAUSTED,
            )
        return allowance - sum(session.ring_bytes for session in self._sessions)


async def _read_subscription(context: Any) -> pb.Subscribe:
    try:
        message = await asyncio.wait_for(context.read(), SUBSCRIBE_SECONDS)
    except TimeoutError:
        raise Refusal(f"No Subscribe came in {SUBSCRIBE_SECONDS} s.", grpc.StatusCode.DEADLINE_EXCEEDED) from None
    request = parse(b"" if message is grpc.aio.EOF else message, pb.StreamRequest)
    if not request.HasField("subscribe"):
        raise Refusal("The first message must be a Subscribe.")
    return request.subscribe


def _info_of(pump: Pump) -> pb.Info:
    description = pump.stream.description
    return pb.Info(
        sites=[pb.Site(model=model, hook=hook) for model, hook in description.sites],
        d_model=description.d_model,
        batch_size=description.batch_size,
        identity=identity_of(description),
        config=json.dumps(description.config),
        validation_rows=pump.validation.end.row,
        server_version=importlib.metadata.version("activation-server"),
    )
