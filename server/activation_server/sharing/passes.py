"""What the schedule arranges: passes over the stream, and the trainers' cursors in them."""

import enum
from dataclasses import dataclass, field

from activation_server.sharing.window import Window
from activation_server.stream.rows import BEGINNING, Position


class Wait(enum.Enum):
    """Why a cursor gets no rows."""

    HARVEST = enum.auto()
    MIN_TRAINERS = enum.auto()
    SLOWER_TRAINER = enum.auto()
    FREE_PASS = enum.auto()
    END = enum.auto()


@dataclass(eq=False)
class Cursor:
    """One trainer's place in the stream."""

    name: str
    position: Position = BEGINNING
    live: bool = False
    """The trainer has no position yet, and will join running trainers if there are any."""
    may_skip: bool = False
    home: "Pass | None" = None
    """The pass that serves the trainer, if one does."""
    detached: bool = False
    """The trainer lost its pass because it had stopped reading, and needs no other until it reads again."""
    joined_at: float = 0.0
    read_at: float = 0.0
    """When the trainer last asked for rows, whether or not it got any."""
    waiting_since: float | None = None
    skipped_rows: int = 0
    is_late: bool = False
    """The trainer began at the first row after the others had left it behind, and has not yet caught up."""
    seconds_others_waited: float = 0.0
    """How long trainers that are ahead have waited for rows while the harvester worked for this late one."""

    @property
    def is_waiting(self) -> bool:
        return self.waiting_since is not None

    def detach(self) -> None:
        self.detached, self.waiting_since = True, None


@dataclass(eq=False)
class Pass:
    """One reading of the stream from `origin` on, and a window of its latest rows."""

    origin: Position
    window: Window
    cursors: list[Cursor] = field(default_factory=list)
    serving_since: float | None = None
    stepped_at: float = 0.0
    """When the pass last had the harvester."""
    vacated_at: float = 0.0
    """When a trainer last left the pass."""
    is_suspended: bool = False
    """The next step waits for something other than the harvester, such as a download."""
    spare_seconds: float = 0.0
    """How much longer the harvester has lately been idle than at work on this pass."""

    @property
    def has_served(self) -> bool:
        return self.serving_since is not None

    @property
    def is_filling(self) -> bool:
        """Whether the pass is still filling its buffer, and so has given no row."""
        return self.window.end == self.origin and not self.window.finished

    @property
    def leader(self) -> Cursor | None:
        """The cursor that is furthest ahead."""
        return max(self.cursors, key=lambda cursor: cursor.position, default=None)

    @property
    def holders(self) -> list[Cursor]:
        """The cursors whose rows must be kept. One that may skip is among them only while it leads."""
        return [cursor for cursor in self.cursors if not cursor.may_skip or cursor is self.leader]

    @property
    def blockers(self) -> list[Cursor]:
        """The cursors that need a whole window of rows, so that there is no room for more."""
        if self.window.finished:
            return []
        return [cursor for cursor in self.holders if self.window.share_from(cursor.position) >= 1]

    @property
    def share_ready(self) -> float:
        """The share of a window that is harvested and that the leader has not read."""
        leader = self.leader
        return self.window.share_from(leader.position if leader else self.origin)

    def trim(self, make_room: bool = False) -> None:
        """Drops the oldest rows that no cursor needs, until the window is within its limit."""
        needed = min((cursor.position for cursor in self.holders), default=self.window.end)
        self.window.trim(needed if self.cursors or self.has_served else self.origin, make_room)


@dataclass(frozen=True)
class Policy:
    """The settings that the schedule follows: three keys of the config, and what kind of stream this is."""

    window_bytes: int
    min_trainers: int
    stall_timeout: float
    reach_rows: int
    """The rows harvested to start a pass. A pass that is at most this far behind a position is worth waiting for."""
    reads_recording: bool = False
    """The rows come from a recording, so a second pass over them costs no harvest."""
    reads_link: bool = False
    """This is a relay. Each pass is a trainer of the upstream and may hold others there, so none reads unasked."""
