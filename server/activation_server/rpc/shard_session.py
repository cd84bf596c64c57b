"""A trainer that reads one shard: offers go down, takes come up, and the rows that were taken go down.

Only the trainer hears from every shard, so only it can tell which rows fall in its slice of a batch.
"""

import asyncio
import collections
from typing import Any

from activation_client.v1 import activations_pb2 as pb
from activation_server.rpc.messages import position_message, unbroken_runs
from activation_server.rpc.requests import check_position
from activation_server.rpc.session import Session, race
from activation_server.stream.rows import Rows
from activation_server.transport.refusal import Refusal


class ShardSession(Session):
    """The session of a trainer with one shard: offers go down, and the trainer takes rows or passes over them."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._offered: collections.deque[Rows] = collections.deque()
        self._takes: collections.deque[pb.Take] = collections.deque()
        self._untaken_rows = 0
        self._held_rows = 0  # On offer, or taken and not yet sent.
        self._has_room = asyncio.Event()
        self._has_ended = False

    def _started(self) -> pb.Started:
        started = super()._started()
        started.start.CopyFrom(position_message(self.trainer.place()))
        return started

    def _hear(self, request: pb.StreamRequest) -> None:
        match request.WhichOneof("kind"):
            case "begin" if not self._has_asked:
                self.trainer.move_to(check_position(request.begin.start))
                self._has_room.set()
            case "take" if self._has_asked:
                rows = request.take.pass_over + request.take.rows
                if rows > self._untaken_rows:
                    raise Refusal(f"The take is of {rows} rows, and only {self._untaken_rows} are on offer.")
                self._untaken_rows -= rows
                if rows:
                    self._takes.append(request.take)
                self.trainer.mark_active()
                self._count_blocked(request.take.waited_seconds)
            case "end" if self._has_asked:
                self.trainer.rows_left_out, self._has_ended = request.end.rows_left_out, True
            case other:
                raise Refusal(f"A {other or 'blank'} message is out of order here. Begin comes first, and then takes.")

    async def _answer(self) -> None:
        try:
            await race(self._make_offers(), self._send_takes())
        finally:
            self._offered.clear()

    async def _make_offers(self) -> None:
        while await self._has_room.wait():
            room = self.subscription.batch_size - self._held_rows
            offer = self._hold(*await self.trainer.next_runs(room, self._say_waiting))
            await self._write(offer=offer)
            if offer.last:
                return

    def _hold(self, found: list[tuple[Rows, int]], last: bool) -> pb.Offer:
        rows = sum(len(run) for run, _ in found)
        self._offered.extend(run for run, _ in found)
        self._untaken_rows += rows
        self._held_rows += rows
        if self._held_rows == self.subscription.batch_size:
            self._has_room.clear()
        return pb.Offer(runs=[part for run, skipped in found for part in unbroken_runs(run, skipped)], last=last)

    async def _send_takes(self) -> None:
        while True:
            while self._takes:
                take = self._takes.popleft()
                self._pop(take.pass_over)
                if take.rows:
                    await self._send(pb.BatchHeader(), self._pop(take.rows))
                self._held_rows -= take.pass_over + take.rows
                self._has_room.set()
            if self._has_ended:
                return await self._write(end=pb.End(rows_left_out=self.trainer.rows_left_out))
            if not await self._hear_more():
                return

    def _pop(self, count: int) -> list[Rows]:
        runs = []
        while count:
            rows = self._offered.popleft()
            if len(rows) > count:
                self._offered.appendleft(rows[count:])
            runs.append(rows[:count])
            count -= len(runs[-1])
        return runs
