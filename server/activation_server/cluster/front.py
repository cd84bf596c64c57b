"""The address that trainers know. It tells them where the shards are, and no batch passes through it."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from typing import Any

import grpc

from activation_client.core.layout import shard_of
from activation_client.v1 import activations_pb2 as pb
from activation_server.cluster.status import merge_statuses
from activation_server.cluster.supervisor import POLL_SECONDS, Supervisor
from activation_server.rpc.methods import Responses, Service
from activation_server.rpc.requests import Query
from activation_server.sharing.trainer import HEARTBEAT_SECONDS
from activation_server.transport.refusal import Refusal

_STATUS_SECONDS = 2.0


class Front(Service):
    """The service before the shards. It gives out their addresses, and passes queries on to them."""

    def __init__(self, supervisor: Supervisor) -> None:
        super().__init__()
        self._supervisor = supervisor

    async def run(self, announce: Callable[[], Awaitable[None]]) -> None:
        self._supervisor.start()
        is_announced = False
        while True:
            self._supervisor.check()
            if not is_announced and not self._supervisor.waiting():
                is_announced = True
                await announce()
            await asyncio.sleep(POLL_SECONDS)

    async def status(self) -> pb.GetStatusResponse:
        async def of(shard: int) -> pb.GetStatusResponse:
            try:
                if not self._supervisor.waiting(shard):
                    return await asyncio.wait_for(self._supervisor.status(shard), _STATUS_SECONDS)
            except TimeoutError:
                return pb.GetStatusResponse(state="not answering")
            return pb.GetStatusResponse(state=self._supervisor.activity(shard))

        members = self._supervisor.members
        if not members:
            return pb.GetStatusResponse(state="waiting for Ray", bottleneck="none")
        status = merge_statuses(await asyncio.gather(*map(of, range(len(members)))))
        for line, member in zip(status.shards, members, strict=True):
            line.address, line.restarts = member.state.address, member.restarts
        return status

    async def answer(self, query: Query) -> Responses:
        request = query.request
        ids = [request.sequence] if query.method == "GetSequence" else getattr(request, "sequences", [])
        shard = shard_of(ids[0], self._supervisor.size) if ids else 0
        if waiting := self._supervisor.waiting(shard):
            yield query.response(waiting=waiting)
            return
        async with contextlib.aclosing(self._supervisor.answer(shard, query)) as responses:
            async for response in responses:
                yield response

    async def stream(self, request: pb.Subscribe, context: Any) -> None:
        if request.HasField("share"):
            raise Refusal(f"Shard {request.share.shard} is not here.", grpc.StatusCode.UNAVAILABLE)
        while waiting := self._supervisor.waiting(0 if request.split == pb.SPLIT_VALIDATION else None):
            await context.write(pb.StreamResponse(waiting=waiting).SerializeToString())
            await asyncio.sleep(HEARTBEAT_SECONDS)
        shards = pb.Shards(addresses=self._supervisor.addresses())
        await context.write(pb.StreamResponse(shards=shards).SerializeToString())
