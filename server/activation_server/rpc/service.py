"""Answers trainers from a stream in this process."""

import asyncio
import collections
import logging
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, Protocol

from activation_client.v1 import activations_pb2 as pb
from activation_server.queries.prompter import Prompter
from activation_server.rpc.messages import info_of
from activation_server.rpc.methods import LOOKUPS, NoRoom, Service
from activation_server.rpc.queries import Lookups
from activation_server.rpc.requests import (
    Subscription,
    allowance_bytes,
    check_identity,
    check_position,
    check_reads_widths,
    check_subscription,
    parse,
)
from activation_server.rpc.session import BatchSession, Session
from activation_server.rpc.shard_session import ShardSession
from activation_server.rpc.status import status_of
from activation_server.sharing.harvest_loop import HarvestLoop, PassLimit, wait_at_most
from activation_server.sharing.meters import Meter
from activation_server.sharing.passes import Cursor, Policy
from activation_server.sharing.trainer import HEARTBEAT_SECONDS, Trainer
from activation_server.storage import outages
from activation_server.stream.interface import Report, Stream
from activation_server.stream.rows import BEGINNING
from activation_server.transport.carriers import into_messages
from activation_server.transport.data_port import DataPort
from activation_server.transport.refusal import Refusal
from activation_server.worker import Worker

log = logging.getLogger(__name__)


class Answerer(Protocol):
    """Another process that answers the calls in `LOOKUPS`."""

    async def pass_on(self, method: str, request: Any) -> Any: ...


@dataclass(frozen=True)
class Served:
    """A stream that has been opened, and what a service needs to share it."""

    stream: Stream
    policy: Policy
    pass_limit: PassLimit
    prompter: Prompter | None = None
    models_worker: Worker | None = None
    """The thread that runs the models, if that is not the one that reads `stream`."""
    upstream: Answerer | None = None
    """Where `stream` comes from, if that is another process. It answers every lookup but GetInfo."""


class StreamService(Service):
    """Opens a stream, runs its harvest loop, and gives each call a session."""

    data_port: DataPort | None = None

    def __init__(self, opener: Callable[[Report], Served]) -> None:
        """`opener` does the slow part of starting."""
        super().__init__()
        self._opener = opener
        self._activity = "starting"
        self._loop: HarvestLoop | None = None
        self._lookups: Lookups | None = None
        self._upstream: Answerer | None = None
        self._info = pb.Info()
        self._ready = asyncio.Event()
        self._sessions: list[Session] = []
        self._sent_rows = Meter()
        self._left_out: collections.Counter[str] = collections.Counter()

    async def run(self, announce: Callable[[], Awaitable[None]]) -> None:
        worker = Worker("harvest")
        served = await worker.run(self._opener, lambda activity: setattr(self, "_activity", activity))
        self._activity = "harvesting the validation split"
        loop = HarvestLoop(served.stream, served.policy, served.pass_limit, worker, into_messages)
        await loop.harvest_validation()
        self._lookups = Lookups(served.stream, served.prompter, served.models_worker or worker)
        self._upstream = served.upstream
        self._loop, self._info = loop, info_of(served.stream.description, loop.validation.end.row)
        self._ready.set()
        await announce()
        await asyncio.sleep(0.05)  # The trainers that were waiting join first, so that no pass is begun in vain.
        await loop.run()

    async def status(self) -> pb.GetStatusResponse:
        if self._loop is None:
            return pb.GetStatusResponse(state=outages.current() or self._activity, bottleneck="none")
        return status_of(self._loop, self._sessions, self._sent_rows, self._left_out)

    async def look_up(self, method: str, message: bytes) -> bytes:
        request_type, response_type = LOOKUPS[method]
        request = parse(message, request_type)
        if self._loop is None or self._lookups is None:
            return response_type(waiting=self._starting()).SerializeToString()
        if request.HasField("expected"):
            check_identity(request.expected, self._info.identity)
        if self._upstream and method != "GetInfo":
            return (await self._upstream.pass_on(method, request)).SerializeToString()
        if method in ("GetInfo", "GetActivations"):
            check_reads_widths(request.reads_widths, self._loop.stream.description)
        if method != "GetInfo":
            return await self._lookups.answer(method, request)
        if request.HasField("start"):
            self._loop.stream.check(check_position(request.start))
        response, description = pb.GetInfoResponse(info=self._info), self._loop.stream.description
        response.info.mean, response.info.std = description.mean.tobytes(), description.std.tobytes()
        return response.SerializeToString()

    async def stream(self, request: pb.Subscribe, context: Any) -> None:
        while (loop := self._loop) is None:
            await context.write(pb.StreamResponse(waiting=self._starting()).SerializeToString())
            await wait_at_most(HEARTBEAT_SECONDS, self._ready)
        subscription = check_subscription(request, loop.stream.description)
        ring_room = self._check_memory(subscription, loop)
        trainer = _trainer_for(subscription, loop)
        kind = ShardSession if request.HasField("share") and not subscription.is_validation else BatchSession
        session = kind(context, self._info, subscription, trainer, self._sent_rows)
        self._sessions.append(session)
        level = logging.DEBUG if subscription.is_validation or request.share.shard else logging.INFO
        log.log(level, "Trainer %r has connected", subscription.name)
        try:
            await session.run(ring_room, self.data_port)
        finally:
            trainer.close()
            self._sessions.remove(session)
            if trainer.rows_left_out and not subscription.is_validation and not subscription.rank:
                self._left_out["rows in last partial batches"] += trainer.rows_left_out
            log.log(level, "Trainer %r has left, at row %s", subscription.name, f"{trainer.cursor.position.row:,}")

    def _starting(self) -> pb.Waiting:
        return pb.Waiting(reason=f"the server is starting: {outages.current() or self._activity}", healthy=True)

    def _check_memory(self, subscription: Subscription, loop: HarvestLoop) -> int:
        """Returns the bytes that are left for its ring."""
        description = loop.stream.description
        allowance = allowance_bytes(description)
        # A batch keeps its rows' runs alive, with every site, however few were asked for.
        rows = subscription.batch_size + sum(session.subscription.batch_size for session in self._sessions)
        if (needed := rows * description.layout.row_bytes) > allowance:
            raise NoRoom(
                f"One batch for each trainer would take {needed} bytes, and the limit is {allowance}. "
                "Ask for a smaller batch_size."
            )
        return allowance - sum(session.carrier_bytes for session in self._sessions)


def _trainer_for(wanted: Subscription, loop: HarvestLoop) -> Trainer:
    if wanted.is_validation and not loop.validation.end.row:
        raise Refusal("The server has no validation split. Set validation_rows in its config.")
    live = wanted.start is None and not wanted.is_validation
    return Trainer(loop, Cursor(wanted.name, wanted.start or BEGINNING, live, wanted.may_skip), wanted.is_validation)
