"""Reads one trainer's rows out of the shared stream, or out of the validation split."""

import copy
import itertools
import logging
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace

from activation_client.core.reminder import Reminder
from activation_server.sharing.harvest_loop import HarvestLoop
from activation_server.sharing.meters import Meter
from activation_server.sharing.passes import Cursor, Wait
from activation_server.storage import outages
from activation_server.stream.rows import Position, Rows

log = logging.getLogger(__name__)

HEARTBEAT_SECONDS = 0.2
_LATECOMER_LOG_SECONDS = 1.0

SayWaiting = Callable[[str, bool], Awaitable[None]]


@dataclass(frozen=True)
class RankSlice:
    """One rank's part of the global batch from `start` to `end`."""

    start: Position
    end: Position
    runs: list[Rows]
    skipped_rows: int


class Trainer:
    """The server's side of one trainer: it reads rows at the trainer's cursor, and waits when there are none.

    While it waits it reports the reason several times a second, and whether the wait is healthy: that is, whether the
    trainer is held on purpose or the harvest is moving. The client's `timeout` runs only during other waits, so it ends
    a hang and nothing else. The methods raise `PositionError` if the stream has no such place.
    """

    def __init__(self, loop: HarvestLoop, cursor: Cursor, is_validation: bool) -> None:
        self.cursor = cursor
        self.seconds_starved = Meter()
        """Time spent waiting for the harvester."""
        self.seconds_held = Meter()
        """Time spent waiting for other trainers, or for a pass."""
        self.rows_left_out = 0
        self.has_reached_the_end = False
        self.waiting = ""
        """Why the trainer gets no rows, once that has lasted for a heartbeat."""
        self._loop, self._schedule, self._is_validation = loop, loop.schedule, is_validation
        self._steps_reported = loop.steps_done
        self._reminder = Reminder()
        self._has_logged_lateness = False
        if not is_validation:
            self._join()

    def close(self) -> None:
        self._loop.refusals.pop(self.cursor, None)
        if self.cursor in self._schedule.cursors:
            self._schedule.leave(self.cursor)
            self._loop.wake()

    def place(self) -> Position:
        """Where the next row will be read. A trainer that gave no start is given one now."""
        if self.cursor.live:
            self._schedule.settle(time.monotonic())
        return self.cursor.position

    def move_to(self, position: Position) -> None:
        if position != self.cursor.position:
            self.close()
            self.cursor.position = position
            self._join()
            self._schedule.settle(time.monotonic())  # At once, before the window that has it can move on.

    def mark_active(self) -> None:
        """Counts the trainer as active though it asks for no rows, as while it evaluates or reads other shards."""
        self.cursor.read_at = time.monotonic()

    async def next_runs(self, max_rows: int, say_waiting: SayWaiting) -> tuple[list[tuple[Rows, int]], bool]:
        """The rows that are ready, each run with the count of rows skipped before it, and whether the stream ends."""
        runs: list[tuple[Rows, int]] = []
        skipped, said_at = self.cursor.skipped_rows, time.monotonic()
        while max_rows:
            found = self._read(max_rows)
            if isinstance(found, Rows):
                runs.append((found, self.cursor.skipped_rows - skipped))
                max_rows, skipped = max_rows - len(found), self.cursor.skipped_rows
            elif runs or found is Wait.END:
                return runs, found is Wait.END
            else:
                said_at = await self._wait(found, said_at, say_waiting)
        return runs, False

    async def next_slice(
        self, global_batch: int, own: range, say_waiting: SayWaiting, keeps_last_rows: bool = False
    ) -> RankSlice | None:
        """The rows `own` of the next global batch, or None at the end of the stream.

        Every rank walks the whole global batch before it is sent its part, so that all get the same number.
        """
        cursor = self.cursor
        start, skipped_before, said_at = self.place(), cursor.skipped_rows, time.monotonic()
        runs: list[Rows] = []
        taken = copied = 0
        while taken < global_batch:
            found = self._read(global_batch - taken)
            if found is Wait.END:
                if keeps_last_rows and runs:
                    break
                self.rows_left_out = taken + cursor.skipped_rows - skipped_before
                return None
            if isinstance(found, Wait):
                if found is Wait.FREE_PASS or self.waiting:  # The window may be gone, and views would keep its memory.
                    runs[copied:] = [replace(rows, values=rows.values.copy()) for rows in runs[copied:]]
                    copied = len(runs)
                said_at = await self._wait(found, said_at, say_waiting)
                continue
            runs += filter(None, [found[max(own.start - taken, 0) : max(own.stop - taken, 0)]])
            taken += len(found)
        return RankSlice(start, cursor.position, runs, cursor.skipped_rows - skipped_before)

    def _join(self) -> None:
        self._loop.stream.check(self.cursor.position)
        self._schedule.join(self.cursor, time.monotonic())
        self._loop.wake()

    def _read(self, max_rows: int) -> Rows | Wait:
        cursor = self.cursor
        if self._is_validation:
            if (rows := self._loop.validation.read(cursor.position, max_rows)) is None:
                return Wait.END
            cursor.position = rows.end
            return rows
        if cursor in self._loop.refusals:
            raise copy.copy(self._loop.refusals[cursor])  # Several trainers may share it.
        self._loop.wake()
        found = self._schedule.read(cursor, max_rows, time.monotonic())
        self.has_reached_the_end = found is Wait.END
        if not cursor.is_waiting:
            self.waiting, self._reminder = "", Reminder()
        if cursor.seconds_others_waited >= _LATECOMER_LOG_SECONDS and not self._has_logged_lateness:
            self._log_lateness()
        return found

    def _log_lateness(self) -> None:
        self._has_logged_lateness = True
        is_relay = self._schedule.policy.reads_link
        log.warning(
            "Trainer %r started late, so the stream is %s again from its first row, which slows the other trainers "
            'until it has caught up. %sA trainer that can do without the earlier rows can pass start="live".',
            self.cursor.name,
            "fetched" if is_relay else "harvested",
            "" if is_relay else "Serve with --record to harvest each row only once. ",
        )

    async def _wait(self, wait: Wait, said_at: float, say_waiting: SayWaiting) -> float:
        began = time.monotonic()
        await self._loop.wait_for_step(HEARTBEAT_SECONDS / 2)
        now = time.monotonic()
        (self.seconds_starved if wait is Wait.HARVEST else self.seconds_held).add(now - began)
        if now - said_at < HEARTBEAT_SECONDS:
            return said_at
        self.waiting, healthy = self._explain(wait)
        waited = now - (self.cursor.waiting_since or now)
        if wait is not Wait.HARVEST and self._reminder.is_due(waited):
            log.info("Trainer %r has waited for %.0f s: %s", self.cursor.name, waited, self.waiting)
        await say_waiting(self.waiting, healthy)
        return now

    def _explain(self, wait: Wait) -> tuple[str, bool]:
        """The reason for a wait, and whether the wait is healthy."""
        schedule, home = self._schedule, self.cursor.home
        if wait is Wait.MIN_TRAINERS:
            return f"{len(schedule.cursors)} of min_trainers = {schedule.policy.min_trainers} have connected", True
        if home and (blockers := home.blockers):
            return f"held back by the slower trainer {blockers[0].name!r}", True
        progressed, self._steps_reported = self._loop.steps_done != self._steps_reported, self._loop.steps_done
        if home is None:
            ahead = len(list(itertools.takewhile(lambda cursor: cursor is not self.cursor, schedule.queue)))
            reason = f"all passes are in use (max_passes allows {schedule.max_passes}), so trainers take turns"
            is_cut_off = schedule.policy.reads_link and all(map(self._loop.is_stuck, schedule.passes))
            is_healthy = progressed or not (self._loop.is_stepping or is_cut_off)
            return f"{reason}, and {ahead} are ahead of this one", is_healthy
        if outage := outages.current():
            return outage, True
        # Other passes' steps bring this one's turn nearer, unless it is waiting for something else.
        return self._loop.latest_step(home).activity, progressed and not self._loop.is_stuck(home)
