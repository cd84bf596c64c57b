"""The gRPC methods, whoever answers them. They take and return bytes, so that chunks can bypass protobuf."""

import asyncio
import contextlib
import logging
import re
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Awaitable, Callable
from functools import partial
from typing import Any

import grpc

from activation_client.core import wire
from activation_client.v1 import activations_pb2 as pb
from activation_server.errors import InputError, printable
from activation_server.host_memory import QUERIES, Budget
from activation_server.rpc.requests import MAX_QUERY_BYTES, MAX_TRAINERS, SUBSCRIBE_SECONDS, Query, parse
from activation_server.stream.rows import PositionError
from activation_server.transport.refusal import Refusal, refusing
from activation_server.units import format_bytes

log = logging.getLogger(__name__)

Responses = AsyncGenerator[Any, None]
"""Any number with `waiting` set, and then the answer. If they end with no answer, the caller asks again."""

_MOST_QUERIES_BYTES = 4 * MAX_QUERY_BYTES  # Of all together.
_UPLOAD_COPY_BYTES = 64 << 20  # It is copied a few sequences at a time.
_MAX_DETAILS_BYTES = 2000  # Percent-encoding can triple it, and gRPC drops trailers past 8 KiB.


class NoRoom(Refusal):
    """A trainer would pass a limit that all trainers share."""

    def __init__(self, message: str) -> None:
        super().__init__(message, grpc.StatusCode.RESOURCE_EXHAUSTED)


class Service(ABC):
    """What answers on a port. It admits calls within the limits, and ends each with a status that says why."""

    def __init__(self) -> None:
        self.has_had_callers = False
        self._failure: str | None = None
        self._calls: set[asyncio.Task[Any]] = set()
        self.memory = Budget()
        self._queries: dict[Query, int] = {}
        """The bytes that each query may hold."""
        self._streams: dict[object, asyncio.Task[Any]] = {}
        """The calls that count towards `MAX_TRAINERS`, by `client_id` or else by themselves."""

    @abstractmethod
    async def run(self, announce: Callable[[], Awaitable[None]]) -> None:
        """Gets ready, announces that, and works until it is cancelled or fails."""

    @abstractmethod
    async def status(self) -> pb.GetStatusResponse: ...

    @abstractmethod
    def answer(self, query: Query) -> Responses:
        """Closing the result cancels the work."""

    @abstractmethod
    async def stream(self, request: pb.Subscribe, context: Any) -> None: ...

    def memory_in_use(self) -> dict[str, int]:
        """What callers hold, under the names of `self.memory`."""
        return {QUERIES: sum(self._queries.values())}

    def why_not_ready(self) -> pb.Waiting | None:
        """Until the memory is planned, no upload is taken."""
        return None

    def answer_bytes(self, query: Query) -> int:
        """The most host memory that answering takes, if that may be much."""
        return 0

    async def answer_within_memory(self, query: Query) -> Responses:
        """`answer`, if there is room for the query's upload and its answer. Otherwise it says to ask again."""
        try:
            size = _upload_bytes(query) + self.answer_bytes(query)
            if size and (waiting := self._reserve(query, size)):
                yield query.response(waiting=waiting)
                return
            async with contextlib.aclosing(self.answer(query)) as responses:
                async for response in responses:
                    yield response
        finally:
            self._queries.pop(query, None)

    def fail(self, message: str) -> None:
        """Every call, open or to come, ends with this."""
        self._failure = f"The server has stopped: {message}"
        for call in self._calls:
            call.cancel()

    def handlers(self) -> list[grpc.GenericRpcHandler]:
        def guarded(work: Callable[[Any], Awaitable[None]]) -> grpc.RpcMethodHandler:
            async def handle(requests: object, context: Any) -> None:
                await self._guard(work(context), context)

            return grpc.stream_stream_rpc_method_handler(handle)  # Fits a call of any shape.

        methods = {"Stream": guarded(self._admit), "GetStatus": guarded(self._send_status)}
        for method in pb.DESCRIPTOR.services_by_name["ActivationService"].methods:
            methods.setdefault(method.name, guarded(partial(self._send_answer, method.name, method.server_streaming)))
        return [grpc.method_handlers_generic_handler(wire.SERVICE, methods), _OtherProtocols()]

    async def _guard(self, work: Any, context: Any) -> None:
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
            code, details = grpc.StatusCode.OUT_OF_RANGE, str(error)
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

    async def _send_status(self, context: Any) -> None:
        await _read(context, pb.GetStatusRequest)
        await context.write((await self.status()).SerializeToString())

    async def _send_answer(self, method: str, may_send_many: bool, context: Any) -> None:
        query = Query(method, await _read(context, getattr(pb, f"{method}Request")))
        try:
            if method == "Evaluate" and (waiting := self.why_not_ready() or await self._receive_upload(query, context)):
                await context.write(query.response(waiting=waiting).SerializeToString())
            elif may_send_many:
                async with contextlib.aclosing(self.answer_within_memory(query)) as responses:
                    async for response in responses:
                        await context.write(response.SerializeToString())
            else:
                await context.write((await last_of(self.answer_within_memory(query))).SerializeToString())
        finally:
            self._queries.pop(query, None)

    async def _receive_upload(self, query: Query, context: Any) -> pb.Waiting | None:
        """Fills `query.upload`, or says why the call must be made again."""
        query.upload.extend(query.request.upload)
        query.request.ClearField("upload")
        while True:
            if len(query.upload) > MAX_QUERY_BYTES:
                raise Refusal(f"The reconstruction is past the limit of {MAX_QUERY_BYTES:,} bytes. Lower batch_size.")
            if waiting := self._reserve(query, _upload_bytes(query)):
                return waiting
            if (part := await context.read()) is grpc.aio.EOF:
                return None
            query.upload.extend(parse(part, pb.EvaluateRequest).upload)

    def _reserve(self, query: Query, n_bytes: int) -> pb.Waiting | None:
        """Sets what this query may hold, or says why it must be made again. Refuses one that no wait would help."""
        self._queries[query] = 0
        in_use = self.memory_in_use()
        if n_bytes > (most := self.memory.room(QUERIES, in_use | {QUERIES: 0})):
            raise Refusal(
                f"The call needs more than the {format_bytes(int(most))} that the server's memory has room for. "
                "Lower batch_size, or give the server more memory."
            )
        room = min(self.memory.room(QUERIES, in_use), _MOST_QUERIES_BYTES - in_use[QUERIES])
        if n_bytes > room or len(self._queries) > MAX_TRAINERS:
            return pb.Waiting(reason="other queries have taken all of the server's room for them", healthy=True)
        self._queries[query] = n_bytes
        return None

    async def _admit(self, context: Any) -> None:
        """A client that reconnects takes over from its earlier call, which may not yet be known to be dead."""
        first = await _read(context, pb.StreamRequest)
        if not first.HasField("subscribe"):
            raise Refusal("The first message must be a Subscribe.")
        own = _this_task()
        key = first.subscribe.client_id or own
        earlier = self._streams.get(key)
        if not earlier and len(self._streams) >= MAX_TRAINERS:
            raise NoRoom(f"The server has its limit of {MAX_TRAINERS} trainers.")
        self._streams[key] = own
        try:
            if earlier:
                earlier.cancel()
                await asyncio.wait([earlier])
            await self.stream(first.subscribe, context)
        finally:
            if self._streams.get(key) is own:
                del self._streams[key]


