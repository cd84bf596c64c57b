"""The address that trainers know. It tells them where the shards are, and no batch passes through it."""

import asyncio
import collections
import contextlib
import copy
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

import grpc

from activation_client.core.layout import shard_of
from activation_client.v1 import activations_pb2 as pb
from activation_server.cluster.supervisor import POLL_SECONDS, Supervisor
from activation_server.rpc.methods import Responses, Service
from activation_server.rpc.requests import Query
from activation_server.rpc.status import overall_bottleneck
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
