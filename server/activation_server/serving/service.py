"""Answers trainers from a stream in this process."""

import asyncio
import collections
import importlib.metadata
import json
import logging
from collections.abc import Awaitable, Callable
from typing import Any

from activation_client.v1 import activations_pb2 as pb
from activation_server import outages
from activation_server.serving.batch_session import BatchSession
from activation_server.serving.calls import LOOKUPS, NoRoom, Service
from activation_server.serving.feed import HEARTBEAT_SECONDS, Feed
from activation_server.serving.lookups import Lookups
from activation_server.serving.meters import Meter
from activation_server.serving.opening import Opener
from activation_server.serving.pump import Pump, harvest_validation, wait_at_most
from activation_server.serving.requests import (
    Subscription,
    allowance_bytes,
    check_identity,
    check_subscription,
    identity_of,
    parse,
)
from activation_server.serving.session import Session
from activation_server.serving.share_session import ShareSession
from activation_server.serving.status import status_of
from activation_server.serving.worker import Worker

log = logging.getLogger(__name__)


class StreamService(Service):
    def __init__(self, opener: Opener) -> None:
        super().__init__()
        self._opener = opener
        self._activity = "starting"
        self._pump: Pump | None = None
        self._lookups: Lookups | None = None
        self._info = pb.Info()
        self._ready = asyncio.Event()
        self._sessions: list[Session] = []
        self._sent_rows = Meter()
        self._left_out: collections.Counter[str] = collections.Counter()

    async def run(self, announce: Callable[[], Awaitable[None]]) -> None:
        worker = Worker("harvest")
        served = await worker.run(self._opener, lambda activity: setattr(self, "_activity", activity))
        self._activity = "harvesting the validation split"
        pump = Pump(served, await worker.run(harvest_validation, served.stream), worker)
        self._lookups = Lookups(served.stream, served.prompter, served.models_worker or worker)
        self._pump, self._info = pump, _info_of(pump)
        self._ready.set()
        await announce()
        await asyncio.sleep(0.05)  # The trainers that were waiting join first, so that no pass is begun in vain.
        await pump.run()

    async def status(self) -> pb.GetStatusResponse:
        if self._pump is None:
            return pb.GetStatusResponse(state=outages.current() or self._activity, bottleneck="none")
        return status_of(self._pump, self._sessions, self._sent_rows, self._left_out)

    async def look_up(self, method: str, message: bytes) -> bytes:
        request_type, response_type = LOOKUPS[method]
        request = parse(message, request_type)
        if self._pump is None or self._lookups is None:
            return response_type(waiting=self._starting()).SerializeToString()
        if request.HasField("expected"):
            check_identity(request.expected, self._info.identity)
        if method == "GetSequence":
            return (await self._lookups.sequence(request)).SerializeToString()
        if method == "GetActivations":
            return (await self._lookups.activations(request)).SerializeToString()
        response, description = pb.GetInfoResponse(info=self._info), self._pump.stream.description
        response.info.mean, response.info.std = description.mean.tobytes(), description.std.tobytes()
        return response.SerializeToString()

    async def stream(self, request: pb.Subscribe, context: Any) -> None:
        while (pump := self._pump) is None:
            await context.write(pb.StreamResponse(waiting=self._starting()).SerializeToString())
            await wait_at_most(HEARTBEAT_SECONDS, self._ready)
        subscription = check_subscription(request, pump.stream.description)
        ring_room = self._check_memory(subscription, pump)
        peer = context.peer()
        feed = Feed(pump, subscription)
        kind = ShareSession if request.HasField("share") and not subscription.is_validation else BatchSession
        session = kind(context, peer, subscription, feed, self._sent_rows)
        self._sessions.append(session)
        level = logging.DEBUG if subscription.is_validation or request.share.shard else logging.INFO
        log.log(level, "Trainer %r has connected", subscription.name)
        try:
            await session.run(self._info, ring_room)
        finally:
            feed.close()
            self._sessions.remove(session)
            if feed.rows_left_out and not subscription.is_validation and not subscription.rank:
                self._left_out["rows in last partial batches"] += feed.rows_left_out
            log.log(level, "Trainer %r has left, at row %s", subscription.name, f"{feed.cursor.position.row:,}")

    def _starting(self) -> pb.Waiting:
        return pb.Waiting(reason=f"the server is starting: {outages.current() or self._activity}", healthy=True)

    def _check_memory(self, subscription: Subscription, pump: Pump) -> int:
        """Returns the bytes that are left for its ring."""
        description = pump.stream.description
        allowance = allowance_bytes(description)
        # A batch keeps its rows' slabs alive, with every site, however few were asked for.
        rows = subscription.batch_size + sum(session.subscription.batch_size for session in self._sessions)
        if (needed := rows * description.row_bytes) > allowance:
            raise NoRoom(
                f"One batch for each trainer would take {needed} bytes, and the limit is {allowance}. "
                "Ask for a smaller batch_size."
            )
        return allowance - sum(session.ring_bytes for session in self._sessions)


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
