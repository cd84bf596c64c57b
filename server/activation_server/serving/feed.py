"""Cuts one trainer's batches out of the shared stream, or out of the validation split."""

import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

import grpc

from activation_server.buffer.rows import BEGINNING, Position, PositionError
from activation_server.serving.meters import Meter
from activation_server.serving.pump import Pump
from activation_server.serving.requests import Refusal, Subscription
from activation_server.serving.schedule import Cursor, Wait
from activation_server.serving.slabs import Piece

HEARTBEAT_SECONDS = 0.2


@dataclass(frozen=True)
class Cut:
    """One rank's part of a global batch."""

    start: Position
    end: Position
    pieces: list[Piece]
    skipped_rows: int


class Feed:
    def __init__(self, pump: Pump, subscription: Subscription) -> None:
        self._pump = pump
        self._subscription = subscription
        start = subscription.start
        live = start is None and not subscription.is_validation
        self.cursor = Cursor(subscription.name, start or BEGINNING, live=live, may_skip=subscription.may_skip)
        self.seconds_starved = Meter()
        self.seconds_held = Meter()
        self.rows_left_out = 0
        self._steps_reported = pump.steps_done
        if not subscription.is_validation:
            try:
                pump.stream.check(self.cursor.position)
            except PositionError as error:
                raise Refusal(str(error), grpc.StatusCode.FAILED_PRECONDITION) from error
            pump.schedule.join(self.cursor, time.monotonic())
            pump.nudge()
        elif not pump.validation.end.row:
            raise Refusal("The server has no validation split. Set validation_rows in its config.")

    def close(self) -> None:
        self._pump.refusals.pop(self.cursor, None)
        if self.cursor in self._pump.schedule.cursors:
            self._pump.schedule.leave(self.cursor)
            self._pump.nudge()

    async def next_cut(self, say_waiting: Callable[[str, bool], Awaitable[None]]) -> Cut | None:
        """None at the end of the stream.

        Every rank walks the whole global batch before it is sent its part, so that all get the same number.
        """
        wanted, cursor = self._subscription, self.cursor
        own = range(wanted.rank * wanted.batch_size, (wanted.rank + 1) * wanted.batch_size)
        if cursor.live:
            self._pump.schedule.settle(time.monotonic())
        start, skipped_before, said_at = cursor.position, cursor.skipped_rows, time.monotonic()
        pieces, taken = [], 0
        while taken < wanted.global_batch:
            found = self._read(wanted.global_batch - taken)
            if found is Wait.END:
                self._end(start, taken + cursor.skipped_rows - skipped_before)
                return None
            if isinstance(found, Wait):
                said_at = await self._wait(found, said_at, say_waiting)
                continue
            low, high = max(own.start - taken, 0), min(own.stop - taken, len(found))
            if low < high:
                pieces.append(Piece(found.slab, found.start + low, found.start + high))
            taken += len(found)
        return Cut(start, cursor.position, pieces, cursor.skipped_rows - skipped_before)

    def _read(self, max_rows: int) -> Piece | Wait:
        cursor = self.cursor
        if self._subscription.is_validation:
            if (piece := self._pump.validation.read(cursor.position, max_rows)) is None:
                return Wait.END
            cursor.position = piece.slab.after(piece.stop)
            return piece
        if cursor in self._pump.refusals:
            raise Refusal(self._pump.refusals[cursor], grpc.StatusCode.FAILED_PRECONDITION)
        self._pump.nudge()
        return self._pump.schedule.read(cursor, max_rows, time.monotonic())

    def _end(self, start: Position, rows_left: int) -> None:
        size = self._subscription.global_batch
        if start == BEGINNING and rows_left < size:
            raise Refusal(f"The whole split has {rows_left} rows, which is less than one batch of {size}.")
        self.rows_left_out = rows_left

    async def _wait(self, wait: Wait, said_at: float, say_waiting: Callable[[str, bool], Awaitable[None]]) -> float:
        began = time.monotonic()
        await self._pump.wait_for_step(HEARTBEAT_SECONDS / 2)
        now = time.monotonic()
        (self.seconds_starved if wait is Wait.HARVEST else self.seconds_held).add(now - began)
        if now - said_at < HEARTBEAT_SECONDS:
            return said_at
        await say_waiting(*self._explain(wait))
        return now

    def _explain(self, wait: Wait) -> tuple[str, bool]:
        """The reason, and whether all is well."""
        schedule, home = self._pump.schedule, self.cursor.home
        if wait is Wait.MIN_TRAINERS:
            return f"{len(schedule.cursors)} of min_trainers = {schedule.policy.min_trainers} have connected", True
        if home is None:
            return f"all max_passes = {schedule.policy.max_passes} passes are serving other parts of the stream", False
        if blockers := schedule.blockers(home):
            return f"held back by the slower trainer {blockers[0].name!r}", True
        progressed, self._steps_reported = self._pump.steps_done != self._steps_reported, self._pump.steps_done
        return self._pump.latest_step(home).activity, progressed
