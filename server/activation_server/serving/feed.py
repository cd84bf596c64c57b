"""Reads one trainer's rows out of the shared stream, or out of the validation split."""

import itertools
import logging
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

import grpc

from activation_server import outages
from activation_server.buffer.rows import BEGINNING, Position, PositionError
from activation_server.serving.meters import Meter
from activation_server.serving.passes import Cursor, Wait
from activation_server.serving.pump import Pump
from activation_server.serving.requests import Refusal, Subscription
from activation_server.serving.slabs import Piece

log = logging.getLogger(__name__)

HEARTBEAT_SECONDS = 0.2
_FIRST_LOG_SECONDS = 5.0
_LOG_EVERY_SECONDS = 30.0

SayWaiting = Callable[[str, bool], Awaitable[None]]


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
        self.waiting = ""
        """Why it gets no rows, once that has lasted for a heartbeat."""
        self._steps_reported = pump.steps_done
        self._next_log = _FIRST_LOG_SECONDS
        if not subscription.is_validation:
            self._join()
        elif not pump.validation.end.row:
            raise Refusal("The server has no validation split. Set validation_rows in its config.")

    def close(self) -> None:
        self._pump.refusals.pop(self.cursor, None)
        if self.cursor in self._pump.schedule.cursors:
            self._pump.schedule.leave(self.cursor)
            self._pump.nudge()

    def place(self) -> Position:
        """Where the next row will be read. A trainer that gave no start is given one now."""
        if self.cursor.live:
            self._pump.schedule.settle(time.monotonic())
        return self.cursor.position

    def move_to(self, position: Position) -> None:
        if position != self.cursor.position:
            self.close()
            self.cursor.position = position
            self._join()
            self._pump.schedule.settle(time.monotonic())  # At once, before the window that has it can move on.

    def note_reading(self) -> None:
        """A trainer that reads from many shards may need no row of this one for long, and yet has not stalled."""
        self.cursor.read_at = time.monotonic()

    async def next_pieces(self, max_rows: int, say_waiting: SayWaiting) -> tuple[list[tuple[Piece, int]], bool]:
        """As many rows as are ready, each piece with the rows skipped before it; and whether the stream ends there."""
        pieces: list[tuple[Piece, int]] = []
        skipped, said_at = self.cursor.skipped_rows, time.monotonic()
        while max_rows:
            found = self._read(max_rows)
            if isinstance(found, Piece):
                pieces.append((found, self.cursor.skipped_rows - skipped))
                max_rows, skipped = max_rows - len(found), self.cursor.skipped_rows
            elif pieces or found is Wait.END:
                return pieces, found is Wait.END
            else:
                said_at = await self._wait(found, said_at, say_waiting)
        return pieces, False

    async def next_cut(self, say_waiting: SayWaiting) -> Cut | None:
        """None at the end of the stream.

        Every rank walks the whole global batch before it is sent its part, so that all get the same number.
        """
        wanted, cursor = self._subscription, self.cursor
        own = range(wanted.rank * wanted.batch_size, (wanted.rank + 1) * wanted.batch_size)
        start, skipped_before, said_at = self.place(), cursor.skipped_rows, time.monotonic()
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

    def _join(self) -> None:
        try:
            self._pump.stream.check(self.cursor.position)
        except PositionError as error:
            raise Refusal(str(error), grpc.StatusCode.FAILED_PRECONDITION) from error
        self._pump.schedule.join(self.cursor, time.monotonic())
        self._pump.nudge()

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
        found = self._pump.schedule.read(cursor, max_rows, time.monotonic())
        if not cursor.is_waiting:
            self.waiting, self._next_log = "", _FIRST_LOG_SECONDS
        return found

    def _end(self, start: Position, rows_left: int) -> None:
        size = self._subscription.global_batch
        if start == BEGINNING and rows_left < size:
            raise Refusal(f"The whole split has {rows_left} rows, which is less than one batch of {size}.")
        self.rows_left_out = rows_left

    async def _wait(self, wait: Wait, said_at: float, say_waiting: SayWaiting) -> float:
        began = time.monotonic()
        await self._pump.wait_for_step(HEARTBEAT_SECONDS / 2)
        now = time.monotonic()
        (self.seconds_starved if wait is Wait.HARVEST else self.seconds_held).add(now - began)
        if now - said_at < HEARTBEAT_SECONDS:
            return said_at
        self.waiting, healthy = self._explain(wait)
        waited = now - (self.cursor.waiting_since or now)
        if waited >= self._next_log and wait is not Wait.HARVEST:
            self._next_log = waited + _LOG_EVERY_SECONDS
            log.info("Trainer %r has waited for %.0f s: %s", self.cursor.name, waited, self.waiting)
        await say_waiting(self.waiting, healthy)
        return now

    def _explain(self, wait: Wait) -> tuple[str, bool]:
        """The reason, and whether all is well."""
        schedule, home = self._pump.schedule, self.cursor.home
        if wait is Wait.MIN_TRAINERS:
            return f"{len(schedule.cursors)} of min_trainers = {schedule.policy.min_trainers} have connected", True
        if home and (blockers := home.blockers):
            return f"held back by the slower trainer {blockers[0].name!r}", True
        progressed, self._steps_reported = self._pump.steps_done != self._steps_reported, self._pump.steps_done
        if home is None:
            ahead = len(list(itertools.takewhile(lambda cursor: cursor is not self.cursor, schedule.queue)))
            reason = f"all passes are in use (max_passes allows {schedule.max_passes}), so trainers take turns"
            return f"{reason}, and {ahead} are ahead of this one", progressed or not self._pump.is_stepping
        if outage := outages.current():
            return outage, True
        # Other passes' steps bring this one's turn nearer, unless it is waiting for something else.
        return self._pump.latest_step(home).activity, progressed and not self._pump.is_stuck(home)