class _OtherProtocols(grpc.GenericRpcHandler):
    """Refuses every call of a client with another protocol number, and says which side to upgrade."""

    def service(self, handler_call_details: Any) -> grpc.RpcMethodHandler | None:
        found = re.match(r"/activation_client\.v(\d{1,9})\.ActivationService/", handler_call_details.method)
        if not found or (theirs := int(found[1])) == wire.PROTOCOL:
            return None
        older = "client (or relay)" if theirs < wire.PROTOCOL else "server"
        return refusing(
            grpc.StatusCode.INVALID_ARGUMENT,
            f"The client speaks protocol {theirs}, and the server protocol {wire.PROTOCOL}. Upgrade the {older}, so "
            "that both have the same release of activation-server.",
        )


async def last_of(responses: Responses) -> Any:
    return [response async for response in responses][-1]


def _upload_bytes(query: Query) -> int:
    return len(query.upload) + min(len(query.upload), _UPLOAD_COPY_BYTES)


def _this_task() -> asyncio.Task[Any]:
    task = asyncio.current_task()
    assert task is not None
    return task


async def _read(context: Any, kind: Any) -> Any:
    """A call's first message."""
    try:
        message = await asyncio.wait_for(context.read(), SUBSCRIBE_SECONDS)
    except TimeoutError:
        message = f"No {kind.__name__} came in {SUBSCRIBE_SECONDS} s."
        raise Refusal(message, grpc.StatusCode.DEADLINE_EXCEEDED) from None
    return parse(b"" if message is grpc.aio.EOF else message, kind)
