"""One trainer's call, from its subscription on: what every kind has in common."""

import asyncio
import itertools
import logging
import time
import traceback
from abc import ABC, abstractmethod
from typing import Any

import grpc
import numpy as np

from activation_client.ring import AVAILABLE as RINGS_AVAILABLE
from activation_client.v1 import activations_pb2 as pb
from activation_server.errors import printable
from activation_server.serving.feed import Feed
from activation_server.serving.meters import Meter
from activation_server.serving.requests import Subscription, parse
from activation_server.serving.ring import Ring
from activation_server.serving.slabs import Piece, chunks, copy_parts

log = logging.getLogger(__name__)

_PREFETCH_BYTES = 128 << 20
_WORTH_A_THREAD_BYTES = 1 << 20

_ids = itertools.count(1)


class Session(ABC):
    def __init__(self, context: Any, peer: str, subscription: Subscription, feed: Feed, server_rows: Meter) -> None:
        self.id = subscription.trainer_id or next(_ids)
        self.peer = peer
        self.subscription = subscription
        self.feed = feed
        self.rows = Meter()
        self.seconds_blocked = Meter()
        """In the trainer's `next()`, as it reports."""
        self.uses_ring = False
        self._context = context
        self._server_rows = server_rows
        self._prefetch = min(8, max(2, _PREFETCH_BYTES // subscription.batch_bytes))
        self._ring: Ring | None = None
        self._slots = itertools.cycle(range(self._prefetch))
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

    def _started(self, info: pb.Info) -> pb.Started:
        return pb.Started(info=info, prefetch=self._prefetch, ring=self._ring.offer if self._ring else None)

    @property
    def ring_bytes(self) -> int:
        return self._ring.n_bytes if self._ring else 0

    async def run(self, info: pb.Info, ring_room: int) -> None:
        if self.subscription.wants_ring and RINGS_AVAILABLE:
            self._offer_ring(ring_room)
        try:
            await self._write(started=self._started(info))
            await race(self._listen(), self._answer())
        finally:
            self._drop_ring()

    def _offer_ring(self, room: int) -> None:
        if self._prefetch * self.subscription.batch_bytes > room:
            self._log_no_ring(logging.WARNING, "the allowance for rings is used up. A smaller batch_size may fit")
            return
        try:
            self._ring = Ring(self._prefetch, self.subscription.batch_bytes)
        except OSError as error:  # Too many open files, or a sandbox that forbids it. Chunks always work.
            self._log_no_ring(logging.WARNING, error)

    def _withdraw_ring(self, ring: Ring) -> None:
        """The trainer has asked for rows without it."""
        if ring.failure or ring.handed_over:
            self._log_no_ring(logging.WARNING, ring.failure or "it could not map the ring, and its own log says why")
        else:
            level = logging.DEBUG if self.subscription.is_validation else logging.INFO
            self._log_no_ring(level, "it did not reach the ring, as from another host or network namespace")
        self._drop_ring()

    def _log_no_ring(self, level: int, cause: object) -> None:
        log.log(level, "Trainer %r gets batches over gRPC and not shared memory: %s.", self.subscription.name, cause)

    def _drop_ring(self) -> None:
        if self._ring:
            self._ring.close()
        self._ring = None

    async def _listen(self) -> None:
        while (message := await self._context.read()) is not grpc.aio.EOF:
            request = parse(message, pb.StreamRequest)
            if request.HasField("ring_attached") and self._ring and self._ring.handed_over and not self._has_asked:
                self.uses_ring = True
                continue
            self._hear(request)
            self._has_asked = True
            if self._ring and not self.uses_ring:
                self._withdraw_ring(self._ring)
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

    async def _send(self, header: pb.BatchHeader, pieces: list[Piece]) -> None:
        """Completes the header from the pieces."""
        sites = self.subscription.sites
        labels = np.concatenate([piece.labels for piece in pieces])
        header.rows = len(labels)
        header.payload_bytes = self.subscription.batch_bytes // self.subscription.batch_size * len(labels)
        header.token_ids = labels["token_id"].tobytes()
        header.sequences = labels["sequence"].tobytes()
        header.positions = labels["position"].tobytes()
        if self._ring and self.uses_ring:
            header.ring_slot = next(self._slots)
            parts, target = (piece.payload(sites) for piece in pieces), self._ring.slots[header.ring_slot]
            if header.payload_bytes < _WORTH_A_THREAD_BYTES:
                copy_parts(parts, target)
            else:
                await asyncio.to_thread(copy_parts, parts, target)
            await self._write(header=header)
        else:
            async with self._writing:
                await self._context.write(pb.StreamResponse(header=header).SerializeToString())
                for chunk in chunks(pieces, sites):
                    await self._context.write(chunk)
        self.rows.add(len(labels))
        self._server_rows.add(len(labels))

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
