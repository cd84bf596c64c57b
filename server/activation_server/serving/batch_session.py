"""A trainer that reads whole batches: credit comes up and batches go down."""

import grpc

from activation_client.v1 import activations_pb2 as pb
from activation_server.serving.requests import MAX_CREDIT, Refusal, position_message
from activation_server.serving.session import Session


class BatchSession(Session):
    _credit = 0

    def _hear(self, request: pb.StreamRequest) -> None:
        if (kind := request.WhichOneof("kind")) != "credit":
            raise Refusal(f"A {kind or 'blank'} message is out of order here. Only credit may follow.")
        batches, limit = request.credit.batches, self._prefetch if self.uses_ring else MAX_CREDIT
        if not batches:
            raise Refusal("Credit must be for at least one batch.")
        if self._credit + batches > limit:
            message = f"Credit for {self._credit + batches} batches is outstanding, and the limit is {limit}."
            raise Refusal(message, grpc.StatusCode.RESOURCE_EXHAUSTED)
        self._credit += batches
        self._count_blocked(request.credit.waited_seconds)

    async def _answer(self) -> None:
        while True:
            while not self._credit:
                if not await self._hear_more():
                    return
            if (cut := await self.feed.next_cut(self._say_waiting)) is None:
                await self._write(end=pb.End(rows_left_out=self.feed.rows_left_out))
                return
            self._credit -= 1
            start, end = position_message(cut.start), position_message(cut.end)
            await self._send(pb.BatchHeader(start=start, end=end, skipped_rows=cut.skipped_rows), cut.pieces)
            del cut  # Or an idle trainer would keep its last batch's slabs alive.
