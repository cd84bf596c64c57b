"""Answers trainers from a stream in this process."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

from activation_client.v1 import activations_pb2 as pb
from activation_server.host_memory import RINGS, TRAINERS, Budget
from activation_server.queries.prompter import Prompter
from activation_server.rpc.messages import info_of
from activation_server.rpc.methods import NoRoom, Responses, Service
from activation_server.rpc.queries import Answerer, Job, most_answer_bytes
from activation_server.rpc.requests import (
    Query,
    Subscription,
    allowance_bytes,
    check_continuation,
    check_identity,
    check_position,
    check_subscription,
)
from activation_server.rpc.session import BatchSession
from activation_server.rpc.shard_session import ShardSession
from activation_server.rpc.status import Attendance, status_of
from activation_server.sharing.harvest_loop import HarvestLoop, PassLimit, wait_at_most
from activation_server.sharing.passes import Cursor, Policy
from activation_server.sharing.trainer import HEARTBEAT_SECONDS, Trainer
from activation_server.storage import outages
from activation_server.stream.interface import Report, Stream
from activation_server.stream.memory_plan import trainer_bytes
from activation_server.stream.rows import BEGINNING
from activation_server.transport.data_port import DataPort
from activation_server.transport.refusal import Refusal
from activation_server.units import format_bytes
from activation_server.worker import Worker

log = logging.getLogger(__name__)


class Answers(Protocol):
    """Whatever answers queries: an `Answerer`, or another process."""

    @property
    def evaluations(self) -> list[Job]: ...

    def answer(self, query: Query) -> Responses: ...


@dataclass(frozen=True)
class Served:
    """A stream that has been opened, and what a service needs to share it."""

    stream: Stream
    policy: Policy
    pass_limit: PassLimit
    memory: Budget = field(default_factory=Budget)
    prompter: Prompter | None = None
    models_worker: Worker | None = None
    """The thread that runs the models, if that is not the one that reads `stream`."""
    upstream: Answers | None = None
    """Where `stream` comes from, if that is another process. It answers every query but GetInfo."""


class StreamService(Service):
    """Opens a stream, runs its harvest loop, and gives each call a session."""

    data_port: DataPort | None = None

    def __init__(self, opener: Callable[[Report], Served]) -> None:
        """`opener` does the slow part of starting."""
        super().__init__()
        self._opener = opener
        self._activity = "starting"
        self._loop: HarvestLoop | None = None
        self._answerer: Answers | None = None
        self._info = pb.Info()
        self._ready = asyncio.Event()
        self._joining: set[asyncio.Future[None]] = set()
        """One for each trainer that has called and has no place in the schedule yet."""
        self._attendance = Attendance()

    async def run(self, announce: Callable[[], Awaitable[None]]) -> None:
        worker = Worker("harvest")
        served = await worker.run(self._opener, lambda activity: setattr(self, "_activity", activity))
        self._activity, self.memory = "harvesting the validation split", served.memory
        loop = HarvestLoop(served.stream, served.policy, served.pass_limit, worker)
        await loop.harvest_validation()
        epochs = (await worker.run(served.stream.overview)).epochs
        self._answerer = served.upstream or Answerer(served.stream, served.prompter, served.models_worker or worker)
        self._loop, self._info = loop, info_of(served.stream.description, loop.validation.end.row)
        self._info.epochs = epochs or 0
        self._ready.set()
        await announce()
        if self._joining:  # They join first, so that no pass is begun in vain. One whose link is dead is not awaited.
            await asyncio.wait(self._joining, timeout=HEARTBEAT_SECONDS)
        await loop.run()

    async def status(self) -> pb.GetStatusResponse:
        if self._loop is None or self._answerer is None:
            return pb.GetStatusResponse(state=outages.current() or self._activity, bottleneck="none")
        overview = await asyncio.to_thread(self._loop.stream.overview)
        status = status_of(self._loop, overview, self._attendance, self._answerer.evaluations)
        if self.memory.plan:
            further = self._loop.pass_limit.further_bytes(len(self._loop.schedule.passes))
            status.memory_bytes["host plan"] = self.memory.total(self.memory_in_use()) + further
        return status

    def memory_in_use(self) -> dict[str, int]:
        """A batch keeps its rows alive with every site, however few were asked for."""
        sessions = self._attendance.sessions
        row_bytes = self._loop.stream.description.layout.row_bytes if self._loop else 0
        return super().memory_in_use() | {
            TRAINERS: sum(trainer_bytes(session.subscription.batch_size * row_bytes) for session in sessions),
            RINGS: sum(session.carrier_bytes for session in sessions),
        }

    def why_not_ready(self) -> pb.Waiting | None:
        return None if self._loop else self._starting()

    def answer_bytes(self, query: Query) -> int:
        return most_answer_bytes(query, self._loop.stream.description) if self._loop else 0

    async def answer(self, query: Query) -> Responses:
        if self._loop is None or self._answerer is None:
            yield query.response(waiting=self._starting())
            return
        if query.request.HasField("expected"):
            check_identity(query.request.expected, self._info.identity)
        if query.method == "GetInfo":
            yield self._describe(self._loop.stream, query.request)
            return
        async with contextlib.aclosing(self._answerer.answer(query)) as responses:
            async for response in responses:
                yield response

    async def stream(self, request: pb.Subscribe, context: Any) -> None:
        loop = await self._wait_until_ready(context)
        subscription = check_subscription(request, loop.stream.description)
        ring_room = self._check_memory(subscription, loop)
        trainer = _trainer_for(subscription, loop)
        kind = ShardSession if request.HasField("share") and not subscription.is_validation else BatchSession
        session = kind(context, self._info, subscription, trainer, self._attendance.sent_rows)
        self._attendance.sessions.append(session)
        level = logging.DEBUG if subscription.is_validation or request.share.shard else logging.INFO
        log.log(level, "Trainer %r has connected", subscription.name)
        try:
            await session.run(ring_room, self.data_port)
        finally:
            trainer.close()
            self._attendance.remove(session)
            log.log(level, "Trainer %r has left, at row %s", subscription.name, f"{trainer.cursor.position.row:,}")

    def _describe(self, stream: Stream, request: pb.GetInfoRequest) -> pb.GetInfoResponse:
        if request.HasField("start"):
            stream.check(check_position(request.start))
        response = pb.GetInfoResponse(info=self._info)
        if request.HasField("earlier"):
            response.changes.extend(check_continuation(request.earlier, self._info.identity))
        if not request.is_brief:
            response.info.mean, response.info.std = stream.description.mean.tobytes(), stream.description.std.tobytes()
        return response

    async def _wait_until_ready(self, context: Any) -> HarvestLoop:
        """The caller must join the schedule before it next awaits anything."""
        self._joining.add(joined := asyncio.get_running_loop().create_future())
        try:
            while self._loop is None:
                await context.write(pb.StreamResponse(waiting=self._starting()).SerializeToString())
                await wait_at_most(HEARTBEAT_SECONDS, self._ready)
            return self._loop
        finally:
            self._joining.remove(joined)
            joined.set_result(None)

    def _starting(self) -> pb.Waiting:
        return pb.Waiting(reason=f"the server is starting: {outages.current() or self._activity}", healthy=True)

    def _check_memory(self, subscription: Subscription, loop: HarvestLoop) -> float:
        """Returns the bytes that are left for its ring."""
        description = loop.stream.description
        allowance = allowance_bytes(description)
        rows = subscription.batch_size + sum(session.subscription.batch_size for session in self._attendance.sessions)
        if (needed := rows * description.layout.row_bytes) > allowance:
            raise NoRoom(
                f"One batch for each trainer would take {needed} bytes, and the limit is {allowance}. "
                "Ask for a smaller batch_size."
            )
        in_use, own = self.memory_in_use(), trainer_bytes(subscription.batch_size * description.layout.row_bytes)
        if own > (room := self.memory.room(TRAINERS, in_use)):
            raise NoRoom(
                f"This trainer's batches would take {format_bytes(own)} of the server's memory, and its limit leaves "
                f"{format_bytes(int(room))}. Ask for a smaller batch_size, or give the server more memory."
            )
        in_use[TRAINERS] += own
        return min(allowance - in_use[RINGS], self.memory.room(RINGS, in_use))


def _trainer_for(wanted: Subscription, loop: HarvestLoop) -> Trainer:
    if wanted.is_validation and not loop.validation.end.row:
        raise Refusal("The server has no validation split. Set validation_rows in its config.")
    live = wanted.start is None and not wanted.is_validation
    return Trainer(loop, Cursor(wanted.name, wanted.start or BEGINNING, live, wanted.may_skip), wanted.is_validation)
