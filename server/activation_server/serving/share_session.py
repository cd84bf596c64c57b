"""A trainer that reads one shard's share: offers go down, takes come up, and the rows that were taken go down.

Only the trainer hears from every shard, so only it can tell which rows fall in its slice of a batch.
"""

import asyncio
import collections
import itertools
from typing import Any

import numpy as np

from activation_client.v1 import activations_pb2 as pb
from activation_server.serving.requests import Refusal, check_position, position_message
from activation_server.serving.session import Session, race
from activation_server.serving.slabs import Piece


class ShareSession(Session):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._offered: collections.deque[Piece] = collections.deque()
        self._takes: collections.deque[pb.Take] = collections.deque()
        self._untaken_rows = 0
        self._held_rows = 0  # On offer, or taken and not yet sent.
        self._has_room = asyncio.Event()
        self._has_ended = False

    def _started(self, info: pb.Info) -> pb.Started:
        started = super()._started(info)
        started.start.CopyFrom(position_message(self.feed.place()))
        return started

    def _hear(self, request: pb.StreamRequest) -> None:
        match request.WhichOneof("kind"):
            case "begin" if not self._has_asked:
                self.feed.move_to(check_position(request.begin.start))
                self._has_room.set()
            case "take" if self._has_asked:
                rows = request.take.pass_over + request.take.rows
                if rows > self._untaken_rows:
                    raise Refusal(f"The take is of {rows} rows, and only {self._untaken_rows} are on offer.")
                self._untaken_rows -= rows
                if rows:
                    self._takes.append(request.take)
                self.feed.note_reading()
                self._count_blocked(request.take.waited_seconds)
            case "end" if self._has_asked:
                self.feed.rows_left_out, self._has_ended = request.end.rows_left_out, True
            case other:
                raise Refusal(f"A {other or 'blank'} message is out of order here. Begin comes first, and then takes.")

    async def _answer(self) -> None:
        try:
            await race(self._offer(), self._send_takes())
        finally:
            self._offered.clear()

    async def _offer(self) -> None:
        while await self._has_room.wait():
            room = self.subscription.batch_size - self._held_rows
            offer = self._hold(*await self.feed.next_pieces(room, self._say_waiting))
            await self._write(offer=offer)
            if offer.last:
                return

    def _hold(self, found: list[tuple[Piece, int]], last: bool) -> pb.Offer:
        rows = sum(len(piece) for piece, _ in found)
        self._offered.extend(piece for piece, _ in found)
        self._untaken_rows += rows
        self._held_rows += rows
        if self._held_rows == self.subscription.batch_size:
            self._has_room.clear()
        return pb.Offer(runs=[run for piece, skipped in found for run in _runs(piece, skipped)], last=last)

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
                return await self._write(end=pb.End(rows_left_out=self.feed.rows_left_out))
            if not await self._hear_more():
                return

    def _pop(self, rows: int) -> list[Piece]:
        pieces = []
        while rows:
            piece = self._offered.popleft()
            if len(piece) > rows:
                self._offered.appendleft(Piece(piece.slab, piece.start + rows, piece.stop))
                piece = Piece(piece.slab, piece.start, piece.start + rows)
            pieces.append(piece)
            rows -= len(piece)
        return pieces


def _runs(piece: Piece, skipped_rows: int) -> list[pb.Offer.Run]:
    labels, runs = piece.labels, []
    breaks = np.flatnonzero((np.diff(labels["page"]) != 0) | (np.diff(labels["offset"]) != 1)) + 1
    for first, stop in itertools.pairwise([0, *breaks.tolist(), len(labels)]):
        after = piece.slab.after(piece.start + first + 1)
        start = pb.Position(epoch=after.epoch, page=after.page, offset=after.offset - 1, row=after.row - 1)
        runs.append(pb.Offer.Run(start=start, rows=stop - first, skipped_rows=0 if first else skipped_rows))
    return runs
