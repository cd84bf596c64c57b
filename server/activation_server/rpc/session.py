"""One trainer's call, from its subscription on."""

import asyncio
import itertools
import logging
import time
import traceback
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import grpc
import numpy as np

from activation_client.core.layout import LABELS, RowLayout, write_labels
from activation_client.core.wire import HAS_RINGS
from activation_client.v1 import activations_pb2 as pb
from activation_server.errors import printable
from activation_server.rpc.messages import position_message, unbroken_runs
from activation_server.rpc.requests import Subscription, parse
from activation_server.sharing.meters import Meter
from activation_server.sharing.trainer import Trainer
from activation_server.stream.rows import BEGINNING, Rows
from activation_server.transport.carriers import Carrier, Chunks, Direct, Ring
from activation_server.transport.data_port import DataPort
from activation_server.transport.refusal import Refusal

log = logging.getLogger(__name__)

_PREFETCH_BYTES = 128 << 20

_ids = itertools.count(1)


def prefetch_of(batch_bytes: int) -> int:
    """How many batches a trainer is told to ask for ahead, and its ring holds."""
    return min(8, max(2, _PREFETCH_BYTES // batch_bytes))


class Session(ABC):
    """One trainer's `Stream` call, after its subscription.

    Payloads go as chunks, unless the trainer takes up the offer of another carrier before it first asks for rows.
    """

    def __init__(
        self, context: Any, info: pb.Info, subscription: Subscription, trainer: Trainer, server_rows: Meter
    ) -> None:
        self.id = subscription.trainer_id or next(_ids)
        self.peer = context.peer()
        self.subscription = subscription
        self.trainer = trainer
        self.rows = Meter()
        self.seconds_blocked = Meter()
        """In the trainer's `next()`, as it reports."""
        self.carrier: Carrier = Chunks()
        self._context, self._info, self._layout = context, info, RowLayout.of(info)
        self._server_rows = server_rows
        self._prefetch = prefetch_of(subscription.batch_bytes)
        self._ring: Ring | None = None
        self._direct: Direct | None = None
        """These two are set while they are on offer."""
        self._has_asked = False
        self._trainer_is_done = False
        self._heard = asyncio.Event()
        self._writing = asyncio.Lock()
        self._began_at = time.monotonic()

    @abstractmethod
    def _hear(self, request: pb.StreamRequest) -> None:
        """Raises `Refusal` for a message that does not belong here."""

    @abstractmethod
    async def _answer(self) -> None:
        """Sends what the trainer asks for, until the call is over."""

    def _started(self) -> pb.Started:
        ring, direct = self._ring.offer if self._ring else None, self._direct.offer if self._direct else None
        return pb.Started(info=self._info, prefetch=self._prefetch, ring=ring, direct=direct)

    @property
    def carrier_bytes(self) -> int:
        return (self._ring or self.carrier).n_bytes

    async def run(self, ring_room: float, data_port: DataPort | None) -> None:
        if self.subscription.wants_direct and data_port:
            self._direct = Direct(data_port)
        if self.subscription.wants_ring and HAS_RINGS:
            self._offer_ring(ring_room)
        try:
            await self._write(started=self._started())
            await race(self._listen(), self._answer())
        finally:
            self.carrier.close()
            self._close_offers()

    def _offer_ring(self, room: float) -> None:
        if self._prefetch * self.subscription.batch_bytes > room:
            self._log_no_ring(logging.WARNING, "the memory for rings is used up. A smaller batch_size may fit")
            return
        try:
            self._ring = Ring(self._prefetch, self.subscription.batch_bytes)
        except OSError as error:  # Too many open files, or a sandbox that forbids it. Chunks always work.
            self._log_no_ring(logging.WARNING, error)

    def _attach(self, kind: str | None) -> bool:
        """Whether that kind of message takes up an offer."""
        if kind == "ring_attached" and self._ring and self._ring.handed_over:
            self.carrier, self._ring = self._ring, None
        elif kind == "direct_attached" and self._direct and self._direct.handed_over:
            self.carrier, self._direct = self._direct, None
        else:
            return False
        return True

    def _withdraw_offers(self) -> None:
        if self._direct and self.carrier.name == Chunks.name:
            message = "Trainer %r gets batches over gRPC, because it did not reach port %d. Open that port to it."
            log.warning(message, self.subscription.name, self._direct.offer.port)
        if (ring := self._ring) and (ring.failure or ring.handed_over):
            self._log_no_ring(logging.WARNING, ring.failure or "it could not map the ring, and its own log says why")
        elif ring:
            level = logging.DEBUG if self.subscription.is_validation else logging.INFO
            self._log_no_ring(level, "it did not reach the ring, as from another host or network namespace")
        self._close_offers()

    def _close_offers(self) -> None:
        if self._ring:
            self._ring.close()
        if self._direct:
            self._direct.close()
        self._ring = self._direct = None

    def _log_no_ring(self, level: int, cause: object) -> None:
        way = "the network" if self._direct else self.carrier.name
        log.log(level, "Trainer %r gets batches over %s and not shared memory: %s.", self.subscription.name, way, cause)

    async def _listen(self) -> None:
        while (message := await self._context.read()) is not grpc.aio.EOF:
            request = parse(message, pb.StreamRequest)
            if not self._attach(request.WhichOneof("kind")):
                self._hear(request)
                self._has_asked = True
            self._withdraw_offers()
            self._heard.set()
        self._trainer_is_done = True
        self._heard.set()

    async def _hear_more(self) -> bool:
        """False if the trainer has closed its side."""
        if self._trainer_is_done:
            return False
        self._heard.clear()
        await self._heard.wait()
        return True

    def _count_blocked(self, seconds: float) -> None:
        if seconds > 0:  # What it waited for the server to start says nothing of the wire.
            self.seconds_blocked.add(min(seconds, time.monotonic() - self._began_at))

    async def _send(self, header: pb.BatchHeader, runs: list[Rows]) -> None:
        """Completes the header from the rows."""
        # `np.concatenate` would compare every run's fields in Python, and then copy them one by one.
        labels, sites = np.frombuffer(b"".join(rows.labels.tobytes() for rows in runs), LABELS), self.subscription.sites
        write_labels(header, labels)
        header.payload_bytes = len(labels) * self.subscription.row_bytes
        picked = (replace(rows, values=self._layout.pick(rows.values, sites)) for rows in runs)
        # Counted first, because a trainer that has its last batch may hang up before the send returns.
        self.rows.add(len(labels))
        self._server_rows.add(len(labels))
        await self.carrier.send(header, picked if sites else runs, self._write_batch)

    async def _write_batch(self, header: pb.BatchHeader, chunks: Iterable[bytes]) -> None:
        async with self._writing:
            for message in itertools.chain([pb.StreamResponse(header=header).SerializeToString()], chunks):
                await self._context.write(message)

    async def _say_waiting(self, reason: str, healthy: bool) -> None:
        await self._write(waiting=pb.Waiting(reason=printable(reason), healthy=healthy))

    async def _write(self, **kind: Any) -> None:
        async with self._writing:
            await self._context.write(pb.StreamResponse(**kind).SerializeToString())


async def race(beside: Any, main: Any) -> None:
    """Runs two coroutines until `main` returns or either raises."""
    try:
        async with asyncio.TaskGroup() as tasks:
            other = tasks.create_task(_without_frames(beside))
            await _without_frames(main)
            other.cancel()
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None


async def _without_frames(work: Any) -> None:
    try:
        await work
    except BaseException as error:
        # The error ends up in a reference cycle, where its frames would keep a batch and the ring alive.
        traceback.clear_frames(error.__traceback__)
        raise


class BatchSession(Session):
    """The session of a trainer that reads whole batches: credit comes up, and batches go down."""

    _credit = 0

    def _hear(self, request: pb.StreamRequest) -> None:
        if request.HasField("take") and not request.take.rows and not request.take.pass_over:
            return self.trainer.mark_active()
        if (kind := request.WhichOneof("kind")) != "credit":
            raise Refusal(f"A {kind or 'blank'} message is out of order here. Only credit may follow.")
        batches, limit = request.credit.batches, self.carrier.most_credit
        if not batches:
            raise Refusal("Credit must be for at least one batch.")
        if self._credit + batches > limit:
            message = f"Credit for {self._credit + batches} batches is outstanding, and the limit is {limit}."
            raise Refusal(message, grpc.StatusCode.RESOURCE_EXHAUSTED)
        self._credit += batches
        self._count_blocked(request.credit.waited_seconds)

    async def _answer(self) -> None:
        wanted, trainer = self.subscription, self.trainer
        own = range(wanted.rank * wanted.batch_size, (wanted.rank + 1) * wanted.batch_size)
        while True:
            while not self._credit:
                if not await self._hear_more():
                    return
            is_first = trainer.place() == BEGINNING
            found = await trainer.next_slice(wanted.global_batch, own, self._say_waiting, wanted.keeps_last_rows)
            if found is None:
                return await self._end(is_first)
            self._credit -= 1
            start, end = position_message(found.start), position_message(found.end)
            header = pb.BatchHeader(start=start, end=end, skipped_rows=found.skipped_rows)
            if wanted.wants_runs:
                header.runs.extend(run for rows in found.runs for run in unbroken_runs(rows))
            await self._send(header, found.runs)
            del found  # Or an idle trainer would keep its last batch's rows alive.

    async def _end(self, is_first: bool) -> None:
        left, size = self.trainer.rows_left_out, self.subscription.global_batch
        if is_first and left < size:
            self.trainer.rows_left_out = 0
            raise Refusal(f"The whole split has {left} rows, which is less than one batch of {size}.")
        await self._write(end=pb.End(rows_left_out=left))
