"""Which pass serves each trainer, and which pass harvests next. No threads, clock or I/O: time is an argument.

A pass is one shuffle buffer and a window of its latest rows. Each trainer is a cursor in a window.
"""

import enum
import itertools
from dataclasses import dataclass, field

from activation_server.buffer.rows import BEGINNING, Position
from activation_server.serving.slabs import Piece, Slab
from activation_server.serving.window import Window

_TURNS = 4  # Of this many forward batches, the pass furthest behind gets all but one.


class Wait(enum.Enum):
    HARVEST = enum.auto()
    MIN_TRAINERS = enum.auto()
    SLOWER_TRAINER = enum.auto()
    FREE_PASS = enum.auto()
    END = enum.auto()


@dataclass(eq=False)
class Cursor:
    name: str
    position: Position = BEGINNING
    live: bool = False
    """It has no position of its own yet, and will join running trainers if there are any."""
    may_skip: bool = False
    home: "Pass | None" = None
    detached: bool = False
    starved: bool = False
    read_at: float = 0.0
    skipped_rows: int = 0


@dataclass(eq=False)
class Pass:
    origin: Position
    window: Window
    cursors: list[Cursor] = field(default_factory=list)
    has_served: bool = False

    @property
    def leader(self) -> Cursor | None:
        return max(self.cursors, key=lambda cursor: cursor.position, default=None)

    @property
    def holders(self) -> list[Cursor]:
        """The cursors whose rows must be kept. One that may skip is among them only while it leads."""
        leader = self.leader
        return [cursor for cursor in self.cursors if cursor is leader or not cursor.may_skip]


@dataclass(frozen=True)
class Policy:
    window_bytes: int
    max_passes: int
    min_trainers: int
    stall_timeout: float
    reach_rows: int
    """What starting a pass costs. A pass that is no further than this behind a position is worth waiting for."""


