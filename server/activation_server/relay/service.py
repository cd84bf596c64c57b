"""Answers trainers from another server's stream."""

import asyncio
from collections.abc import Callable
from typing import Any

import grpc

from activation_client.v1 import activations_pb2 as pb
from activation_server.errors import printable
from activation_server.relay.upstream import Upstream
from activation_server.rpc.requests import parse
from activation_server.rpc.service import Served, StreamService
from activation_server.sharing.trainer import HEARTBEAT_SECONDS
from activation_server.stream.interface import Report
from activation_server.transport.refusal import Refusal


class Relay(StreamService):
    """An ordinary server, but for two things that only its upstream knows: why it is not ready, and its positions.

    A pass that is running would round another stream's position to one of its own. So the upstream is asked about each
    trainer's start, before that trainer joins any pass.
    """

    def __init__(self, upstream: Upstream, opener: Callable[[Report], Served]) -> None:
        super().__init__(opener)
        self._source = upstream

    async def status(self) -> pb.GetStatusResponse:
        status = await super().status()
        if not self._ready.is_set():
            status.state = f"waiting for {self._source.waiting().reason}"
        return status

    async def look_up(self, method: str, message: bytes) -> bytes:
        answer = await super().look_up(method, message)
        if method == "GetInfo" and self._ready.is_set():
            request = parse(message, pb.GetInfoRequest)
            if request.HasField("start") and (found := await self._source.pass_on(method, request)).HasField("waiting"):
                return found.SerializeToString()
        return answer

    async def stream(self, request: pb.Subscribe, context: Any) -> None:
        if request.split == pb.SPLIT_TRAIN and request.start != pb.Position():
            while waiting := await self._check_start(request, context):
                await _say(context, waiting)
                await asyncio.sleep(HEARTBEAT_SECONDS)
        await super().stream(request, context)

    def _starting(self) -> pb.Waiting:
        return self._source.waiting()

    async def _check_start(self, request: pb.Subscribe, context: Any) -> pb.Waiting | None:
        """Raises the upstream's refusal, or returns why it cannot answer yet."""
        expected = request.expected if request.HasField("expected") else None
        question = pb.GetInfoRequest(expected=expected, start=request.start, reads_widths=True)
        asking = asyncio.create_task(self.look_up("GetInfo", question.SerializeToString()))
        try:
            while not (await asyncio.wait([asking], timeout=HEARTBEAT_SECONDS))[0]:
                await _say(context, pb.Waiting(reason=self._source.describe("it has not answered")))
            answer = pb.GetInfoResponse.FromString(asking.result())
        except Refusal as refusal:
            if refusal.code != grpc.StatusCode.UNAVAILABLE:
                raise
            return pb.Waiting(reason=str(refusal))
        finally:
            asking.cancel()
        return answer.waiting if answer.HasField("waiting") else None


async def _say(context: Any, waiting: pb.Waiting) -> None:
    waiting = pb.Waiting(reason=printable(waiting.reason), healthy=waiting.healthy)
    await context.write(pb.StreamResponse(waiting=waiting).SerializeToString())
