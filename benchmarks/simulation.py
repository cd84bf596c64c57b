"""A sweep in simulated time: trainers, a harvester, and either the server's schedule or a plain policy between them."""

import heapq
import itertools
import math
from dataclasses import dataclass, field
from typing import Any, Protocol, Self

from activation_server.sharing.passes import Cursor, Pass, Policy, Wait
from activation_server.sharing.schedule import Schedule
from activation_server.stream.rows import Position

HARVEST_ROWS_PER_SECOND = 100_000
BUFFER_ROWS = 4096 * 128  # The Gemma config's, and so the window's too.
REFILL_ROWS = 2 * BUFFER_ROWS
STALL_TIMEOUT = 30.0
BLOCK_ROWS = 8 * 4096
"""Rows move in blocks of eight batches, which keeps a run of 400 million to seconds."""


@dataclass(frozen=True)
class Break:
    """At `row`, the trainer stops for `seconds`. With `lost_rows` it is pre-empted, and resumes from a checkpoint."""

    row: int
    seconds: float
    lost_rows: int | None = None


@dataclass(frozen=True, eq=False)
class Trainer:
    """A simulated trainer. With `idle_from` it stops reading at that row, stays connected, and never finishes."""

    rows_per_second: float
    starts_at: float = 0.0
    ranks: int = 1
    breaks: tuple[Break, ...] = ()
    idle_from: float = math.inf


@dataclass(frozen=True)
class Outcome:
    """What a simulated sweep took."""

    finishing_times: dict[Trainer, float]
    harvested_rows: int
    longest_wait: float

    @property
    def mean_time(self) -> float:
        return sum(self.finishing_times.values()) / len(self.finishing_times)


class Server(Protocol):
    """A policy for sharing the harvester, as the simulation drives it."""

    idle_seconds: float
    """How often to ask it again while trainers wait and nothing happens."""

    def connect(self, trainer: Trainer, row: int, now: float) -> None: ...

    def disconnect(self, trainer: Trainer, has_finished: bool) -> None: ...

    def read(self, trainer: Trainer, row: int, now: float) -> bool:
        """Whether the trainer now has the block at `row`."""

    def begin_step(self, now: float) -> Any:
        """What to give to `finish_step`, or None if the harvester rests."""

    def finish_step(self, chosen: Any, now: float) -> None: ...


def _position(row: int) -> Position:
    return Position(0, 0, row, row)


class _Block:
    """Stands for a block's rows in a window, at a byte a row."""

    n_bytes = BLOCK_ROWS

    def __init__(self, first_row: int) -> None:
        self.end = _position(first_row + BLOCK_ROWS)

    def since(self, position: Position) -> Self:
        return self

    def __getitem__(self, part: slice) -> Self:
        return self


class Scheduled:
    """The server's own schedule. Each rank is a cursor."""

    idle_seconds = 0.25

    def __init__(self, max_passes: int) -> None:
        self._schedule = Schedule(Policy(BUFFER_ROWS, 1, STALL_TIMEOUT, REFILL_ROWS), max_passes)
        self._cursors: dict[Trainer, list[Cursor]] = {}
        self._refilled: dict[Pass, int] = {}

    def connect(self, trainer: Trainer, row: int, now: float) -> None:
        self._cursors[trainer] = [Cursor("", _position(row)) for _ in range(trainer.ranks)]
        for cursor in self._cursors[trainer]:
            self._schedule.join(cursor, now)

    def disconnect(self, trainer: Trainer, has_finished: bool) -> None:
        for cursor in self._cursors.pop(trainer):
            self._schedule.leave(cursor)

    def read(self, trainer: Trainer, row: int, now: float) -> bool:
        lacking = [cursor for cursor in self._cursors[trainer] if cursor.position.row == row]
        return not [cursor for cursor in lacking if isinstance(self._schedule.read(cursor, BLOCK_ROWS, now), Wait)]

    def begin_step(self, now: float) -> Pass | None:
        return self._schedule.next_to_harvest(now)

    def finish_step(self, chosen: Pass, now: float) -> None:
        self._refilled[chosen] = self._refilled.get(chosen, 0) + BLOCK_ROWS
        blocks: list[Any] = [_Block(chosen.window.end.row)] * (self._refilled[chosen] > _refill_rows(chosen.origin.row))
        self._schedule.finish_step(chosen, blocks, BLOCK_ROWS, now)


def _refill_rows(origin: int) -> int:
    return min(REFILL_ROWS, BUFFER_ROWS + origin)


@dataclass(eq=False)
class _PlainPass:
    rows: dict[Trainer, int]
    """Where each of its trainers is, connected or not."""
    start: int = 0
    end: int = 0
    refill: int = BUFFER_ROWS
    stepped_at: float = 0.0


