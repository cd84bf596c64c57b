"""The address that trainers know. It tells them where the shards are, and no batch passes through it."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

import grpc

from activation_client.v1 import activations_pb2 as pb
from activation_server.buffer.share import shard_of_sequence
from activation_server.cluster.roster import POLL_SECONDS, Roster, outcome
from activation_server.cluster.status import merge_statuses
from activation_server.serving.calls import LOOKUPS, Service
from activation_server.serving.feed import HEARTBEAT_SECONDS
from activation_server.serving.requests import Refusal, parse

_STATUS_SECONDS = 2.0


class Front(Service):
    def __init__(self, roster: Roster) -> None:
        super().__init__()
        self._roster = roster

    async def run(self, announce: Callable[[], Awaitable[None]]) -> None:
        self._roster.start()
        is_announced = False
        while True:
            self._roster.check()
            if not is_announced and not self._roster.waiting():
                is_announced = True
                await announce()
            await asyncio.sleep(POLL_SECONDS)

    async def status(self) -> pb.GetStatusResponse:
        async def of(shard: int) -> pb.GetStatusResponse:
            try:
                if not self._roster.waiting(shard):
                    answer = await asyncio.wait_for(self._ask(shard, "status"), _STATUS_SECONDS)
                    return pb.GetStatusResponse.FromString(answer)
            except (Refusal, TimeoutError):
                return pb.GetStatusResponse(state="not answering")
            return pb.GetStatusResponse(state=self._roster.state(shard))

        members = self._roster.members
        if not members:
            return pb.GetStatusResponse(state="waiting for Ray", bottleneck="none")
        status = merge_statuses(await asyncio.gather(*map(of, range(len(members)))))
        for line, member in zip(status.shards, members, strict=True):
            line.address, line.restarts = member.report.address, member.restarts
        return status

    async def look_up(self, method: str, message: bytes) -> bytes:
        request_type, response_type = LOOKUPS[method]
        request = parse(message, request_type)
        shard = shard_of_sequence(request.sequence, self._roster.size) if method == "GetSequence" else 0
        if waiting := self._roster.waiting(shard):
            return response_type(waiting=waiting).SerializeToString()
        return await self._ask(shard, "look_up", method, message)

    async def stream(self, request: pb.Subscribe, context: Any) -> None:
        if request.HasField("share"):
            raise Refusal(f"Shard {request.share.shard} is not here.", grpc.StatusCode.UNAVAILABLE)
        if not request.follows_shards:
            raise Refusal(f"This service has {self._roster.size} shards. The client must set follows_shards.")
        while waiting := self._roster.waiting(0 if request.split == pb.SPLIT_VALIDATION else None):
            await context.write(pb.StreamResponse(waiting=waiting).SerializeToString())
            await asyncio.sleep(HEARTBEAT_SECONDS)
        shards = pb.Shards(addresses=[member.report.address for member in self._roster.members])
        await context.write(pb.StreamResponse(shards=shards).SerializeToString())

    async def _ask(self, shard: int, method: str, *arguments: Any) -> bytes:
        from ray.exceptions import RayActorError

        try:
            # Shielded, because Ray's thread fails if it finds its future cancelled.
            return outcome(await asyncio.shield(asyncio.wrap_future(self._roster.call(shard, method, *arguments))))
        except RayActorError as error:
            raise Refusal(f"Shard {shard} is restarting.", grpc.StatusCode.UNAVAILABLE) from error
