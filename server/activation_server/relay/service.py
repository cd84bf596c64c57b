"""Answers trainers from another server's stream."""

import asyncio
import contextlib
from collections.abc import Callable
from typing import Any

import grpc

from activation_client.stream.endpoint import Wording
from activation_client.v1 import activations_pb2 as pb
from activation_server.errors import printable
from activation_server.relay.upstream import Upstream
from activation_server.rpc.methods import Responses, last_of
from activation_server.rpc.requests import Query
from activation_server.rpc.service import Served, StreamService
from activation_server.sharing.trainer import HEARTBEAT_SECONDS
from activation_server.stream.interface import Report
from activation_server.transport.refusal import Refusal

RESTART = "To serve the new stream instead, restart the relay."
WORDING = Wording("the upstream {address}", "the relay's ACTIVATION_UPSTREAM_TOKEN", "--upstream-tls", RESTART)


class Relay(StreamService):
    """A server whose stream is its upstream's.

    Its windows and validation split outlast a restart of the upstream, which may come back with another stream. A pass
    that is running would also round another stream's position to one of its own. So the upstream is asked about each
    trainer before that trainer gets any row.
    """

    def __init__(self, upstream: Upstream, opener: Callable[[Report], Served]) -> None:
        super().__init__(opener)
        self._source = upstream

    async def status(self) -> pb.GetStatusResponse:
        status = await super().status()
        if not self._ready.is_set():
            status.state = f"waiting for {self._source.waiting().reason}"
        return status

    async def answer(self, query: Query) -> Responses:
        async with contextlib.aclosing(super().answer(query)) as responses:
            async for response in responses:
                is_info = query.method == "GetInfo" and response.HasField("info")
                yield await self._confirmed(query, response) if is_info else response

    async def stream(self, request: pb.Subscribe, context: Any) -> None:
        while waiting := await self._check_trainer(request, context):
            await _say(context, waiting)
            await asyncio.sleep(HEARTBEAT_SECONDS)
        await super().stream(request, context)

    def _starting(self) -> pb.Waiting:
        return self._source.waiting()

    async def _confirmed(self, query: Query, own: pb.GetInfoResponse) -> pb.GetInfoResponse:
        """`own`, once the upstream has confirmed that it still has this stream."""
        query.request.is_brief = True
        theirs = await last_of(self._source.answer(query))
        if theirs.HasField("waiting"):
            return theirs
        if not self._source.note_epochs(theirs.info):
            fault = "It has been restarted with fewer epochs, and the relay may hold rows of the others."
            raise Refusal(self._source.describe(f"{fault} {RESTART}"), grpc.StatusCode.FAILED_PRECONDITION)
        for info in (own.info, self._info):
            info.config, info.epochs = theirs.info.config, theirs.info.epochs
        return own

    async def _check_trainer(self, request: pb.Subscribe, context: Any) -> pb.Waiting | None:
        """Raises the upstream's refusal, or returns why it cannot answer yet."""
        question = pb.GetInfoRequest(expected=request.expected if request.HasField("expected") else None, is_brief=True)
        if request.split == pb.SPLIT_TRAIN:
            question.start.CopyFrom(request.start)
        asking = asyncio.create_task(last_of(self.answer(Query("GetInfo", question))))
        try:
            while not (await asyncio.wait([asking], timeout=HEARTBEAT_SECONDS))[0]:
                await _say(context, pb.Waiting(reason=self._source.describe("it has not answered")))
        finally:
            asking.cancel()
        return asking.result().waiting if asking.result().HasField("waiting") else None


async def _say(context: Any, waiting: pb.Waiting) -> None:
    waiting = pb.Waiting(reason=printable(waiting.reason), healthy=waiting.healthy)
    await context.write(pb.StreamResponse(waiting=waiting).SerializeToString())
