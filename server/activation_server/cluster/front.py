"""The address that trainers know. It tells them where the shards are, and no batch passes through it."""

import asyncio
import collections
import copy
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

import grpc

from activation_client.v1 import activations_pb2 as pb
from activation_server.cluster.supervisor import POLL_SECONDS, Supervisor, outcome
from activation_server.relay.upstream import shard_for
from activation_server.rpc.methods import LOOKUPS, Service
from activation_server.rpc.requests import parse
from activation_server.rpc.status import overall_bottleneck
from activation_server.sharing.trainer import HEARTBEAT_SECONDS
from activation_server.transport.refusal import Refusal

_STATUS_SECONDS = 2.0


class Front(Service):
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
                    answer = await asyncio.wait_for(self._ask(shard, "status"), _STATUS_SECONDS)
                    return pb.GetStatusResponse.FromString(answer)
            except (Refusal, TimeoutError):
                return pb.GetStatusResponse(state="not answering")
            return pb.GetStatusResponse(state=self._supervisor.activity(shard))

        members = self._supervisor.members
        if not members:
            return pb.GetStatusResponse(state="waiting for Ray", bottleneck="none")
        status = merge_statuses(await asyncio.gather(*map(of, range(len(members)))))
        for line, member in zip(status.shards, members, strict=True):
            line.address, line.restarts = member.state.address, member.restarts
        return status

    async def look_up(self, method: str, message: bytes) -> bytes:
        request_type, response_type = LOOKUPS[method]
        request = parse(message, request_type)
        shard = shard_for(method, request, self._supervisor.size)
        if waiting := self._supervisor.waiting(shard):
            return response_type(waiting=waiting).SerializeToString()
        return await self._ask(shard, "look_up", method, message)

    async def stream(self, request: pb.Subscribe, context: Any) -> None:
        if request.HasField("share"):
            raise Refusal(f"Shard {request.share.shard} is not here.", grpc.StatusCode.UNAVAILABLE)
        if not request.follows_shards:
            raise Refusal(f"This service has {self._supervisor.size} shards. The client must set follows_shards.")
        while waiting := self._supervisor.waiting(0 if request.split == pb.SPLIT_VALIDATION else None):
            await context.write(pb.StreamResponse(waiting=waiting).SerializeToString())
            await asyncio.sleep(HEARTBEAT_SECONDS)
        shards = pb.Shards(addresses=self._supervisor.addresses())
        await context.write(pb.StreamResponse(shards=shards).SerializeToString())

    async def _ask(self, shard: int, method: str, *arguments: Any) -> bytes:
        from ray.exceptions import RayActorError

        try:
            # Shielded, because Ray's thread fails if it finds its future cancelled.
            return outcome(await asyncio.shield(asyncio.wrap_future(self._supervisor.call(shard, method, *arguments))))
        except RayActorError as error:
            raise Refusal(f"Shard {shard} is restarting.", grpc.StatusCode.UNAVAILABLE) from error


Status = pb.GetStatusResponse

# A shard that has rows ready while the trainer waits for another can only blame the wire, so that comes late.
_CAUSES = ("harvester", "other trainers", "wire", "trainer")


def merge_statuses(shards: Sequence[Status]) -> Status:
    lines: dict[int, list[Status.Trainer]] = collections.defaultdict(list)
    dropped: collections.Counter[str] = collections.Counter()
    unready = [f"shard {number} is {each.state}" for number, each in enumerate(shards) if each.state != "serving"]
    total = Status(state=unready[0] if unready else "serving")
    for number, shard in enumerate(shards):
        for name in ("harvested_rows", "harvested_rows_per_second", "sent_rows", "sent_rows_per_second"):
            setattr(total, name, getattr(total, name) + getattr(shard, name))
        dropped.update(dict(shard.dropped))
        total.memory_bytes.update({f"shard {number} {device}": size for device, size in shard.memory_bytes.items()})
        total.shards.add(state=shard.state, harvested_rows_per_second=shard.harvested_rows_per_second)
        for pass_ in shard.passes:
            total.passes.append(pass_)
            total.passes[-1].shard = number
        for trainer in shard.trainers:
            lines[trainer.id].append(trainer)
    total.dropped.update(dropped)
    total.trainers.extend(map(_merge_trainer, lines.values()))
    total.bottleneck = overall_bottleneck(total.trainers)
    return total


def _merge_trainer(lines: list[Status.Trainer]) -> Status.Trainer:
    total = copy.deepcopy(min(lines, key=lambda line: (line.position.epoch, line.position.page)))
    total.position.row = sum(line.position.row for line in lines)
    for name in ("lag_rows", "rows_per_second", "skipped_rows"):
        setattr(total, name, sum(getattr(line, name) for line in lines))
    total.bottleneck = min((line.bottleneck for line in lines), key=_CAUSES.index)
    total.waiting = next((line.waiting for line in lines if line.waiting), "")
    total.detached = any(line.detached for line in lines)
    total.shared_memory = all(line.shared_memory for line in lines)
    total.direct = not total.shared_memory and all(line.direct or line.shared_memory for line in lines)
    return total
