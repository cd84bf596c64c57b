"""One trainer's stream, from its subscription on: credit comes up and batches go down."""

import asyncio
import contextlib
import itertools
import time
import traceback
from typing import Any

import grpc
import numpy as np

from activation_client.ring import AVAILABLE as RINGS_AVAILABLE
from activation_client.v1 import activations_pb2 as pb
from activation_server.serving.feed import Cut, Feed
from activation_server.serving.meters import Meter
from activation_server.serving.requests import MAX_CREDIT, Refusal, Subscription, parse, position_message
from activation_server.serving.ring import Ring
from activation_server.serving.slabs import chunks, copy_parts

_PREFETCH_BYTES = 128 << 20
_WORTH_A_THREAD_BYTES = 1 << 20

_ids = itertools.count(1)


class Session:
    def __init__(self, context: Any, peer: str, subscription: Subscription, feed: Feed, server_rows: Meter) -> None:
        self.id = next(_ids)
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
        self._credit = 0
        self._has_had_credit = False
        self._trainer_is_done = False
        self._heard = asyncio.Event()
        self._began_at = time.monotonic()

    @property
    def ring_bytes(self) -> int:
        return self._ring.slots.size if self._ring else 0

    async def run(self, info: pb.Info, ring_room: int) -> None:
        ring_fits = self._prefetch * self.subscription.batch_bytes <= ring_room
        if self.subscription.wants_ring and RINGS_AVAILABLE and ring_fits:
            with contextlib.suppress(OSError):  # A sandbox may forbid it. Chunks always work.
                self._ring = Ring(self._prefetch, self.subscription.batch_bytes)
        try:
            offer = self._ring.offer if self._ring else None
            await self._write(started=pb.Started(info=info, prefetch=self._prefetch, ring=offer))
            async with asyncio.TaskGroup() as tasks:
                listening = tasks.create_task(self._listen())
                try:
                    await self._send_batches()
                except BaseException as error:
                    # The error ends up in a reference cycle, where its frames would keep a batch and the ring alive.
                    traceback.clear_frames(error.__traceback__)
                    raise
                listening.cancel()
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        finally:
            self._drop_ring()

    def _drop_ring(self) -> None:
        if self._ring:
            self._ring.close()
        self._ring = None

    async def _listen(self) -> None:
        while (message := await self._context.read()) is not grpc.aio.EOF:
            request = parse(message, pb.StreamRequest)
            match request.WhichOneof("kind"):
                case "credit":
                    self._add_credit(request.credit)
                case "ring_attached" if self._ring and self._ring.handed_over and not self._has_had_credit:
                    self.uses_ring = True
                case other:
                    raise Refusal(f"A {other or 'blank'} message is out of order here. Only credit may follow.")
            self._heard.set()
        self._trainer_is_done = True
        self._heard.set()

    def _add_credit(self, credit: pb.Credit) -> None:
        limit = self._prefetch if self.uses_ring else MAX_CREDIT
        if not credit.batches:
            raise Refusal("Credit must be for at least one batch.")
        if self._credit + credit.batches > limit:
            message = f"Credit for {self._credit + credit.batches} batches is outstanding, and the limit is {limit}."
            raise Refusal(message, grpc.StatusCode.RESOURCE_EXHAUSTED)
        self._credit += credit.batches
        self._has_had_credit = True
        if credit.waited_seconds > 0:  # What it waited for the server to start says nothing of the wire.
            self.seconds_blocked.add(min(credit.waited_seconds, time.monotonic() - self._began_at))
        if not self.uses_ring:
            self._drop_ring()

    async def _send_batches(self) -> None:
        for number in itertools.count():
            while not self._credit:
                if self._trainer_is_done:
                    return
                self._heard.clear()
                await self._heard.wait()
            if (cut := await self.feed.next_cut(self._say_waiting)) is None:
                await self._write(end=pb.End(rows_left_out=self.feed.rows_left_out))
                return
            self._credit -= 1
            await self._send(cut, slot=number % self._prefetch)
            del cut  # Or an idle trainer would keep its last batch's slabs alive.
            self.rows.add(self.subscription.batch_size)
            self._server_rows.add(self.subscription.batch_size)

    async def _send(self, cut: Cut, slot: int) -> None:
        sites = self.subscription.sites
        labels = np.concatenate([piece.labels for piece in cut.pieces])
        header = pb.BatchHeader(
            start=position_message(cut.start),
            end=position_message(cut.end),
            rows=len(labels),
            payload_bytes=self.subscription.batch_bytes,
            token_ids=labels["token_id"].tobytes(),
            sequences=labels["sequence"].tobytes(),
            positions=labels["position"].tobytes(),
            skipped_rows=cut.skipped_rows,
        )
        if self._ring and self.uses_ring:
            header.ring_slot = slot
            parts, target = (piece.payload(sites) for piece in cut.pieces), self._ring.slots[slot]
            if len(target) < _WORTH_A_THREAD_BYTES:
                copy_parts(parts, target)
            else:
                await asyncio.to_thread(copy_parts, parts, target)
            await self._write(header=header)
        else:
            await self._write(header=header)
            for chunk in chunks(cut.pieces, sites):
                await self._context.write(chunk)

    async def _say_waiting(self, reason: str, healthy: bool) -> None:
        await self._write(waiting=pb.Waiting(reason=reason, healthy=healthy))

    async def _write(self, **kind: Any) -> None:
        await self._context.write(pb.StreamResponse(**kind).SerializeToString())