class Schedule:
    def __init__(self, policy: Policy) -> None:
        self.policy = policy
        self.passes: list[Pass] = []
        self.cursors: list[Cursor] = []
        self._holding_start = True
        self._turns = itertools.count()

    def join(self, cursor: Cursor, now: float) -> None:
        """It gets a pass at the next `settle`, so that trainers that come together are placed together."""
        cursor.read_at = now
        self.cursors.append(cursor)
        if len(self.cursors) >= self.policy.min_trainers or cursor.position > BEGINNING:
            self._holding_start = False

    def leave(self, cursor: Cursor) -> None:
        self._move(cursor, None)
        self.cursors.remove(cursor)

    def read(self, cursor: Cursor, max_rows: int, now: float) -> Piece | Wait:
        cursor.read_at, cursor.detached, cursor.starved = now, False, True
        if cursor.home is None:
            self.settle(now)
        if self._holding_start:
            return Wait.MIN_TRAINERS
        if (home := cursor.home) is None:
            return Wait.FREE_PASS
        if cursor.position < home.window.start:
            assert cursor.may_skip
            if home.window.end == home.origin and not home.window.finished:
                return Wait.HARVEST  # Until it gives rows, nothing shows that the pass began at a real position.
            cursor.skipped_rows += max(0, home.window.start.row - cursor.position.row)
            cursor.position = home.window.start
        if (piece := home.window.read(cursor.position, max_rows)) is None:
            if home.window.finished:
                return Wait.END
            return Wait.SLOWER_TRAINER if self.blockers(home) else Wait.HARVEST
        cursor.position, cursor.starved, home.has_served = piece.slab.after(piece.stop), False, True
        return piece

    def blockers(self, pass_: Pass) -> list[Cursor]:
        """The cursors that need a whole window of rows, so that there is no room for more."""
        limit = self.policy.window_bytes
        return [cursor for cursor in pass_.holders if pass_.window.bytes_from(cursor.position) >= limit]

    def next_to_harvest(self, now: float) -> Pass | None:
        self.settle(now)
        if not self.passes and not self.cursors:
            self._open(BEGINNING)  # So that the first trainer finds the buffer full.
        wanting = sorted(filter(self._wants_rows, self.passes), key=lambda pass_: pass_.window.end)
        for pass_ in wanting:
            self._trim(pass_)  # Or trainers that join at the oldest row during each step would stretch the window.
        if len(wanting) < 2:
            return wanting[0] if wanting else None
        cycle, turn = divmod(next(self._turns), _TURNS)
        return wanting[0] if turn else wanting[1 + cycle % (len(wanting) - 1)]

    def append(self, pass_: Pass, slabs: list[Slab]) -> None:
        self._place_homeless()  # Those that came during the step may need the rows that are about to go.
        for slab in slabs:
            pass_.window.append(slab)
        self._trim(pass_)

    def retire(self, pass_: Pass) -> None:
        """Frees it. Its cursors keep their positions, and are placed again."""
        for cursor in list(pass_.cursors):
            self._move(cursor, None)
        self.passes.remove(pass_)

    def settle(self, now: float) -> None:
        self._place_homeless()
        for cursor in self.cursors:
            if cursor.home and (best := self._leading_pass_at(cursor.position)):
                self._move(cursor, best)
        self._detach_stalled(now)  # Only now is it known who has no pass, and who is in whose way.
        self._place_homeless()

    def _place_homeless(self) -> None:
        homeless = [cursor for cursor in self.cursors if cursor.home is None and not cursor.detached]
        for cursor in sorted(homeless, key=lambda cursor: (cursor.live, cursor.may_skip, cursor.position)):
            self._move(cursor, self._join_running(cursor) or self._find_pass(cursor))

    def _trim(self, pass_: Pass) -> None:
        needed = min((cursor.position for cursor in pass_.holders), default=pass_.window.end)
        if not pass_.cursors and not pass_.has_served:
            needed = pass_.origin
        pass_.window.trim(self.policy.window_bytes, needed)

    def _wants_rows(self, pass_: Pass) -> bool:
        """Only half of a window is filled ahead, so that the other half can serve a trainer that comes back."""
        leader = pass_.leader
        if pass_.window.finished or (leader is None and (self.cursors or pass_.has_served)):
            return False
        ahead = pass_.window.bytes_from(leader.position if leader else pass_.origin)
        return 2 * ahead < self.policy.window_bytes and not self.blockers(pass_)

    def _detach_stalled(self, now: float) -> None:
        def stalled(cursor: Cursor) -> bool:
            return now - cursor.read_at >= self.policy.stall_timeout

        pass_is_wanted = any(c.home is None and c.starved and not c.detached for c in self.cursors)
        for pass_ in self.passes:
            if pass_is_wanted and all(stalled(cursor) for cursor in pass_.cursors if not cursor.may_skip):
                in_the_way = pass_.cursors
            elif not pass_.window.finished and any(cursor.starved for cursor in pass_.cursors):
                in_the_way = self.blockers(pass_)
            else:
                continue
            for cursor in [cursor for cursor in in_the_way if stalled(cursor)]:
                self._move(cursor, None)
                cursor.detached = True

    def _join_running(self, cursor: Cursor) -> Pass | None:
        running = [pass_ for pass_ in self.passes if pass_.cursors]
        if not cursor.live:
            return None
        cursor.live = False
        joined = max(running, key=lambda pass_: (pass_.has_served, pass_.window.end), default=None)
        cursor.position = joined.window.start if joined else BEGINNING
        return joined

    def _find_pass(self, cursor: Cursor) -> Pass | None:
        position, reach = cursor.position, self.policy.reach_rows
        behind = [p for p in self.passes if p.window.start <= position and position.row - p.window.end.row <= reach]
        if behind:
            return max(behind, key=lambda pass_: pass_.window.end)
        ahead = sorted((p for p in self.passes if p.window.start > position), key=lambda pass_: pass_.window.start)
        running_ahead = [pass_ for pass_ in ahead if pass_.cursors]
        if cursor.may_skip and running_ahead:
            return running_ahead[0]
        for pass_ in ahead:
            if not pass_.has_served and pass_.origin.row - position.row <= reach:
                return self._restart_earlier(pass_, position)
        if len(self.passes) == self.policy.max_passes:
            # A pass with only skipping cursors gives way, but not to another such cursor, or they would take turns.
            spare = [p for p in self.passes if all(other.may_skip and not cursor.may_skip for other in p.cursors)]
            if not spare:
                return None
            self.retire(min(spare, key=lambda pass_: (len(pass_.cursors), pass_.window.end)))
        return self._open(position)

    def _restart_earlier(self, pass_: Pass, position: Position) -> Pass:
        cursors = list(pass_.cursors)
        self.retire(pass_)
        earlier = self._open(position)
        for cursor in cursors:
            self._move(cursor, earlier)
        return earlier

    def _leading_pass_at(self, position: Position) -> Pass | None:
        holding = [pass_ for pass_ in self.passes if pass_.window.start <= position <= pass_.window.end]
        return max(holding, key=lambda pass_: pass_.window.end, default=None)

    def _open(self, position: Position) -> Pass:
        self.passes.append(Pass(position, Window(position)))
        return self.passes[-1]

    def _move(self, cursor: Cursor, pass_: Pass | None) -> None:
        if cursor.home is pass_:
            return
        if cursor.home:
            cursor.home.cursors.remove(cursor)
        cursor.home = pass_
        if pass_:
            pass_.cursors.append(cursor)