class Plain:
    """Each group of trainers has one pass for good, and waits for its slowest. The passes share the harvester evenly.

    One group of all is lockstep. It knows who will come, so it waits for them too, and never harvests in vain.
    """

    idle_seconds = math.inf  # It decides nothing by the time.

    def __init__(self, groups: list[list[Trainer]]) -> None:
        self._passes = [_PlainPass(dict.fromkeys(group, 0)) for group in groups]
        self._homes = {trainer: pass_ for pass_ in self._passes for trainer in pass_.rows}

    def connect(self, trainer: Trainer, row: int, now: float) -> None:
        home = self._homes[trainer]
        home.rows[trainer] = row
        if row < home.start:
            home.start, home.end, home.refill = row, row, _refill_rows(row)

    def disconnect(self, trainer: Trainer, has_finished: bool) -> None:
        if has_finished:
            del self._homes[trainer].rows[trainer]

    def read(self, trainer: Trainer, row: int, now: float) -> bool:
        if is_there := row < self._homes[trainer].end:
            self._homes[trainer].rows[trainer] += BLOCK_ROWS
        return is_there

    def begin_step(self, now: float) -> _PlainPass | None:
        wanting = [each for each in self._passes if each.rows and each.end - min(each.rows.values()) < BUFFER_ROWS]
        return min(wanting, key=lambda pass_: pass_.stepped_at, default=None)

    def finish_step(self, chosen: _PlainPass, now: float) -> None:
        chosen.stepped_at = now
        if chosen.refill:
            chosen.refill -= BLOCK_ROWS
        else:
            chosen.end += BLOCK_ROWS
            chosen.start = max(chosen.start, chosen.end - BUFFER_ROWS)


@dataclass(eq=False)
class _Run:
    """A trainer under way. It fetches one block while it trains on the last."""

    trainer: Trainer
    breaks: list[Break]
    row: int = 0
    busy_until: float = 0.0
    asked_at: float = 0.0
    is_connected: bool = False


@dataclass
class Simulation:
    """The clock, the harvester and the trainers' loops, around one `Server`."""

    server: Server
    n_rows: int
    _now: float = 0.0
    _events: list[tuple[float, int, _Run]] = field(default_factory=list)
    _order: "itertools.count[int]" = field(default_factory=itertools.count)
    _waiting: list[_Run] = field(default_factory=list)
    _finishing_times: dict[Trainer, float] = field(default_factory=dict)
    _longest_wait: float = 0.0

    def run(self, trainers: list[Trainer]) -> Outcome:
        for trainer in trainers:
            self._wake_at(trainer.starts_at, _Run(trainer, sorted(trainer.breaks, key=lambda each: -each.row)))
        harvested_rows, n_finishing = 0, sum(trainer.idle_from >= self.n_rows for trainer in trainers)
        while len(self._finishing_times) < n_finishing:
            if chosen := self.server.begin_step(self._now):
                self._run_trainers_until(self._now + BLOCK_ROWS / HARVEST_ROWS_PER_SECOND)
                self.server.finish_step(chosen, self._now)
                harvested_rows += BLOCK_ROWS
            else:
                next_event = self._events[0][0] if self._events else math.inf
                next_look = self._now + self.server.idle_seconds if self._waiting else math.inf
                self._run_trainers_until(min(next_event, next_look))
            waiting, self._waiting = self._waiting, []
            for run in waiting:
                self._fetch(run)
        return Outcome(self._finishing_times, harvested_rows, self._longest_wait)

    def _wake_at(self, time: float, run: _Run) -> None:
        run.asked_at = time
        heapq.heappush(self._events, (time, next(self._order), run))

    def _run_trainers_until(self, time: float) -> None:
        while self._events and self._events[0][0] <= time:
            self._now, _, run = heapq.heappop(self._events)
            self._fetch(run)
        self._now = time

    def _fetch(self, run: _Run) -> None:
        if not run.is_connected:
            run.is_connected = True
            self.server.connect(run.trainer, run.row, self._now)
        if not self.server.read(run.trainer, run.row, self._now):
            return self._waiting.append(run)
        self._longest_wait = max(self._longest_wait, self._now - run.asked_at)
        begins_at = max(self._now, run.busy_until)
        run.row += BLOCK_ROWS
        run.busy_until = begins_at + BLOCK_ROWS / run.trainer.rows_per_second
        if run.row >= self.n_rows:
            self.server.disconnect(run.trainer, has_finished=True)
            self._finishing_times[run.trainer] = run.busy_until
        if run.row >= min(self.n_rows, run.trainer.idle_from):
            return
        if run.breaks and run.breaks[-1].row <= run.row:
            taken = run.breaks.pop()
            run.busy_until += taken.seconds
            if taken.lost_rows is not None:
                self.server.disconnect(run.trainer, has_finished=False)
                run.is_connected, begins_at = False, run.busy_until
                run.row = max(0, run.row - taken.lost_rows // BLOCK_ROWS * BLOCK_ROWS)
        self._wake_at(begins_at, run)
